"""The states that a component goes through once, and snapshots of its health and contents."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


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


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What a component holds at one moment. An App's figures are the sums of its members'.

    Attributes:
        restarts: How often `work` has been restarted.
        active_jobs: Handlers, requests, ticks or transactions that are running.
        buffered_events: Items that wait in memory for their turn.
        dropped_events: Log lines or samples that will never be sent.
        components: For an App, the statistics of each member by name.
    """

    state: State
    restarts: int = 0
    active_jobs: int = 0
    buffered_events: int = 0
    dropped_events: int = 0
    components: Mapping[str, "Statistics"] = field(default_factory=dict)
