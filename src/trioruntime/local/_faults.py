"""Faults, and the plan of which calls get them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from .._core.settings import Settings
from ._service import Refusal

INJECTED = "This fault was injected."

_settings = Settings("Fault")


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Something that goes wrong with a call. Make one with a class method, for `inject`."""

    _wait: float = 0
    _refusal: Refusal | None = None
    _reply: tuple[int, bytes] | None = None
    _refuses: bool = False
    _loses_reply: bool = False
    _entries: Mapping[int, Refusal] = field(default_factory=dict)

    @classmethod
    def error(cls, code: str, *, status: int = 400, message: str = INJECTED) -> Self:
        """Answer with the AWS error *code*. The operation is not performed."""
        if not (isinstance(code, str) and code.isascii() and code.isprintable()):
            _settings.refuse("code", "the name of an AWS error", code)
        status = _settings.whole("status", status, 400, 599)
        return cls(_refusal=Refusal(code, message, status=status))

    @classmethod
    def throttle(cls) -> Self:
        """Ask the caller to slow down. The operation is not performed."""
        return cls.error("RequestThrottled", status=403, message="Rate exceeded.")

    @classmethod
    def reply(cls, status: int, body: bytes = b"") -> Self:
        """Answer with this raw reply, as a proxy might. The operation is not performed."""
        _settings.instance("body", body, bytes)
        return cls(_reply=(_settings.whole("status", status, 200, 599), body))

    @classmethod
    def refuse(cls) -> Self:
        """Fail the connection. The operation is not performed."""
        return cls(_refuses=True)

    @classmethod
    def hang(cls) -> Self:
        """Never answer. The operation is not performed."""
        return cls(_wait=math.inf)

    @classmethod
    def lose_reply(cls) -> Self:
        """Perform the operation, then fail the connection."""
        return cls(_loses_reply=True)

    @classmethod
    def slow(cls, seconds: float) -> Self:
        """Wait, then perform the operation and answer."""
        return cls(_wait=_settings.between("seconds", seconds, 0))

    @classmethod
    def entries(
        cls, codes: Mapping[int, str], *, sender_fault: bool | Collection[int] = False
    ) -> Self:
        """Fail the batch entries at these indexes, and perform the others.

        *sender_fault* goes for all of them, or lists the indexes that it goes for.
        """
        if isinstance(sender_fault, bool):
            sender_fault = codes.keys() if sender_fault else ()
        refusals = {
            index: Refusal(code, INJECTED, status=400 if index in sender_fault else 500)
            for index, code in codes.items()
        }
        return cls(_entries=refusals)


NO_FAULT = Fault()


@dataclass(eq=False)
class Injection:
    operation: str
    fault: Fault
    times: float

    def applies_to(self, operation: str) -> bool:
        if self.fault._entries and not operation.endswith("Batch"):
            return False
        return self.operation in ("*", operation)


def take_fault(plan: list[Injection], operation: str) -> Fault:
    """Use up one turn of the earliest injection that applies."""
    for injection in plan:
        if injection.applies_to(operation):
            injection.times -= 1
            if not injection.times:
                plan.remove(injection)
            return injection.fault
    return NO_FAULT
