"""What the gateway asks of a service, and how a service says no."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]


class Refusal(ValueError):
    """An error that AWS would report, under its modern *code*."""

    def __init__(self, code: str, message: str, *, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class Service(Protocol):
    content_type: str

    @property
    def operations(self) -> Collection[str]: ...

    async def perform(self, operation: str, params: Json, failing: Mapping[int, Refusal]) -> Json:
        """Return the reply or raise `Refusal`. Batch entries in *failing* are not performed."""

    def legacy_code(self, code: str) -> str | None:
        """Return the name that an error had in the query protocol, if the service spoke it."""


class Shape(msgspec.Struct, rename="pascal"):
    """The parameters of an operation, or a part of them."""


def parse(params: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(params, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        code = "MissingParameter" if "missing required" in str(error) else "InvalidParameterValue"
        raise Refusal(code, str(error)) from None


def invalid(parameter: str, reason: str) -> Refusal:
    text = f"Value for parameter {parameter} is invalid. Reason: {reason}."
    return Refusal("InvalidParameterValue", text)


def missing(parameter: str) -> Refusal:
    return Refusal("MissingParameter", f"The request must contain the parameter {parameter}.")


def within(parameter: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise invalid(parameter, f"Must be between {low} and {high}, got {value}")
    return value
