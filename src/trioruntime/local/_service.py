"""How a service reads its parameters, asks for a permission and reports an error."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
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


@dataclass(frozen=True)
class Permission:
    """What a call needs from IAM.

    Attributes:
        resource: What follows the account in its ARN. It is empty if the action has no resource.
        also_known_as: Other forms of *resource* that a policy may name.
        context: The values of condition keys, whose names are in lower case.
    """

    action: str
    resource: str = ""
    _: KW_ONLY
    also_known_as: tuple[str, ...] = ()
    context: Mapping[str, str] = field(default_factory=dict)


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
