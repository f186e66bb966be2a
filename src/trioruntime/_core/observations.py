"""What components report about themselves, under tags that come from fixed lists."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


class Stage(enum.StrEnum):
    """What was being done."""

    POLL = "poll"
    RECEIVE = "receive"
    CONVERT = "convert"
    INVOKE = "invoke"
    ACKNOWLEDGE = "acknowledge"
    FAILURE = "failure"
    HEARTBEAT = "heartbeat"
    RELEASE = "release"
    FORWARD = "forward"
    DEFER = "defer"
    SEND = "send"
    FLUSH = "flush"
    START = "start"
    RESTART = "restart"
    SHUTDOWN = "shutdown"
    REQUEST = "request"
    CHECKOUT = "checkout"
    TRANSACTION = "transaction"
    READINESS = "readiness"
    DUPLICATE = "duplicate"
    PURGE = "purge"
    TICK = "tick"
    WAIT = "wait"
    REFUSAL = "refusal"

    @property
    def timed(self) -> bool:
        """Whether observations of this stage carry a duration. The others are only counted."""
        return self not in _COUNTED_ONLY


_COUNTED_ONLY = frozenset({Stage.RECEIVE, Stage.FAILURE, Stage.DUPLICATE, Stage.REFUSAL})


class Outcome(enum.StrEnum):
    """How it ended."""

    SUCCESS = "success"
    FAILURE = "failure"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"


STAGES: dict[str, Stage] = {stage.value: stage for stage in Stage}
OUTCOMES: dict[str, Outcome] = {outcome.value: outcome for outcome in Outcome}


@dataclass(slots=True)  # One is made for each message, and a frozen one costs six times as much.
class Observation:
    """One operation, which took *seconds* and covered *count* items, such as messages.

    *route* is the template of an HTTP request's route, such as `/orders/{id}`. Others have none.
    """

    component: str
    backend: str
    stage: Stage
    outcome: Outcome
    seconds: float = 0.0
    count: int = 1
    route: str = ""


Observer = Callable[[Observation], object]


class Observe(Protocol):
    """`Component.observe`, for the parts that report on a component's behalf."""

    def __call__(self, stage: str, outcome: str, *, seconds: float = 0, count: int = 1) -> None: ...
