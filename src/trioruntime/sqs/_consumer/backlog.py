"""The messages that wait for a handler, in the order in which they may run. No I/O happens here.

The rule of a FIFO queue stands here and nowhere else: a group ends at its first message that is not
deleted. The later ones wait while the consumer keeps that message, or go back to the queue with it.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..._messaging.ledger import Key
from ..._messaging.message import DELETE, Action, Verdict
from .capacity import Slots
from .held_slots import HeldSlots
from .lease import Lease
from .parts import ConsumerParts
from .verdicts import GIVE_BACK, RERUN, RERUN_AFTER_OUTAGE, RERUN_IN_SMALLER_BATCH, Excused, Rerun
from .waiting import Waiter, WaitingLines

# When a failed message goes back, its followers stay hidden for this many seconds longer. SQS then
# delivers it alone, and its next try uses up none of their receives.
FOLLOWER_LAG = 2

Group = str | None


class Resting(NamedTuple):
    """A message that is due to run again. If *size* is not 0, its group has freed its slot."""

    due_at: float
    serial: int
    lease: Lease
    size: int


class Backlog:
    """Holds each message from its conversion until its final verdict, and then frees its slot.

    On a FIFO queue, a group has one slot. Only its first message is ever ready or resting, and the
    later ones are its followers.

    Args:
        may_give_back: Says whether a message may go back now, for no fault of its own. It may not
            during a stop while a poll is open, because that poll could receive it again.

    Attributes:
        ready: The messages that may run now, oldest first. Other classes only read it.
        suspects: Those that must run alone, and wait for `resume`. Other classes only read it.
        lines: Those that wait for a limit.
    """

    def __init__(
        self,
        parts: ConsumerParts,
        slots: Slots,
        *,
        may_give_back: Callable[[], bool],
        on_suspect: Callable[[], None],
    ) -> None:
        self.ready: deque[Lease] = deque()
        self.suspects: list[Lease] = []
        self.lines = parts.limiter.lines if parts.limiter else WaitingLines(parts.context.now)
        self.held = HeldSlots(slots)
        self._slots = slots
        self._leases = parts.leases
        self._failures = parts.failures
        self._tries = parts.tries
        self._fifo = parts.context.queue.address.fifo
        self._now = parts.context.now
        self._may_give_back = may_give_back
        self._on_suspect = on_suspect
        # The messages of each group that are not deleted, in order, the running ones included.
        self._groups: dict[Group, deque[Lease]] = {}
        # For each group that is in a handler's call, how many of its messages are.
        self._taken: dict[Group, int] = {}
        self._resting: list[Resting] = []  # This is a heap.
        self._serials = itertools.count()
        # The messages that wait for `may_give_back`, or for their group's first message to go back.
        self._leaving: list[tuple[Lease, Verdict]] = []
        self._left_groups: set[Group] = set()

    @property
    def next_due_at(self) -> float:
        return self._resting[0].due_at if self._resting else math.inf

    def add(self, leases: list[Lease]) -> None:
        if not self._fifo:
            for lease in leases:
                if lease.strikes is None:
                    self.ready.append(lease)
                else:
                    self._make_ready(lease)
            return
        followers = 0
        for lease in leases:
            if lease.group in self._left_groups:
                self._give_back(lease, GIVE_BACK)
                followers += 1
            elif group := self._groups.get(lease.group):
                group.append(lease)
                followers += 1
            else:
                self._groups[lease.group] = deque([lease])
                self._make_ready(lease)
        self._slots.release(followers)

    def can_fill(self, size: int) -> bool:
        """Say whether at least *size* messages are ready, or follow one that is ready."""
        if not self._fifo or len(self.ready) >= size:
            return len(self.ready) >= size
        return sum(len(self._groups[lease.group]) for lease in self.ready) >= size

    def take(self, size: int) -> list[Lease]:
        """Remove and return up to *size* messages: ready ones, each with its followers.

        Messages whose batch has been limited go only with others that have the same limit.
        """
        ready = self.ready
        if size == 1 and not self._fifo:
            return [ready.popleft()]
        max_batch = ready[0].max_batch
        size = min(size, max_batch or size)
        taken: list[Lease] = []
        while ready and len(taken) < size and ready[0].max_batch == max_batch:
            first = ready.popleft()
            members = itertools.islice(self._group_of(first), size - len(taken))
            count = len(taken)
            taken.extend(itertools.takewhile(lambda each: each.max_batch == max_batch, members))
            if self._fifo:
                self._taken[first.group] = len(taken) - count
        return taken

    def runnable(
        self, batch: list[Lease], can_run: Callable[[Lease], bool]
    ) -> tuple[list[Lease], list[Lease]]:
        """Return the messages of *batch* for the handler, and those to be judged without it.

        A group ends at its first message that cannot run. That one is judged only if it is the
        first of its group, because it must not fail before the earlier ones have been handled.
        """
        runnable: list[Lease] = []
        refused: list[Lease] = []
        ended: set[Group] = set()
        for lease in batch:
            if lease.group in ended:
                continue
            if can_run(lease):
                runnable.append(lease)
                continue
            if self._group_of(lease)[0] is lease:
                refused.append(lease)
            if self._fifo:
                ended.add(lease.group)
        return runnable, refused

    def take_out(
        self, batch: list[Lease], refused: Container[Lease]
    ) -> tuple[list[Lease], list[Lease]]:
        """Return what is left of *batch* without the *refused*, and those for `wait` or `leave`.

        A refused follower, and the rest of its group, become ready in their turn.
        """
        kept, firsts = [], []
        cut: set[Group] = set()
        for lease in batch:
            if lease not in refused and lease.group not in cut:
                kept.append(lease)
                continue
            if self._group_of(lease)[0] is lease:
                firsts.append(lease)
            if self._fifo:
                cut.add(lease.group)
                self._taken[lease.group] -= 1
                if not self._taken[lease.group]:
                    del self._taken[lease.group]
        return kept, firsts

    def wait(self, first: Lease, key: Key, since: float) -> None:
        """Put *first* in the line of *key*. If that is for every message, it keeps its slot."""
        first.drop_body()
        self.lines.add(key, first, since, self.held.rest(self._group_of(first)) if key.value else 0)

    def end_wait(self, waiter: Waiter, verdict: Verdict | None = None) -> None:
        """Make a message ready that has left its line, or send it back with *verdict*."""
        self.held.stop_resting(waiter.size)
        if verdict is not None:
            self.leave(waiter.lease, verdict)
        elif waiter.lease.strikes is None:
            self.ready.append(waiter.lease)
        else:
            self.ready.appendleft(waiter.lease)  # It is the suspect whose turn it is.

    def finish(self, batch: list[Lease], verdicts: Mapping[Lease, Verdict]) -> None:
        """Apply the *verdicts* for a batch that was taken. A message with none is ready again."""
        reruns = []
        if self._fifo:
            for name in {lease.group: None for lease in batch}:
                reruns += self._finish_group(name, verdicts)
        else:
            for lease in batch:
                verdict = verdicts.get(lease, RERUN)
                if verdict is DELETE:
                    self._leases.decide(lease, verdict)
                    lease.drop_body()
                elif self._apply(lease, verdict, len(verdicts)):
                    reruns.append(lease)
            if self.held.unparked:
                self.held.release(set(batch).difference(reruns))
            else:
                self._slots.release(len(batch) - len(reruns))
        while reruns:
            self._make_ready(reruns.pop(), is_first=True)

    def behind_rejected(self) -> Iterator[Lease]:
        """Yield the followers that wait for `forwarded`."""
        for first, *followers in self._groups.values():
            if first.verdict is not None and first.verdict.action is Action.REJECT:
                yield from followers

    def forwarded(self, lease: Lease) -> None:
        """Go on with the group of a rejected message, now that its copy has been sent or failed."""
        group = self._groups.get(lease.group)
        if group and group[0] is lease:
            assert lease.verdict is not None
            if lease.verdict is DELETE:
                group.popleft()
                self._advance(lease.group)
            else:
                self.leave(lease, lease.verdict)

    def resume(self, suspect: Lease) -> None:
        """Make *suspect* the next message to run."""
        self.suspects.remove(suspect)
        self.ready.appendleft(suspect)

    def dismiss(self, suspect: Lease, verdict: Verdict) -> None:
        """Send *suspect* back to its queue."""
        self.suspects.remove(suspect)
        self.leave(suspect, verdict)

    def wake_due(self) -> None:
        """Make the resting messages ready whose time has come."""
        while self.next_due_at <= self._now():
            resting = heapq.heappop(self._resting)
            self.held.stop_resting(resting.size)
            self._make_ready(resting.lease)

    def give_back(self, keep: Callable[[Lease], bool]) -> None:
        """Send back the messages that no handler has, except in a group with one to *keep*."""
        leaving, self._leaving, self._left_groups = self._leaving, [], set()
        for lease, verdict in leaving:
            self._failures.decide(lease, verdict)

        def stays(first: Lease) -> bool:
            return any(map(keep, self._group_of(first)))

        for waiting in (self.ready, self.suspects):
            firsts = list(waiting)
            waiting.clear()
            for first in firsts:
                if stays(first):
                    waiting.append(first)
                else:
                    self.leave(first, GIVE_BACK)
        resting, self._resting = self._resting, []
        for each in resting:
            if stays(each.lease):
                heapq.heappush(self._resting, each)
            else:
                self.held.stop_resting(each.size)
                # The try that it has failed has been counted already.
                self.leave(each.lease, Excused(delay=max(0, each.due_at - self._now())))
        for waiter in self.lines.remove_if(lambda first: not stays(first)):
            self.end_wait(waiter, GIVE_BACK)
        for name, taken in self._taken.items():
            group = self._groups[name]
            followers = list(itertools.islice(group, taken, None))
            if not any(map(keep, followers)):
                self._groups[name] = deque(itertools.islice(group, taken))
                self._give_back_all(followers, GIVE_BACK)

    def _group_of(self, lease: Lease) -> deque[Lease]:
        return self._groups[lease.group] if self._fifo else deque([lease])

    def _make_ready(self, lease: Lease, *, is_first: bool = False) -> None:
        if lease.strikes is not None and not lease.is_convicted:
            self.suspects.append(lease)
            self._on_suspect()
        elif is_first:
            self.ready.appendleft(lease)
        else:
            self.ready.append(lease)

    def _apply(self, lease: Lease, verdict: Verdict, batch_size: int) -> bool:
        """Apply *verdict* to one message, and say whether the consumer keeps it for a rerun."""
        if not isinstance(verdict, Rerun) or lease.verdict is not None:
            self._give_back(lease, verdict)
            return False
        lease.keep_for_rerun(is_own_try=verdict.is_own_try, is_outage=verdict is RERUN_AFTER_OUTAGE)
        lease.drop_body()
        if verdict is RERUN_IN_SMALLER_BATCH:
            lease.limit_batch(math.ceil(batch_size / 2))
        return True

    def _finish_group(self, name: Group, verdicts: Mapping[Lease, Verdict]) -> list[Lease]:
        """Apply the *verdicts* of one group. Return its first message if that is to run at once."""
        group, taken = self._groups[name], self._taken.pop(name)
        while taken and (group[0].verdict or verdicts.get(group[0])) is DELETE:
            deleted = group.popleft()
            self._failures.decide(deleted, DELETE)
            taken -= 1
            if deleted.given not in (None, DELETE):
                # The handler retried it after `ack(now=True)`, and expects the rest to run again.
                verdicts = {}
        if not taken:
            self._advance(name)
            return []
        first = group[0]
        verdict = verdicts.get(first, RERUN)
        # The others must run after the first, so their verdicts and their tries don't count.
        is_split = verdict is RERUN_IN_SMALLER_BATCH
        for follower in itertools.islice(group, 1, taken):
            if follower.verdict is None:
                self._apply(follower, verdict if is_split else RERUN, len(verdicts))
        if isinstance(verdict, Rerun) and first.verdict is None:
            self._apply(first, verdict, len(verdicts))
            if not verdict.delay:
                return [first]
            self._rest(first, verdict.delay)
        elif verdict.action is Action.REJECT and first.verdict is None:
            self._failures.decide(first, verdict)  # The group waits for `forwarded`.
        else:
            self.leave(first, verdict)
        return []

    def _advance(self, name: Group) -> None:
        """Make the next message of a group ready. It takes over the slot of the one before it."""
        group = self._groups[name]
        # A message of a batch may have been deleted by `ack(now=True)`, ahead of its turn.
        while group and group[0].verdict is DELETE:
            group.popleft()
        if group:
            self._make_ready(group[0])
        else:
            del self._groups[name]
            self._slots.release(1)

    def _rest(self, first: Lease, delay: float) -> None:
        size = self.held.rest(self._groups[first.group])
        resting = Resting(self._now() + delay, next(self._serials), first, size)
        heapq.heappush(self._resting, resting)

    def leave(self, first: Lease, verdict: Verdict) -> None:
        """Send *first* back to its queue with *verdict*, and its followers after it."""
        self._give_back(first, verdict)
        self.held.release([first])
        if not self._fifo:
            return
        followers = itertools.islice(self._groups.pop(first.group), 1, None)
        if not self._may_give_back():
            self._left_groups.add(first.group)
        has_failed = not isinstance(verdict, Excused) or first.reruns
        if has_failed and self._tries.has_redrive_policy:
            delay = first.expires_at - self._now() if verdict.delay is None else verdict.delay
            self._give_back_all(followers, Excused(delay=max(0, delay) + FOLLOWER_LAG))
        else:
            self._give_back_all(followers, GIVE_BACK)

    def _give_back_all(self, leases: Iterable[Lease], verdict: Verdict) -> None:
        for lease in leases:
            self._give_back(lease, verdict)

    def _give_back(self, lease: Lease, verdict: Verdict) -> None:
        if isinstance(verdict, Excused) and not self._may_give_back():
            self._leaving.append((lease, verdict))
        else:
            self._failures.decide(lease, verdict)
