"""The error with which SNS refuses a parameter."""

from .._service import ErrorReply


def invalid(parameter: str, reason: str) -> ErrorReply:
    return ErrorReply("InvalidParameter", f"Invalid parameter: {parameter} Reason: {reason}.")
