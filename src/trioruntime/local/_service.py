"""How a service reads its parameters and reports an error."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]


class ErrorReply(ValueError):
    """An error that AWS would report. *code* is its name on the wire.

    It is a `ValueError` because methods such as `LocalQueue.send` raise it to their callers.
    *in_batch* takes its place for an entry of a batch, where AWS words it differently.
    """

    def __init__(
        self, code: str, message: str, *, status: int = 400, in_batch: "ErrorReply | None" = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.in_batch = in_batch

    @property
    def is_sender_fault(self) -> bool:
        return self.status < 500

    @property
    def at_fault(self) -> str:
        return "Sender" if self.is_sender_fault else "Receiver"


class Shape(msgspec.Struct, rename="pascal"):
    """The parameters of an operation, or a part of them."""


def parse(params: object, shape: type[T]) -> T:
    """Convert *params* to *shape*, or raise the error that AWS gives for bad parameters."""
    try:
        return msgspec.convert(params, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        code = "MissingParameter" if "missing required" in str(error) else "InvalidParameterValue"
        raise ErrorReply(code, str(error)) from None


def invalid(parameter: str, reason: str) -> ErrorReply:
    text = f"Value for parameter {parameter} is invalid. Reason: {reason}."
    return ErrorReply("InvalidParameterValue", text)


def missing(parameter: str) -> ErrorReply:
    return ErrorReply("MissingParameter", f"The request must contain the parameter {parameter}.")


def check_range(parameter: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise invalid(parameter, f"Must be between {low} and {high}, got {value}")
    return value
