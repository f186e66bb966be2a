"""The states that a component goes through once, and snapshots of its health and contents."""

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field
from typing import Any, Literal

from .validation import Validator

# The names that every exporter accepts, and that no metric of the stages has.
GAUGE_NAME = re.compile(r"(?!stage_|shutdown_duration|.*_total$)[a-z][a-z0-9_]{0,49}")
GAUGE_NAME_RULE = (
    "up to 50 of a-z, 0-9 and _, with a letter first, "
    "and not stage_*, shutdown_duration* or *_total"
)


class State(enum.StrEnum):
    """Where a component is in its one life."""

    NEW = "NEW"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"


class StopReason(enum.StrEnum):
    """Why a component is stopping. A cancellation replaces an earlier reason."""

    REQUESTED = "REQUESTED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"


NEXT_STATES: dict[State, set[State]] = {
    State.NEW: {State.STARTING, State.STOPPED},
    State.STARTING: {State.RUNNING, State.STOPPING},
    State.RUNNING: {State.STOPPING},
    State.STOPPING: {State.STOPPED},
    State.STOPPED: set(),
}


class Status(enum.StrEnum):
    """The answer to a health probe."""

    UP = "UP"
    DOWN = "DOWN"
    TIMEOUT = "TIMEOUT"

    @classmethod
    def worst(cls, statuses: Iterable["Status"]) -> "Status":
        """Return DOWN if any of *statuses* is, or else TIMEOUT if any is, or else UP."""
        return max(statuses, key=[cls.UP, cls.TIMEOUT, cls.DOWN].index, default=cls.UP)


@dataclass(frozen=True, kw_only=True)
class Health:
    """A component's status and state and, for an App, the health of each member by name."""

    status: Status
    state: State
    components: Mapping[str, "Health"] = field(default_factory=dict)


def gauge(unit: Literal["seconds", "bytes"] | None = None, *, description: str = "") -> Any:
    """Declare a field of a `Statistics` subclass that the exporters publish. Its default is 0.

    A gauge with no *unit* is a count. While the field holds `None`, nothing is published.
    """
    if unit not in (None, "seconds", "bytes"):
        Validator("gauge").refuse("unit", "'seconds', 'bytes' or None", unit)
    Validator("gauge").instance("description", description, str)
    return field(default=0, metadata={gauge: (unit, description)})


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What a component holds at one moment. An App's figures are the sums of its members'.

    A subclass is a frozen dataclass too, and may add fields with `gauge`.

    Attributes:
        restarts: How often `work` has been restarted.
        active_jobs: Handlers, requests, ticks or transactions that are running.
        buffered_events: Items that wait in memory for their turn.
        dropped_events: Log lines or samples that will never be sent.
        components: For an App, the statistics of each member by name.
    """

    state: State
    restarts: int = gauge(description="Restarts of a component's work after a crash")
    active_jobs: int = gauge(description="Running handlers, requests, ticks or transactions")
    buffered_events: int = gauge(description="Items that wait in memory for their turn")
    dropped_events: int = gauge(description="Log lines or samples that will never be sent")
    components: Mapping[str, "Statistics"] = field(default_factory=dict)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            if isinstance(value, Field) and gauge in value.metadata:
                Validator(cls.__name__).matching("a gauge", name, GAUGE_NAME, GAUGE_NAME_RULE)
