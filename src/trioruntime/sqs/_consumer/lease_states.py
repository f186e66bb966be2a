"""The states of a lease, and the transitions between them."""

import enum


# Both enums are `StrEnum`s because a plain `Enum` is slow to hash, and each message is looked up
# in `NEXT_STATES` several times.
class HandlerState(enum.StrEnum):
    """How far the handler has got with a message."""

    WAITING = enum.auto()  # No handler has it. One may have had it before.
    RUNNING = enum.auto()
    LEASE_LOST = enum.auto()  # The handler has been cancelled for a lost lease, but has not ended.
    INTERRUPTED = enum.auto()  # The stop has ended the handler.


class VerdictState(enum.StrEnum):
    """How far a message's verdict has got."""

    UNDECIDED = enum.auto()
    FORWARDING = enum.auto()  # Its copy is being sent, to its own queue or the dead-letter queue.
    SENDING = enum.auto()  # Its ack or retry is on the way to SQS.
    REMOVED = enum.auto()


# A lease has one state of each kind. They are independent, because a handler may call
# `ack(now=True)` and keep running. Each comment names the methods that make those transitions.
NEXT_STATES: dict[HandlerState | VerdictState, set[HandlerState | VerdictState]] = {
    HandlerState.WAITING: {HandlerState.RUNNING},  # begin
    HandlerState.RUNNING: {  # lose, end
        HandlerState.LEASE_LOST,
        HandlerState.WAITING,
        HandlerState.INTERRUPTED,
    },
    HandlerState.LEASE_LOST: {HandlerState.WAITING, HandlerState.INTERRUPTED},  # end
    HandlerState.INTERRUPTED: {HandlerState.WAITING},  # keep_for_rerun
    VerdictState.UNDECIDED: {VerdictState.FORWARDING, VerdictState.SENDING},  # LeaseTable.decide
    VerdictState.FORWARDING: {VerdictState.SENDING},  # LeaseTable.forwarded
    VerdictState.SENDING: {VerdictState.REMOVED},  # LeaseTable.remove
    VerdictState.REMOVED: set(),
}
