"""One message that a consumer holds."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import trio

from ..._messaging.ledger import Key
from ..._messaging.limits import Unparked
from ..._messaging.message import AS_CONFIGURED, DELETE, Action, Verdict, standing_verdict
from ..._messaging.wire import MAX_VISIBILITY, Received
from .content import Content, Decoded, Deferred, Undecodable
from .lease_states import NEXT_STATES, HandlerState, VerdictState

# SQS refuses a visibility timeout that ends more than 12 hours after the receive. Requests stay
# this many seconds below that limit, to allow for the time that they take to arrive.
MAX_VISIBILITY_MARGIN = 5

# A body of more characters than this is dropped once it is handled. A smaller one is not worth it.
LARGE_BODY = 16 * 2**10

# A suspect with this many strikes is a dead letter. One is not enough, since a process also dies
# for reasons of its own, and the reply to a receive can be lost.
MAX_STRIKES = 2

# Every message uses these members, and on Python 3.11 a global is much faster to read than an
# attribute of an enum class.
_WAITING = HandlerState.WAITING
_RUNNING = HandlerState.RUNNING
_INTERRUPTED = HandlerState.INTERRUPTED
_UNDECIDED = VerdictState.UNDECIDED
_SENDING = VerdictState.SENDING
_REMOVED = VerdictState.REMOVED
_COPYING_ACTIONS = (Action.REJECT, Action.DEFER)


@dataclass(frozen=True, kw_only=True, slots=True)
class HandlerLink:
    """What a handler can reach through its `Message`. Any thread may call the two functions.

    Attributes:
        stopping: Is set when the consumer's stop begins.
        delete_now: Deletes a message without waiting for its handler to end.
        choose_delay: Gives a `retry()` that has no delay the one of the `retry` option.
    """

    stopping: trio.Event
    delete_now: Callable[["Lease"], None]
    choose_delay: Callable[["Lease"], None]


class Ticket(NamedTuple):
    """A message's *keys*, one for each limit, and *since* when each that refused it has done so.

    Trio runs tasks in any order, so *serial* keeps the messages in the order of their arrival.
    It *is_pending* until it has been given its permits, or has been parked.
    """

    serial: int
    since: Mapping[Key, float] = {}
    waiting_from: float = math.inf
    keys: Sequence[Key] = ()
    is_pending: bool = True


class Lease:
    """A received message, which SQS hides from other consumers until `expires_at`.

    Other classes read the attributes, and change them only through the methods.

    Attributes:
        received: The latest delivery, whose receipt handle is the only one that works.
        received_at: When the first delivery arrived.
        content: What the convert stage made of the body. It is `None` before that, and once the
            body has been dropped.
        given: The verdict that the handler or its middleware has asked for.
        verdict: The final verdict.
        saw_stopping: Whether the handler has read `message.stopping` as true.
        attempt: The number of the message's next or present try. Only its own tries count.
        reruns: How often it has failed and been kept for another try, without a new receive.
        outages: How often it has met an outage.
        max_batch: The most messages that may share its next call, or 0 if it has no such limit.
        is_explained: Whether it is known how its previous try ended, if it had one.
        strikes: For a message that is suspected of killing the process, how often it has run alone.
            It is `None` for any other.
        lag: For how many seconds longer than the visibility timeout the heartbeat hides it.
        ticket: What is kept while it waits for a limit.
        heartbeat_done: Is set when the latest heartbeat call for this message has ended.
        lost: Whether SQS may have shown the message to another consumer. It is a flag and not a
            state, because a redelivery or a late heartbeat clears it.
    """

    __slots__ = (
        "_asked_at",
        "_link",
        "_scope",
        "_verdict_state",
        "attempt",
        "content",
        "expires_at",
        "given",
        "handler_state",
        "heartbeat_done",
        "is_explained",
        "lag",
        "lost",
        "max_batch",
        "outages",
        "received",
        "received_at",
        "reruns",
        "saw_stopping",
        "strikes",
        "ticket",
        "verdict",
    )

    def __init__(
        self,
        link: HandlerLink,
        received: Received,
        asked_at: float,
        received_at: float,
        expires_at: float,
    ) -> None:
        self.received = received
        self.received_at = received_at
        self.expires_at = expires_at
        self.handler_state = _WAITING
        self.content: Content | None = None
        self.given: Verdict | None = None
        self.verdict: Verdict | None = None
        self.saw_stopping = False
        self.attempt = 1
        self.reruns = self.outages = self.max_batch = self.lag = 0
        self.is_explained = True
        self.strikes: int | None = None
        self.heartbeat_done: trio.Event | None = None
        self.ticket: Ticket | None = None
        self.lost = False
        self._link = link
        # When the poll was sent. SQS cannot have begun to count its 12 hours any earlier.
        self._asked_at = asked_at
        self._scope: trio.CancelScope | None = None
        self._verdict_state = _UNDECIDED

    @property
    def group(self) -> str | None:
        return self.received.attributes.message_group_id

    @property
    def body(self) -> Any:
        content = self.content
        return content.body if type(content) is Decoded else None

    @property
    def deferred(self) -> Deferred | None:
        """What decodes the body, if the convert stage has left that until the handler begins."""
        content = self.content
        return content if content is None or isinstance(content, Deferred) else content.source

    @property
    def is_pointer(self) -> bool:
        return self.deferred is not None and self.deferred.is_pointer

    @property
    def is_unparked(self) -> bool:
        """Whether it is a row of the limits' table, and so no longer in its queue."""
        return type(self.received) is Unparked

    @property
    def receive_count(self) -> int:
        """The receives that the message would have had, if each try had needed one."""
        return self.received.earlier_tries + self.received.attributes.receive_count + self.reruns

    @property
    def is_removed(self) -> bool:
        return self._verdict_state is _REMOVED

    @property
    def is_being_extended(self) -> bool:
        return self.heartbeat_done is not None and not self.heartbeat_done.is_set()

    @property
    def retry_delay(self) -> float:
        if self.verdict is None or self.verdict.delay is None:
            return 0
        return self.verdict.delay

    @property
    def is_convicted(self) -> bool:
        return self.strikes is not None and self.strikes >= MAX_STRIKES

    def may_run(self, now: float) -> bool:
        """Say whether a handler may get the message, once its body has been decoded."""
        # If the lease ran out while it waited, another consumer may have the message by now.
        if self.expires_at <= now or self.given is not None or self.verdict is not None:
            return False
        return self.strikes is None or not self.is_convicted

    def read_stopping(self) -> bool:
        if self._link.stopping.is_set():
            self.saw_stopping = True
        return self.saw_stopping

    def submit(self, verdict: Verdict, *, now: bool = False) -> None:
        """Record a verdict that the handler gave. Any thread may call this."""
        self.given = standing_verdict(self.given, verdict)
        if now and self.given is DELETE:
            self._link.delete_now(self)
        elif self.given is AS_CONFIGURED:
            self._link.choose_delay(self)

    def replace_given(self, verdict: Verdict | None) -> None:
        self.given = verdict

    def allowed_visibility(self, seconds: float, now: float) -> int:
        """Return the visibility timeout nearest to *seconds* that SQS would still accept."""
        left = MAX_VISIBILITY - MAX_VISIBILITY_MARGIN - (now - self._asked_at)
        return max(0, min(math.ceil(seconds), math.floor(left)))

    def visibility_change(self, seconds: float, now: float) -> tuple[str, int]:
        """Return the item for `Queue.change_visibility` that hides the message for *seconds*."""
        return self.received.receipt_handle, self.allowed_visibility(seconds, now)

    def converted(self, content: Content) -> None:
        self.content = content

    def counted(self, attempt: int, *, is_explained: bool, strikes: int | None) -> None:
        """Record what is known of the message's earlier tries. A suspect must run alone."""
        self.attempt = attempt
        self.is_explained = is_explained
        self.strikes = strikes
        self.max_batch = 0 if strikes is None else 1

    def redelivered(self, received: Received, asked_at: float, expires_at: float) -> None:
        """Switch to a later delivery of the same message, which renews the lease."""
        self.received = received
        self._asked_at = asked_at
        self.extended(expires_at)

    def set_lag(self, seconds: int) -> None:
        self.lag = seconds

    def heartbeat_began(self, done: trio.Event) -> None:
        self.heartbeat_done = done

    def extended(self, until: float) -> None:
        self.expires_at = until
        self.lost = False

    def extension_refused(self, at: float) -> None:
        """Record that SQS no longer accepts the receipt handle, so the lease has run out."""
        self.expires_at = at

    def lose(self, *, cancel: bool) -> bool:
        """Mark the lease as lost. With *cancel*, also cancel its handler if that has begun.

        Return whether the loss matters, which it does if it is new and there is no verdict yet.
        """
        matters = not self.lost and self.verdict is None
        self.lost = True
        if matters and cancel:
            self.cancel_handler()
        return matters

    def cancel_handler(self) -> None:
        """Cancel the handler, if it has begun, for no fault of the message."""
        if self._scope is not None:
            if self.handler_state is _RUNNING:
                self._move_handler_to(HandlerState.LEASE_LOST)
            self._scope.cancel()

    def set_ticket(self, ticket: Ticket | None) -> None:
        self.ticket = ticket

    def begin(self, scope: trio.CancelScope) -> None:
        """Record that the handler begins, and that cancelling *scope* cancels it."""
        if self.handler_state is not _WAITING:
            raise self._bad_transition(self.handler_state, _RUNNING)
        self.handler_state = _RUNNING
        self._scope = scope

    def end(self, *, interrupted: bool) -> None:
        """Record that the handler has ended, which shows that it did not kill the process."""
        self.handler_state = _INTERRUPTED if interrupted else _WAITING
        self._scope = None
        if not self.is_explained or self.strikes is not None:
            self.clear_suspicion()

    def clear_suspicion(self) -> None:
        self.is_explained = True
        self.strikes = None
        self.lag = 0

    def keep_for_rerun(self, *, is_own_try: bool, is_outage: bool = False) -> None:
        """Prepare for another try. A rejection stands, and waits only for its turn in a group."""
        if self.given is not None and self.given.action is not Action.REJECT:
            self.given = None
        if self.handler_state is _INTERRUPTED:
            self._move_handler_to(_WAITING)
        if type(self.content) is Decoded:
            # The handler may have changed the body, so the next try decodes it again.
            self.content = self.content.source or Deferred(self.content.route)
        self.saw_stopping = False
        self.attempt += is_own_try
        self.reruns += is_own_try
        self.outages += is_outage

    def limit_batch(self, size: int) -> None:
        self.max_batch = size

    def drop_body(self) -> None:
        """Free as much of the body as its verdict, or another try, does not need."""
        content = self.content
        if type(content) is not Decoded and type(content) is not Undecodable:
            return
        if content.source is not None:
            # A copy needs only the pointer, and another try fetches the payload again.
            self.content = content.source
        elif self.verdict is DELETE and len(self.received.body) > LARGE_BODY:
            self.received = msgspec.structs.replace(self.received, body="")
            self.content = None

    def record_verdict(self, verdict: Verdict) -> None:
        """Only `LeaseTable` calls this, because it counts the verdicts."""
        needs_copy = verdict is not DELETE and verdict.action in _COPYING_ACTIONS
        state = VerdictState.FORWARDING if needs_copy else _SENDING
        if state not in NEXT_STATES[self._verdict_state]:
            raise self._bad_transition(self._verdict_state, state)
        self._verdict_state = state
        self.verdict = verdict

    def record_removal(self) -> None:
        """Only `LeaseTable` calls this."""
        if self._verdict_state is not _SENDING:
            raise self._bad_transition(self._verdict_state, _REMOVED)
        self._verdict_state = _REMOVED
        if type(self.content) is Undecodable:
            self.content = None  # The error's traceback refers to this lease, which makes a cycle.

    def _move_handler_to(self, state: HandlerState) -> None:
        if state not in NEXT_STATES[self.handler_state]:
            raise self._bad_transition(self.handler_state, state)
        self.handler_state = state

    def _bad_transition(self, old: enum.Enum, new: enum.Enum) -> RuntimeError:
        message_id = self.received.message_id
        return RuntimeError(f"the lease on {message_id} cannot go from {old.name} to {new.name}")
