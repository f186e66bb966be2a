"""Asks a consumer's limits for permits, for many messages at once.

One task works in rounds. A round takes all that has come up since the last: requests, permits to
give back, and lines to compare with their limits. It asks the limits of this process first, and
then the shared ones in one transaction. What the first gave is undone if the second refuse, so no
message holds one permit while it waits for another.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import msgspec
import trio

from ... import LifecycleError, ServiceError
from ..._messaging.gate import Gate
from ..._messaging.ledger import Answer, Key, Request, Room
from ..._messaging.limits import Candidate, Limit, Reply, Round, Store
from ..._messaging.message import Delivery
from ..._messaging.wire import MAX_BATCH, MAX_DELAY
from ...lowlevel import Notifier, RepeatedFault, current_deadline, describe_error, get_logger
from .context import ConsumerContext
from .failures import FailurePolicy
from .holdings import Holdings
from .lease import Lease
from .leases import LeaseTable
from .local_limits import LocalLimits
from .tries import Requeue, Tries
from .verdicts import GIVE_BACK, Excused
from .waiting import WaitingLines

logger = get_logger("trioruntime")

# The most seconds between two transactions, which is also the delay after one that failed.
IDLE_INTERVAL = 0.5

# A transaction is given up after this many seconds, so that a renewal has several attempts.
TRANSACTION_TIMEOUT = 8

# Another replica cannot wake a line in memory. So the line is compared with a shared limit at this
# interval, or less often where that would read more than so many keys a second.
SHARED_CHECK_INTERVAL = 0.2
MAX_CHECKS_PER_SECOND = 2000
LOCAL_CHECK_INTERVAL = 5

# How many parked messages are sent back to their queue at a time.
HAND_BACK_SIZE = 100


class Client(Protocol):
    """The invoke stage, while it runs."""

    def room_for_parked(self) -> tuple[int, Counter[Key]]:
        """Return `Round.room` and `Round.unstarted`."""

    def add_unparked(self, leases: list[Lease]) -> None: ...

    def wake(self, rooms: dict[Key, Room]) -> None: ...


class Ask:
    """The requests of one call. If the database fails, it ends with no `answers`."""

    def __init__(self, leases: list[Lease], requests: list[Request]) -> None:
        self.serial = leases[0].ticket.serial if leases[0].ticket else 0
        self.leases = leases
        self.requests = requests
        self.answers: list[Answer] = []
        self.ended = trio.Event()
        self.is_withdrawn = False

    def withdraw(self) -> None:
        self.is_withdrawn = True

    def end(self, answers: list[Answer]) -> None:
        self.answers = answers
        # The next round may begin before the call's task has run.
        for lease, answer in zip(self.leases, answers, strict=False):
            if lease.ticket is not None:
                is_pending = answer.refused_by is not None and not answer.is_parked
                lease.set_ticket(lease.ticket._replace(is_pending=is_pending))
        self.ended.set()


class Limiter(Gate):
    """Runs in the consumer's `open`. As a gate, it is closed while its database is down.

    The `delay` of an answer that it gives is the time of Trio's clock at which the message begins.

    Attributes:
        error: Why the latest transaction failed, if it did.
        parked: How many messages of the queue are in the table, as of two seconds ago at most.
    """

    must_be_asked = False

    def __init__(
        self,
        limits: Sequence[Limit],
        store: Store | None,
        context: ConsumerContext,
        leases: LeaseTable,
        tries: Tries,
        failures: FailurePolicy,
    ) -> None:
        self.limits = limits
        self.lines = WaitingLines(context.now)
        self.holdings = Holdings(context, leases, tries)
        self.error: str | None = None
        self.parked = None if store is None else 0
        self.has_counted_parked = store is None
        self.quotas = {limit._name: limit._quota for limit in limits}
        self._local = LocalLimits({e._name: e._quota for e in limits if e._database is None})
        self._store = store
        self._context = context
        self._leases = leases
        self._tries = tries
        self._failures = failures
        self._client: Client | None = None
        self._asks: list[Ask] = []
        # The keys of the permits that each message has, which it must give back.
        self._permits: dict[Lease, list[Key]] = {}
        self._abandoned: set[Lease] = set()
        self._has_news = store is not None
        self._on_news = Notifier()
        self._next_round_at = math.inf
        self._one_round = trio.StrictFIFOLock()
        self._is_leaving = False
        self._fault = RepeatedFault(logger)

    def try_enter(self, delivery: Delivery) -> bool:
        return self.error is None

    def serve(self, client: Client | None) -> None:
        self._client = client
        self.notify()

    def notify(self) -> None:
        """Begin a round as soon as the present one has ended."""
        self._has_news = True
        self._on_news.notify()

    def ask(self, ask: Ask) -> None:
        self._asks.append(ask)
        self.notify()

    def release(self, lease: Lease) -> None:
        """Give back the permits of *lease*, if it has any."""
        keys = self._permits.pop(lease, [])
        self._local.undo(keys)
        for key in keys:
            self._on_free(key)
        if lease not in self._abandoned and self.holdings.remove(lease):
            self.notify()

    def keep_permits(self) -> None:
        """Let the present permits expire in the database, as their handlers still run.

        Those of this process never expire, so `release` still gives them back.
        """
        self._abandoned.update(self._permits)

    def take_settled(self, leases: list[Lease]) -> list[Lease]:
        """Take over the verdicts that are for the table, and return the leases of the others."""
        others = [lease for lease in leases if not self.holdings.settle(lease)]
        if len(others) < len(leases):
            self.notify()
        return others

    async def run(self) -> None:
        with self._local.listening(self._on_free):
            async with trio.open_nursery() as nursery:
                if self._store is not None:
                    nursery.start_soon(self.holdings.watch, self._store)
                while True:
                    with trio.move_on_at(min(self._next_round_at, self.lines.next_check_at)):
                        await self._on_news.wait_until(lambda: self._has_news)
                    async with self._one_round:
                        await self._run_round()
                    if self.error is not None:
                        await trio.sleep(IDLE_INTERVAL)

    async def finish(self) -> None:
        """Save the last releases. The last consumer of a queue sends its parked messages back.

        Its successor may have no limit, and would never look for them.
        """
        if self._store is None:
            return
        self._is_leaving = True
        # The first copies are few, because the role may turn out not to be allowed to send.
        after, size, is_last = 0, MAX_BATCH, False
        with trio.move_on_at((trio.current_time() + current_deadline()) / 2):
            while True:
                await self._leases.wait_until_sent()
                async with self._one_round:
                    if self._leases.unsent:
                        continue  # The round before this one has leased rows, and given them back.
                    work = self.holdings.begin_round(())
                    room = size if self._tries.may_send else 0
                    reply = await self._exchange(
                        replace(work, is_leaving=True, room=room, after=after)
                    )
                    is_last = reply is not None and reply.is_last
                    if reply is None or not reply.unparked:
                        break
                    leases = self.holdings.admit(reply.unparked)
                for lease, message in zip(leases, reply.unparked, strict=True):
                    verdict = Requeue(delay=message.delay, tries=message.earlier_tries)
                    can_go = message.delay <= MAX_DELAY and self._tries.can_replace(lease)
                    self._failures.decide(
                        lease, verdict if can_go else Excused(delay=message.delay)
                    )
                after, size = max(each.row for each in reply.unparked), HAND_BACK_SIZE
        if is_last and self.parked:
            text = (
                "%s leaves %d messages parked. They run once a consumer of the queue has a limit "
                "in this database, or after `trioruntime limits requeue`"
            )
            logger.warning(text, self._context.name, self.parked)

    def _on_free(self, key: Key) -> None:
        if self.lines.check_now(key):
            self.notify()

    async def _run_round(self) -> None:
        self._has_news = False
        asks, self._asks = [ask for ask in self._asks if not ask.is_withdrawn], []
        asks.sort(key=lambda ask: ask.serial)
        leases = [lease for ask in asks for lease in ask.leases]
        requests = [request for ask in asks for request in ask.requests]
        watched = self.lines.take_due()
        began = self._context.now()
        with self._local.ledger() as ledger:
            answers = ledger.decide(self._part(each, is_local=True) for each in requests)
            rooms = {key: ledger.room(key, at) for key, at in watched.items() if key in self._local}
        answers = [_counted_from(began, answer) for answer in answers]
        self._wake(rooms, began, LOCAL_CHECK_INTERVAL)
        if self._store is not None:
            watched = {key: since for key, since in watched.items() if key not in rooms}
            answers = await self._ask_database(leases, requests, answers, watched)
        for lease, request, answer in zip(leases, requests, answers, strict=False):
            if answer.refused_by is None:
                keys = self._permits[lease] = self._needing_permits(request.keys)
                self.holdings.add(lease, [key for key in keys if key not in self._local])
        for ask in asks:
            ask.end(answers[: len(ask.leases)])
            del answers[: len(ask.leases)]
            for lease in ask.leases if ask.is_withdrawn else ():
                self.release(lease)

    async def _ask_database(
        self,
        leases: list[Lease],
        requests: list[Request],
        local_answers: list[Answer],
        watched: dict[Key, float],
    ) -> list[Answer]:
        """Run one transaction, and return the final answers, or none if it fails."""
        candidates = [
            Candidate(self._part(request, is_probe=bool(a.refused_by)), each.received, each.attempt)
            for each, request, a in zip(leases, requests, local_answers, strict=True)
        ]
        asked = self._needing_permits([key for each in candidates for key in each.request.keys])
        work = replace(self.holdings.begin_round(asked), candidates=candidates, watched=watched)
        rates = sum(quota.per is not None for quota in self.quotas.values())
        work = replace(work, has_one_slot=rates * self._context.options.batching.size <= 1)
        if work.is_upkeep:
            work = replace(work, waiting=self.lines.count_by_limit())
        if self._is_leaving:
            work = replace(work, is_leaving=True)
        elif self._client is not None:
            room, unstarted = self._client.room_for_parked()
            work = replace(work, room=room, unstarted=unstarted)
        reply = None
        spent_until = self._local.spent_until(key for each in requests for key in each.keys)
        try:
            reply = await self._exchange(work)
        finally:
            unused: list[Key] = []
            for index, (request, local) in enumerate(zip(requests, local_answers, strict=True)):
                if not local.refused_by and (reply is None or reply.answers[index].refused_by):
                    unused += request.keys
            self._local.undo(unused, spent_until)
        now = self._context.now()
        self._next_round_at = now + IDLE_INTERVAL
        if reply is None:
            for key in watched:
                self.lines.check_now(key)
            return []
        self._next_round_at = min(self._next_round_at, reply.read_at + reply.next_due)
        interval = max(SHARED_CHECK_INTERVAL, len(watched) / MAX_CHECKS_PER_SECOND)
        self._wake(reply.rooms, reply.read_at, interval)
        if unparked := self.holdings.admit(reply.unparked) if reply.unparked else None:
            if self._client is not None:
                self._client.add_unparked(unparked)
            for lease in () if self._client else unparked:
                self._failures.decide(lease, GIVE_BACK)
        return [
            _joined(local, _counted_from(reply.read_at, shared))
            for local, shared in zip(local_answers, reply.answers, strict=True)
        ]

    async def _exchange(self, work: Round) -> Reply | None:
        assert self._store is not None
        sent_at, reply = self._context.now(), None
        error = f"no answer within {TRANSACTION_TIMEOUT} s"
        try:
            with trio.move_on_after(TRANSACTION_TIMEOUT):
                reply = await self._store.exchange(work)
            if self._context.now() > sent_at + TRANSACTION_TIMEOUT:
                # Trio's thread was blocked. The permits in this reply were not renewed meanwhile.
                reply = None
        except (ServiceError, LifecycleError) as failure:
            error = describe_error(failure)
        finally:
            if reply is None:
                self.holdings.round_failed(work)
        if reply is None:
            text = "%s cannot reach its limits, so no handler begins until it can: %s"
            self._fault.warning(text, self._context.name, error)
        else:
            if self.error is not None:
                logger.info("%s can reach its limits again", self._context.name)
            self.holdings.round_ended(work, reply, sent_at)
            self.quotas.update(reply.quotas)
            self.has_counted_parked |= reply.parked is not None
            counted = (self.parked or 0) if reply.parked is None else reply.parked
            self.parked = max(0, counted + reply.parked_change)
        self._set_gate(error if reply is None else None)
        return reply

    def _set_gate(self, error: str | None) -> None:
        # Nothing could run under a paused limit without a key, so nothing is received.
        is_paused = any(self.quotas[e._name].is_paused for e in self.limits if e._key is None)
        state = (error is None and not is_paused, error is not None)
        self.error, self.is_pause = error, is_paused
        if state != (self.allows_polls, self.must_be_asked):
            self.allows_polls, self.must_be_asked = state
            self.wake()

    def _wake(self, rooms: dict[Key, Room], read_at: float, interval: float) -> None:
        for key, room in rooms.items():
            self.lines.check_at(
                key, read_at + (interval if room.free else min(room.delay, interval))
            )
        if rooms and self._client is not None:
            self._client.wake(rooms)

    def _needing_permits(self, keys: list[Key]) -> list[Key]:
        return [key for key in keys if self.quotas[key.name].per is None]

    def _part(self, request: Request, *, is_local: bool = False, is_probe: bool = False) -> Request:
        """Return *request* for only the limits of this process, or only the shared ones."""
        keys = [key for key in request.keys if (key in self._local) == is_local]
        return msgspec.structs.replace(request, keys=keys, is_probe=is_probe)


def _counted_from(time: float, answer: Answer) -> Answer:
    return msgspec.structs.replace(answer, delay=time + answer.delay)


def _joined(local: Answer, shared: Answer) -> Answer:
    if shared.is_parked or (shared.refused_by and not local.refused_by):
        return shared
    return local if local.refused_by or local.delay > shared.delay else shared
