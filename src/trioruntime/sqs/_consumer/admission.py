"""Lets a call begin under the consumer's limits, and sets aside the messages that must wait.

A call asks only once it has a handler's slot, and has passed every gate. So a permit is never held
while its message waits for something else. A message that is refused leaves the call at once.

| Refused by | The message |
|---|---|
| A limit without a key | Waits in memory and keeps its slot, since no other message could run |
| A key, on a FIFO queue | Waits in memory, and its group frees its slot |
| A shared key | Has been parked in the table, and is deleted from its queue |
| A key of this process | Waits in memory and frees its slot, or is deferred if too many wait |
"""

import enum
import itertools
import json
import math
import random
import uuid
from collections import Counter
from collections.abc import Callable
from functools import partial

import trio

from ... import Outcome, Stage
from ..._messaging.decoders import DecodeError
from ..._messaging.keys import storable
from ..._messaging.ledger import Answer, Key, Request, Room
from ..._messaging.limits import Unparked
from ..._messaging.message import DELETE, Message
from ..._messaging.wire import MAX_DELAY
from .backlog import Backlog
from .call import Call, Caller
from .content import Decoded, Deferred, Undecodable
from .lease import Lease, Ticket
from .limiter import Ask, Limiter
from .parts import ConsumerParts
from .tries import Requeue
from .verdicts import GIVE_BACK, Cause, Ending

# On a standard queue, this many messages of one key wait in memory.
MAX_LINE = 100

# A rate's slot is not used if the handler would begin later than this share of the time between two
# slots, and this many seconds. Otherwise starts would come in a burst after Trio was blocked.
MAX_LATE_SHARE = 0.9
MAX_LATE = 0.1


class Admission:
    """The invoke stage's use of *limiter*.

    Args:
        convert: Decodes the bodies of messages that come from the table.
        dispatch: Starts the calls that are due.
    """

    def __init__(
        self,
        parts: ConsumerParts,
        limiter: Limiter,
        backlog: Backlog,
        caller: Caller,
        stopping: trio.Event,
        convert: Callable[[list[Lease]], None],
        dispatch: Callable[[], None],
    ) -> None:
        self._parts = parts
        self._context = parts.context
        self._fifo = parts.context.queue.address.fifo
        self._limiter = limiter
        self._lines = limiter.lines
        self._backlog = backlog
        self._caller = caller
        self._stopping = stopping
        self._convert = convert
        self._dispatch = dispatch
        self._serials = itertools.count()
        # This doubles while every slot comes too late, so a slow database cannot stop all work.
        self._tolerance = 1

    def give_tickets(self, leases: list[Lease]) -> None:
        for lease in leases:
            lease.set_ticket(Ticket(next(self._serials)))

    async def run(self, call: Call, task: trio.lowlevel.Task, scope: trio.CancelScope) -> None:
        """Like `Caller.run`, for those messages of *call* that their limits let begin."""
        if self._stopping.is_set() and not call.runs_in_drain:
            return
        leases = self._with_keys(call)
        if not leases:
            await self._caller.run(call, task, scope)
            return
        ask = Ask(leases, [self._request(lease) for lease in leases])
        tolerance = self._tolerance
        try:
            with self._caller.counted_as_waiting(call, None):
                self._limiter.ask(ask)
                await ask.ended.wait()
                answers = dict(zip(leases, ask.answers, strict=False))
                granted = {lease: a.delay for lease, a in answers.items() if not a.refused_by}
                if len(granted) < len(answers):
                    self._set_aside(call, answers)
                if granted and max(granted.values()) > self._context.now():
                    await trio.sleep_until(max(granted.values()))
            is_safe = granted and all(map(self._limiter.holdings.is_safe, granted))
            if is_safe and self._is_in_time(max(granted.values()), tolerance):
                for lease in granted:
                    self._end_wait(lease)
                call.admit(granted)
                await self._caller.run(call, task, scope)
        finally:
            ask.withdraw()
            self._save_last_receives(call)
            for lease in leases:
                # A message that has left the call may have its permits from another call by now.
                if lease in call.batch:
                    self._caller.threads.after_thread(task, partial(self._limiter.release, lease))

    def room_for_parked(self) -> tuple[int, Counter[Key]]:
        unstarted = Counter(
            lease.received.line
            for lease in self._backlog.held.unparked
            if isinstance(lease.received, Unparked) and lease.ticket and lease.ticket.is_pending
        )
        if self._stopping.is_set() or not self._parts.gates.allow_polls:
            return 0, unstarted
        concurrency = self._parts.concurrency
        idle = concurrency.limit - concurrency.active + len(self._caller.waiting)
        # A busy consumer still takes one, or the messages of its queue would always go first.
        room = max(1, idle * self._context.options.batching.size) - unstarted.total()
        return max(0, room), unstarted

    def add_unparked(self, leases: list[Lease]) -> None:
        self._parts.tries.count(leases)
        self._convert(leases)
        for lease in leases:
            message = lease.received
            assert isinstance(message, Unparked)
            waiting_from = self._context.now() - message.waited
            lease.set_ticket(
                Ticket(next(self._serials), {message.line: message.since}, waiting_from)
            )
        self._backlog.held.unparked.update(leases)
        self._backlog.add(leases)
        self._dispatch()

    def wake(self, rooms: dict[Key, Room]) -> None:
        for key, room in rooms.items():
            for waiter in self._lines.wake(key, room.free):
                self._backlog.end_wait(waiter)
        self._dispatch()

    async def serve(self) -> None:
        """Take parked and woken messages from the limiter, until cancelled."""
        self._limiter.serve(self)
        try:
            await self._give_back_expiring()
        finally:
            self._limiter.serve(None)
            # The consumer gives a verdict to every message that is left when its `work` ends.
            self._lines.remove_if(lambda lease: True)

    async def _give_back_expiring(self) -> None:
        """Replace each waiting message by a copy before its visibility can run out."""
        context = self._context
        margin = context.visibility / 2

        def is_expiring(lease: Lease) -> bool:
            now = context.now()
            can_extend = context.options.heartbeat and lease.allowed_visibility(1, now + margin)
            return not (can_extend or lease.is_unparked) and lease.expires_at - now <= margin

        # On a FIFO queue a copy would lose its place. The message is received again there.
        while True:
            await trio.sleep(math.inf if self._fifo else margin / 2)
            for waiter in self._lines.remove_if(is_expiring):
                self._backlog.end_wait(waiter, self._copy_of(waiter.lease, 0) or GIVE_BACK)
                self._dispatch()  # A drain may be waiting for this message.

    def _save_last_receives(self, call: Call) -> None:
        """If *call* has lost only permits, keep the messages that cannot go back to their queue."""
        for lease, ending in call.endings.items():
            is_held = ending.cause is Cause.LEASE_LOST and not any(e.lost for e in call.batch)
            if is_held and self._parts.tries.cannot_go_back(lease):
                call.endings[lease] = Ending(Cause.OUTAGE, returned=ending.returned)

    def _with_keys(self, call: Call) -> list[Lease]:
        """Return the messages of *call* that could run, each with a ticket that has its keys."""
        for lease in call.batch:
            for key in lease.ticket.since if lease.ticket else ():
                self._lines.note_asking(key, lease)
        now = self._context.now()

        def can_run(lease: Lease) -> bool:
            return type(lease.content) is Decoded and lease.may_run(now) and self._find_keys(lease)

        return self._backlog.runnable(call.batch, can_run)[0]

    def _find_keys(self, lease: Lease) -> bool:
        """Say whether the keys of *lease* are known. If a key function fails, the message does."""
        ticket = lease.ticket or Ticket(next(self._serials))
        if ticket.keys:
            return True
        try:
            keys = [
                Key(
                    limit._name,
                    storable(_text_of(limit._key(Message(lease)))) if limit._key else "",
                )
                for limit in self._limiter.limits
            ]
        except Exception as error:
            assert type(lease.content) is Decoded
            source = lease.content.source or Deferred(lease.content.route)
            lease.converted(Undecodable(error, source))
            return False
        lease.set_ticket(ticket._replace(keys=keys))
        return True

    def _request(self, lease: Lease) -> Request:
        assert lease.ticket is not None
        keys, since = list(lease.ticket.keys), lease.ticket.since
        behind = [key for key in keys if key in self._lines and key not in since]
        group = lease.group if self._fifo else None
        return Request(keys=keys, since=since, behind=behind, group=group)

    def _set_aside(self, call: Call, answers: dict[Lease, Answer]) -> None:
        refused = {lease for lease, answer in answers.items() if answer.refused_by}
        kept, firsts = self._backlog.take_out(call.batch, refused)
        call.shrink(kept)
        self._caller.note_progress()
        self._context.observe(Stage.REFUSAL, Outcome.SUCCESS, count=len(firsts))
        for lease in firsts:
            answer, ticket = answers[lease], lease.ticket
            key = answer.refused_by
            assert key is not None
            assert ticket is not None
            if answer.is_parked:
                self._backlog.leave(lease, DELETE)
                continue
            waiting_from = min(ticket.waiting_from, self._context.now())
            since = {**ticket.since, key: answer.since}
            lease.set_ticket(ticket._replace(since=since, waiting_from=waiting_from))
            is_full = self._lines.length(key) >= MAX_LINE or not self._backlog.held.can_rest(
                [lease]
            )
            # The delay grows with the line's age, and chance spreads the copies over that time.
            delay = min(1 + random.uniform(0, 1.5) * self._lines.age(key), MAX_DELAY)
            if key.value and is_full and (copy := self._copy_of(lease, delay)):
                self._backlog.leave(lease, copy)
            else:
                self._backlog.wait(lease, key, answer.since)
        self._limiter.notify()

    def _copy_of(self, lease: Lease, delay: float) -> Requeue | None:
        is_possible = lease.expires_at > self._context.now() and self._parts.tries.can_replace(
            lease
        )
        return Requeue(delay=delay, tries=lease.attempt - 1) if is_possible else None

    def _is_in_time(self, due_at: float, tolerance: int) -> bool:
        """Say whether a slot may still be used. *tolerance* is from when it was asked for."""
        quotas = self._limiter.quotas.values()
        interval = min((each.per / each.number for each in quotas if each.per), default=math.inf)
        allowed = max(interval * MAX_LATE_SHARE, MAX_LATE)
        late = self._context.now() - due_at
        if late > allowed * tolerance:
            self._tolerance = 2 * tolerance
            return False
        if late <= allowed:
            self._tolerance = 1
        return True

    def _end_wait(self, lease: Lease) -> None:
        assert lease.ticket is not None
        if (seconds := self._context.now() - lease.ticket.waiting_from) >= 0:
            self._context.observe(Stage.WAIT, Outcome.SUCCESS, seconds=seconds)
        lease.set_ticket(None)


def _text_of(key: object) -> str:
    """Return the text of a user's key. It is stored, so every release must give the same."""
    if isinstance(key, enum.Enum):
        return _text_of(key.value)
    if isinstance(key, tuple):
        return json.dumps([_text_of(part) for part in key])
    if isinstance(key, str | int | uuid.UUID):
        return str(key)
    # The text of another object may differ between replicas, and `None` is usually a missing field.
    raise DecodeError(
        f"a limit's key must be a str, an int, a UUID or a tuple of those, got {type(key).__name__}"
    )
