"""What happens to a message, given how its handler ended. There is no I/O here.

`verdict_for` is the table "What happens to a message" in the manual. A message is deleted only if
its work is known to be done, and it is dead-lettered only for its own fault.
"""

import enum
from dataclasses import dataclass

from ..._messaging.message import AS_CONFIGURED, DELETE, Action, GiveUp, Postpone, Verdict
from .options import OnInterrupt


class Cause(enum.StrEnum):
    """What kept a handler from finishing a message."""

    NONE = enum.auto()
    FAILURE = enum.auto()  # It raised or timed out, or the body did not decode.
    OUTAGE = enum.auto()  # It failed while something that it needs was down.
    STOP = enum.auto()  # The stop cancelled it, or it read `message.stopping` as true.
    LEASE_LOST = enum.auto()
    STILL_RUNNING = enum.auto()  # The stop has given up waiting for it.
    NOT_BEGUN = enum.auto()
    KILLED = enum.auto()  # The process died in each of the tries for which the message ran alone.


@dataclass(frozen=True, slots=True)
class Ending:
    """How a try ended.

    Attributes:
        returned: Whether the handler, or the middleware around it, returned despite the *cause*.
        saw_stop: Whether the handler had read `message.stopping` as true.
        is_shared: Whether the call had other messages too, so that a failure may be theirs.
    """

    cause: Cause
    error: BaseException | None = None
    returned: bool = False
    saw_stop: bool = False
    is_shared: bool = False


SUCCESS = Ending(Cause.NONE, returned=True)
NOT_BEGUN = Ending(Cause.NOT_BEGUN)


@dataclass(frozen=True, kw_only=True, slots=True)
class Policy:
    """What the consumer's options, its queue and the message's earlier tries allow.

    Attributes:
        can_reject: Whether there is a dead-letter queue.
        can_defer: Whether a copy may take the message's place, which it cannot on a FIFO queue.
        is_last_try: Whether the message may not fail again.
        moves_last_try: Whether the consumer makes the dead letter, and not the redrive policy.
        is_split: Whether its batch was made smaller to find the message that fails it.
    """

    on_interrupt: OnInterrupt = OnInterrupt.RELEASE
    can_reject: bool = False
    can_defer: bool = True
    is_last_try: bool = False
    moves_last_try: bool = False
    is_split: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Excused(Verdict):
    """The message goes back to its queue, and this receive is no try of its own."""

    action: Action = Action.RETRY


@dataclass(frozen=True, kw_only=True, slots=True)
class Rerun(Verdict):
    """The consumer keeps the message, and tries it again after *delay* seconds."""

    action: Action = Action.RETRY
    is_own_try: bool = False


GIVE_BACK = Excused(delay=0)
GIVE_BACK_AT_EXPIRY = Excused()
RERUN = Rerun(delay=0)
# These three are compared with `is`.
HELD_BACK = Rerun(delay=0)
RERUN_AFTER_OUTAGE = Rerun(delay=0)
RERUN_IN_SMALLER_BATCH = Rerun(delay=0)
# `FailurePolicy` gives this its reason.
DEAD_LETTER = Verdict(action=Action.REJECT)


def verdict_for(ending: Ending, given: Verdict | None, policy: Policy) -> Verdict:
    """Return the verdict for a try that had *ending*, in which the handler asked for *given*."""
    cause = ending.cause
    if cause is Cause.STILL_RUNNING:
        # The handler may yet finish, so no other consumer may have the message now.
        return GIVE_BACK_AT_EXPIRY
    if given is HELD_BACK:
        return RERUN
    if given is DELETE:
        if ending.returned:
            return DELETE
    elif given is not None:
        return _as_given(ending, given, policy)
    match cause:
        case Cause.NONE if ending.returned and not ending.saw_stop:
            return DELETE
        case Cause.NOT_BEGUN | Cause.LEASE_LOST:
            return GIVE_BACK
        case Cause.OUTAGE:
            return RERUN_AFTER_OUTAGE
        case Cause.KILLED:
            return DEAD_LETTER if policy.can_reject else AS_CONFIGURED
    if (cause is Cause.STOP or ending.saw_stop) and policy.on_interrupt != OnInterrupt.FAIL:
        return GIVE_BACK if policy.on_interrupt == OnInterrupt.RELEASE else GIVE_BACK_AT_EXPIRY
    if cause is Cause.FAILURE and ending.is_shared and (policy.is_last_try or policy.is_split):
        return RERUN_IN_SMALLER_BATCH
    return _after_own_try(AS_CONFIGURED, policy)


def is_possible(given: Verdict, policy: Policy) -> bool:
    """Say whether the consumer can do what a handler has asked for. If not, the message fails."""
    if isinstance(given, GiveUp | Postpone):
        return True
    if given.action is Action.REJECT:
        return policy.can_reject
    return policy.can_defer or given.action is not Action.DEFER


def _as_given(ending: Ending, given: Verdict, policy: Policy) -> Verdict:
    if not is_possible(given, policy):
        return _after_own_try(AS_CONFIGURED, policy)
    if isinstance(given, GiveUp) and not policy.can_reject:
        return DELETE
    if isinstance(given, Postpone) and not policy.can_defer:
        return Rerun(delay=given.delay)
    if given.action is not Action.RETRY:
        return given
    if ending.saw_stop or ending.cause in (Cause.STOP, Cause.LEASE_LOST, Cause.NOT_BEGUN):
        # The handler is making way for the stop, or for another consumer.
        return Excused(delay=given.delay)
    if ending.cause is Cause.OUTAGE and policy.is_last_try:
        return RERUN_AFTER_OUTAGE
    return _after_own_try(given, policy)


def _after_own_try(retry: Verdict, policy: Policy) -> Verdict:
    return DEAD_LETTER if policy.is_last_try and policy.moves_last_try else retry
