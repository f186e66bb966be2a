"""Faults, and the record of which calls are to get them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from ..lowlevel import Validator
from ._service import ErrorReply, Json

# The message of an injected error, unless the test gives another.
INJECTED = "This fault was injected."

_validator = Validator("Fault")


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Something that goes wrong with a call. Make one with a class method, for `inject`."""

    # The gateway reads these fields. Each class method sets one of them.
    _delay: float = 0
    _error: ErrorReply | None = None
    _reply: tuple[int, bytes] | None = None
    _throttles: bool = False
    _refuses_connection: bool = False
    _loses_reply: bool = False
    _entry_errors: Mapping[int, ErrorReply] = field(default_factory=dict)

    @classmethod
    def error(cls, code: str, *, status: int = 400, message: str = INJECTED) -> Self:
        """Answer with the AWS error *code*. The operation is not performed."""
        if not (isinstance(code, str) and code.isascii() and code.isprintable()):
            _validator.refuse("code", "the name of an AWS error", code)
        status = _validator.whole("status", status, 400, 599)
        return cls(_error=ErrorReply(code, message, status=status))

    @classmethod
    def throttle(cls) -> Self:
        """Answer with the service's throttling error. The operation is not performed."""
        return cls(_throttles=True)

    @classmethod
    def reply(cls, status: int, body: bytes = b"") -> Self:
        """Answer with this raw reply, as a proxy might. The operation is not performed."""
        _validator.instance("body", body, bytes)
        return cls(_reply=(_validator.whole("status", status, 200, 599), body))

    @classmethod
    def refuse(cls) -> Self:
        """Fail the connection. The operation is not performed."""
        return cls(_refuses_connection=True)

    @classmethod
    def hang(cls) -> Self:
        """Never answer. The operation is not performed."""
        return cls(_delay=math.inf)

    @classmethod
    def lose_reply(cls) -> Self:
        """Perform the operation, then fail the connection."""
        return cls(_loses_reply=True)

    @classmethod
    def slow(cls, seconds: float) -> Self:
        """Wait, then perform the operation and answer."""
        return cls(_delay=_validator.between("seconds", seconds, 0))

    @classmethod
    def entries(
        cls, codes: Mapping[int, str], *, sender_fault: bool | Collection[int] = False
    ) -> Self:
        """Fail the batch entries at these indexes, and perform the others.

        *sender_fault* goes for all of them, or lists the indexes that it goes for.
        """
        if isinstance(sender_fault, bool):
            sender_fault = codes.keys() if sender_fault else ()
        errors = {
            index: ErrorReply(code, INJECTED, status=400 if index in sender_fault else 500)
            for index, code in codes.items()
        }
        return cls(_entry_errors=errors)


NO_FAULT = Fault()


@dataclass(eq=False)
class Injection:
    """A fault that the next *times* calls of *operation* are to get. *times* may be infinite.

    With a *queue_name*, only the calls that name that queue get it.
    """

    operation: str
    fault: Fault
    times: float
    queue_name: str | None

    def applies_to(self, operation: str) -> bool:
        # Only a batch operation has entries that can fail.
        if self.fault._entry_errors and not operation.endswith("Batch"):
            return False
        return self.operation in ("*", operation)

    def covers(self, params: Json) -> bool:
        """Say whether a call with *params* is to the queue that this injection is limited to."""
        if self.queue_name is None:
            return True
        address = params.get("QueueUrl") or params.get("QueueName")
        return isinstance(address, str) and address.rpartition("/")[2] == self.queue_name

    def use_once(self) -> bool:
        """Count one call, and say whether it was the last."""
        self.times -= 1
        return self.times == 0
