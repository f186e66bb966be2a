"""How the last flush went, and who is told."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from .._core.errors import ShutdownError


class ShutdownPolicy(enum.StrEnum):
    """What happens when the last flush runs out of time."""

    WARN_AND_CONTINUE = "warn_and_continue"
    RAISE_ON_TIMEOUT = "raise_on_timeout"


class ShutdownOutcome(enum.StrEnum):
    """How the last flush ended. It is CANCELLED, however it went, if the caller had cancelled."""

    SUCCESS = "success"
    TIMEOUT = "timeout"
    FAILURE = "failure"
    CANCELLED = "cancelled"


@dataclass(frozen=True, kw_only=True)
class ShutdownObservation:
    """The final account.

    Attributes:
        pending: The events that were still in the buffer at the close.
        dropped: Every event that will never be sent: those, and any that were lost earlier.
    """

    outcome: ShutdownOutcome
    pending: int
    dropped: int


ShutdownObserver = Callable[[ShutdownObservation], object]


class ShutdownFlushTimeout(ShutdownError):
    """The last flush ran out of time under `RAISE_ON_TIMEOUT`. Everything has been closed."""
