"""The states of a component. It goes through them once, and never back."""

import enum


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
