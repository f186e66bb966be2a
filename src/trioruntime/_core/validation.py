"""Checks on constructor arguments, so that every bad setting is refused in the same words."""

import enum
import functools
import inspect
import math
import re
import reprlib
import sys
from collections.abc import Iterable
from types import GenericAlias, UnionType
from typing import NoReturn, Protocol, TypeVar

from .errors import ConfigError

T = TypeVar("T")
ChoiceT = TypeVar("ChoiceT", bound=enum.StrEnum)

MAX_NAME = 128
NAME_RULE = f"1 to {MAX_NAME} printable characters, with no '/'"

# An error quotes the values of these types, and those of the types that these modules define.
PLAIN_TYPES = (type(None), int, float, str, bytes, range, enum.Enum, type, GenericAlias, UnionType)
PLAIN_MODULES = ("datetime", "decimal", "fractions", "pathlib", "pathlib._local", "typing")


def is_name(name: object) -> bool:
    if not isinstance(name, str):
        return False
    return 0 < len(name) <= MAX_NAME and name.isprintable() and "/" not in name


def is_number(value: object) -> bool:
    """Say whether *value* is a float other than NaN, or an int that a float can hold."""
    if isinstance(value, int) and not isinstance(value, bool):
        return abs(value) <= sys.float_info.max
    return isinstance(value, float) and not math.isnan(value)


class SafeRepr(reprlib.Repr):
    """Shows plain values, and only names anything else, whose `repr` may hold a secret."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = 20

    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, functools.partial):
            return f"a partial of {self.repr1(x.func, level)}"
        if inspect.isroutine(x):
            return f"<function {getattr(x, '__qualname__', type(x).__name__)}>"
        if isinstance(x, PLAIN_TYPES) or type(x).__module__ in PLAIN_MODULES:
            return repr(x)
        if type(x) in (list, tuple, set, frozenset):
            return super().repr1(x, level)
        if isinstance(x, dict):
            return f"a dict with the keys {self.repr1(list(x), level)}" if x else "{}"
        return f"<{type(x).__qualname__} object>"


class Named(Protocol):
    @property
    def name(self) -> str: ...


class Validator:
    """Checks the options of *subject*. Each method returns the value, or raises `ConfigError`."""

    def __init__(self, subject: str | Named) -> None:
        if not isinstance(subject, str):
            subject = f"{type(subject).__name__} {subject.name!r}"
        self.subject = subject

    def refuse(self, option: str, allowed: str, value: object) -> NoReturn:
        """Raise the error for *value*. A URL is not quoted, since it may hold a password."""
        shown = SafeRepr().repr(value)
        if "://" in shown:
            shown = "a URL" if isinstance(value, str) else f"a {type(value).__name__} with a URL"
        raise ConfigError(f"{self.subject}: {option} must be {allowed}, got {shown}")

    def positive(self, option: str, value: float, unit: str = "seconds") -> float:
        if not (is_number(value) and 0 < value < math.inf):
            self.refuse(option, f"a positive, finite number of {unit}", value)
        return value

    def between(
        self, option: str, value: float, low: float, high: float = math.inf, unit: str = "seconds"
    ) -> float:
        if not (is_number(value) and low <= value <= high and math.isfinite(value)):
            self.refuse(option, f"{_span(low, high)} {unit}".rstrip(), value)
        return value

    def whole(
        self, option: str, value: float, low: int, high: float = math.inf, unit: str = ""
    ) -> int:
        if not (is_number(value) and low <= value <= high and float(value).is_integer()):
            self.refuse(option, f"a whole number, {_span(low, high)} {unit}".rstrip(), value)
        return int(value)

    def choice(self, option: str, value: str, choices: type[ChoiceT]) -> ChoiceT:
        if value not in list(choices):
            self.refuse(option, " or ".join(repr(choice.value) for choice in choices), value)
        return choices(value)

    def function(self, option: str, value: T) -> T:
        if not callable(value):
            self.refuse(option, "callable", value)
        return value

    def async_function(self, option: str, value: T) -> T:
        if inspect.iscoroutine(value):
            value.close()
            self.refuse(option, "an async function, passed without calling it", value)
        return self.function(option, value)

    def functions(self, option: str, values: Iterable[T]) -> tuple[T, ...]:
        if not isinstance(values, Iterable):
            self.refuse(option, "a list of callables", values)
        return tuple(self.function(f"each of {option}", value) for value in values)

    def observers(self, option: str, values: Iterable[T]) -> tuple[T, ...]:
        observers = self.functions(option, values)
        for observer in filter(inspect.iscoroutinefunction, observers):
            self.refuse(f"each of {option}", "a plain function, not an async one", observer)
        return observers

    def matching(self, option: str, value: str, pattern: re.Pattern[str], allowed: str) -> str:
        if not (isinstance(value, str) and pattern.fullmatch(value)):
            self.refuse(option, allowed, value)
        return value

    def instance(self, option: str, value: T, kind: type) -> T:
        if not isinstance(value, kind):
            self.refuse(option, f"of type {kind.__name__}", value)
        return value


def _span(low: float, high: float) -> str:
    return f"at least {low:,}" if high == math.inf else f"{low:,} to {high:,}"
