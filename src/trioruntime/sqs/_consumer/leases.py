"""The record of every message that a consumer holds.

A message enters the table when it is received. It gets exactly one verdict, which passes it to the
acknowledge stage. It leaves the table once that verdict has reached SQS, or never can. The channels
between the stages carry only references, so no message is forgotten when a stage is cancelled.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import trio

from ...lowlevel import Notifier
from .._handlers.routes import Route
from .._message import DELETE, RELEASE, Action, Verdict
from .._wire import MAX_VISIBILITY, Received
from .lease_states import NEXT_STATES, HandlerState, VerdictState
from .payload import Payload

# SQS refuses a visibility timeout that ends more than 12 hours after the receive. Requests stay
# this many seconds below that limit, to allow for the time that they take to arrive.
MAX_VISIBILITY_MARGIN = 5

# A body of more characters than this is dropped once it is handled. A smaller one is not worth it.
LARGE_BODY = 16 * 2**10

# Every message uses these members, and on Python 3.11 a global is much faster to read than an
# attribute of an enum class.
_WAITING = HandlerState.WAITING
_RUNNING = HandlerState.RUNNING
_UNDECIDED = VerdictState.UNDECIDED
_SENDING = VerdictState.SENDING
_REMOVED = VerdictState.REMOVED
_COPYING_ACTIONS = (Action.REJECT, Action.DEFER)


@dataclass(frozen=True, kw_only=True, slots=True)
class HandlerLink:
    """The two things that a handler can reach through its `Message`.

    Attributes:
        stopping: Is set when the consumer's stop begins.
        on_verdict: Takes a verdict that the handler gave. Any thread may call it.
    """

    stopping: trio.Event
    on_verdict: Callable[["Lease", Verdict], None]


class Lease:
    """A received message, which SQS hides from other consumers until `expires_at`.

    Other classes read the attributes, and change them only through the methods.

    Attributes:
        received: The latest delivery, whose receipt handle is the only one that works.
        received_at: When the first delivery arrived.
        route: The handler for this message. It is unset if none could be chosen.
        body: The decoded body.
        error: Why the message could not be routed or decoded.
        payload: The body's place in S3, if the message is a pointer that is to be followed.
        needs_thread: Whether the handler is a plain `def`.
        heartbeat_done: Is set when the latest heartbeat call for this message has ended.
        lost: Whether SQS may have shown the message to another consumer. It is a flag and not a
            state, because a redelivery or a late heartbeat clears it.
    """

    __slots__ = (
        "_asked_at",
        "_link",
        "_scope",
        "_verdict_state",
        "body",
        "error",
        "expires_at",
        "handler_state",
        "heartbeat_done",
        "lost",
        "needs_thread",
        "payload",
        "received",
        "received_at",
        "route",
        "verdict",
    )
    route: Route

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
        self.verdict: Verdict | None = None
        self.body: Any = None
        self.error: Exception | None = None
        self.payload: Payload | None = None
        self.needs_thread = False
        self.heartbeat_done: trio.Event | None = None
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
    def awaits_payload(self) -> bool:
        return self.payload is not None and self.payload.pending

    @property
    def retry_delay(self) -> float:
        if self.verdict is None or self.verdict.delay is None:
            return 0
        return self.verdict.delay

    @property
    def stopping(self) -> bool:
        return self._link.stopping.is_set()

    def submit(self, verdict: Verdict) -> None:
        """Pass on a verdict that the handler gave. Any thread may call this."""
        self._link.on_verdict(self, verdict)

    def allowed_visibility(self, seconds: float, now: float) -> int:
        """Return the visibility timeout nearest to *seconds* that SQS would still accept."""
        left = MAX_VISIBILITY - MAX_VISIBILITY_MARGIN - (now - self._asked_at)
        return max(0, min(math.ceil(seconds), math.floor(left)))

    def visibility_change(self, seconds: float, now: float) -> tuple[str, int]:
        """Return the item for `Queue.change_visibility` that hides the message for *seconds*."""
        return self.received.receipt_handle, self.allowed_visibility(seconds, now)

    def converted(self, route: Route, body: Any) -> None:
        self.route = route
        self.needs_thread = not route.is_async
        self.body = body

    def points_to(self, payload: Payload, route: Route | None) -> None:
        """Record that the body must be fetched, and the *route* if that doesn't depend on it."""
        self.payload = payload
        if route is not None:
            # A batch takes its route from its first message, whose fetch may fail.
            self.converted(route, None)

    def failed_to_convert(self, route: Route | None, error: Exception) -> None:
        """Record *error*, and the *route* if it was only the decoding that failed."""
        self.error = error
        if route is not None:
            # A batch takes its route from its first message, which may be this one.
            self.converted(route, None)

    def redelivered(self, received: Received, asked_at: float, expires_at: float) -> None:
        """Switch to a later delivery of the same message, which renews the lease."""
        self.received = received
        self._asked_at = asked_at
        self.extended(expires_at)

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
        # The scope is reused for another message after this handler has ended. By then this lease
        # has a verdict, or all handlers are being cancelled, so no other handler is harmed here.
        if matters and cancel and self._scope is not None:
            if self.handler_state is HandlerState.RUNNING:
                self._move_handler_to(HandlerState.LEASE_LOST)
            self._scope.cancel()
        return matters

    def claim(self) -> None:
        """Reserve the message for a batch, so that a pause or a stop no longer releases it."""
        self._move_handler_to(HandlerState.CLAIMED)

    def begin(self, scope: trio.CancelScope) -> None:
        """Record that the handler begins, and that cancelling *scope* cancels it."""
        self._move_handler_to(_RUNNING)
        self._scope = scope

    def interrupt(self) -> None:
        self._move_handler_to(HandlerState.INTERRUPTED)

    def drop_large_body(self) -> None:
        """Free the body once the handler has returned, if only the delete remains to be sent."""
        if len(self.received.body) > LARGE_BODY and self.verdict is DELETE:
            self.received = msgspec.structs.replace(self.received, body="")
            self.body = None

    def drop_payload(self) -> None:
        """Free a fetched body once the handler has ended. A dead letter needs only the pointer."""
        # A lease with no verdict keeps it, because the `retry` function may still be called.
        if self.payload is not None and self.verdict is not None:
            self.body = None
            self.error = None  # The frames in its traceback hold the payload too.

    def record_verdict(self, verdict: Verdict) -> None:
        """Only `LeaseTable` calls this, because it counts the verdicts."""
        state = VerdictState.FORWARDING if verdict.action in _COPYING_ACTIONS else _SENDING
        if state not in NEXT_STATES[self._verdict_state]:
            raise self._bad_transition(self._verdict_state, state)
        self._verdict_state = state
        self.verdict = verdict

    def record_removal(self) -> None:
        """Only `LeaseTable` calls this."""
        if _REMOVED not in NEXT_STATES[self._verdict_state]:
            raise self._bad_transition(self._verdict_state, _REMOVED)
        self._verdict_state = _REMOVED
        self.error = None  # Its traceback refers to this lease, which makes a cycle.

    def _move_handler_to(self, state: HandlerState) -> None:
        if state not in NEXT_STATES[self.handler_state]:
            raise self._bad_transition(self.handler_state, state)
        self.handler_state = state

    def _bad_transition(self, old: enum.Enum, new: enum.Enum) -> RuntimeError:
        message_id = self.received.message_id
        return RuntimeError(f"the lease on {message_id} cannot go from {old.name} to {new.name}")


class LeaseTable:
    """Every lease of one consumer. It notifies *on_removed* whenever leases leave it.

    Attributes:
        unsent: The number of leases that have a verdict and have not been removed.
    """

    _link: HandlerLink

    def __init__(
        self,
        *,
        fifo: bool,
        visibility: int,
        max_unsent: int,
        now: Callable[[], float],
        on_removed: Notifier,
    ) -> None:
        self.unsent = 0
        self._fifo = fifo
        self._visibility = visibility
        self._max_unsent = max_unsent
        self._now = now
        self._on_removed = on_removed
        # The latest lease for each message ID.
        self._held: dict[str, Lease] = {}
        # On a FIFO queue, the number of leases without a verdict in each group that has any.
        self._undecided: Counter[str | None] = Counter()
        # Decided leases collect here until the acknowledge stage takes them all at once. That is
        # cheaper than a channel send for each.
        self._untaken: list[Lease] = []
        self._on_decided = Notifier()

    def __iter__(self) -> Iterator[Lease]:
        """Iterate over a copy, so that the table may change meanwhile."""
        return iter(list(self._held.values()))

    @property
    def is_empty(self) -> bool:
        return not (self._held or self.unsent)

    @property
    def too_many_unsent(self) -> bool:
        return self.unsent >= self._max_unsent

    def link_handlers(self, link: HandlerLink) -> None:
        """Give *link* to the leases that are admitted from now on. Call this before `admit`."""
        self._link = link

    def admit(self, messages: list[Received], asked_at: float) -> list[Lease]:
        """Record a receive that was sent at *asked_at*. Return the leases that need a handler."""
        now = self._now()
        expires_at = now + self._visibility
        to_handle = []
        redelivered_groups: set[str | None] = set()
        for received in messages:
            earlier = self._held.get(received.message_id)
            if earlier is not None and earlier.verdict is None:
                # The message came again while it waits or runs. One run of the handler serves both
                # deliveries, but only the newest receipt handle can delete the message.
                earlier.redelivered(received, asked_at, expires_at)
                if self._fifo:
                    redelivered_groups.add(earlier.group)
                continue
            lease = Lease(self._link, received, asked_at, now, expires_at)
            self._held[received.message_id] = lease
            if self._fifo:
                self._count_undecided(lease, +1)
            if earlier is not None and earlier.verdict is DELETE:
                # The message has been handled, but came again before its delete arrived. That
                # delete has an outdated receipt handle, so send another with the new one.
                self.decide(lease, DELETE)
            elif redelivered_groups and lease.group in redelivered_groups:
                # An earlier message of this group is still being handled. If it fails before this
                # one reaches the backlog, this one would run first and break FIFO order. So
                # release it.
                self.decide(lease, RELEASE)
            else:
                to_handle.append(lease)
        return to_handle

    def still_hides(self, lease: Lease, now: float) -> bool:
        """Say whether *lease* is in force: neither run out, nor replaced by a later delivery."""
        return lease.expires_at > now and self._held.get(lease.received.message_id) is lease

    def holds_up_a_group(self, deletes: list[Lease]) -> bool:
        """Say whether SQS is waiting only for *deletes* to give out more of some FIFO group."""
        return self._fifo and any(lease.group not in self._undecided for lease in deletes)

    def decide(self, lease: Lease, verdict: Verdict) -> None:
        """Give *lease* its verdict. If it has one already, that one stands."""
        if lease.verdict is None:
            self.unsent += 1
            if self._fifo:
                self._count_undecided(lease, -1)
            self._pass_to_acknowledger(lease, verdict)

    def forwarded(self, lease: Lease, verdict: Verdict) -> None:
        """Replace a rejection or deferral: by an ack if its copy was accepted, else by a retry."""
        self._pass_to_acknowledger(lease, verdict)

    def release_waiting(self) -> None:
        """Release every message for which no handler has been chosen, or no payload fetched."""
        for lease in self:
            if lease.handler_state is HandlerState.WAITING or lease.awaits_payload:
                self.decide(lease, RELEASE)
                if lease.payload is not None:
                    lease.payload.fetch_scope.cancel()

    async def take_decided(self) -> list[Lease]:
        """Wait for a verdict, and return the leases that have had one since the last call."""
        await self._on_decided.wait_until(lambda: self._untaken)
        taken = self._untaken
        self._untaken = []
        return taken

    def remove(self, leases: list[Lease]) -> None:
        """Forget *leases*, whose verdicts have reached SQS or never will."""
        for lease in leases:
            lease.record_removal()
            # A later delivery of the message may have replaced this lease, and must stay.
            if self._held.get(lease.received.message_id) is lease:
                del self._held[lease.received.message_id]
        self.unsent -= len(leases)
        self._on_removed.notify()

    async def wait_until_sent(self) -> None:
        await self._on_removed.wait_until(lambda: not self.unsent)

    def _pass_to_acknowledger(self, lease: Lease, verdict: Verdict) -> None:
        lease.record_verdict(verdict)
        if not self._untaken:
            self._on_decided.notify()
        self._untaken.append(lease)

    def _count_undecided(self, lease: Lease, change: int) -> None:
        self._undecided[lease.group] += change
        if not self._undecided[lease.group]:
            del self._undecided[lease.group]
