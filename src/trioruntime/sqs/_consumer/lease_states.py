"""The states of a lease, and the transitions between them."""

import enum


# Both enums are `StrEnum`s because a plain `Enum` is slow to hash, and each message is looked up
# in `NEXT_STATES` several times.
class HandlerState(enum.StrEnum):
    """How far the handler has got with a message."""

    WAITING = enum.auto()  # No handler has been chosen for it.
    CLAIMED = enum.auto()  # It is part of a batch whose handler is about to begin.
    RUNNING = enum.auto()  # The handler has begun. The state stays so once it returns or raises.
    LEASE_LOST = enum.auto()  # The handler has been cancelled for a lost lease, but has not ended.
    INTERRUPTED = enum.auto()  # A cancellation has ended the handler.


class VerdictState(enum.StrEnum):
    """How far a message's verdict has got."""

    UNDECIDED = enum.auto()
    FORWARDING = enum.auto()  # It was rejected or deferred, and its copy is being sent.
    SENDING = enum.auto()  # Its ack or retry is on the way to SQS.
    REMOVED = enum.auto()


# A lease has one state of each kind. They are independent, because a handler may call `ack()` and
# keep running. Each comment names the methods that make those transitions.
NEXT_STATES: dict[HandlerState | VerdictState, set[HandlerState | VerdictState]] = {
    HandlerState.WAITING: {HandlerState.CLAIMED, HandlerState.RUNNING},  # claim, begin
    HandlerState.CLAIMED: {HandlerState.RUNNING},  # begin
    HandlerState.RUNNING: {HandlerState.LEASE_LOST, HandlerState.INTERRUPTED},  # lose, interrupt
    HandlerState.LEASE_LOST: {HandlerState.INTERRUPTED},  # interrupt
    HandlerState.INTERRUPTED: set(),
    VerdictState.UNDECIDED: {VerdictState.FORWARDING, VerdictState.SENDING},  # LeaseTable.decide
    VerdictState.FORWARDING: {VerdictState.SENDING},  # LeaseTable.forwarded
    VerdictState.SENDING: {VerdictState.REMOVED},  # LeaseTable.remove
    VerdictState.REMOVED: set(),
}
