"""The messages of one queue, and the polls that wait for them.

No task keeps time here. Each operation first calls `catch_up`, which replays what fell due since
the last one, each event at its own moment. A task that waits sleeps until the next such event.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import trio

from .._account import SLACK, Account
from .heap import Heap
from .lineup import FifoLineup, StandardLineup, State, Stored
from .settings import QueueSettings


@dataclass(eq=False, kw_only=True)
class Poll:
    most: int
    visibility: int
    ends_at: float
    taken: list[Stored] = field(default_factory=list)  # Copies, as they were when received.
    sleep: trio.CancelScope = field(default_factory=trio.CancelScope)


class Store:
    """*find* gives the store of the queue with an ARN, if there is one."""

    def __init__(
        self,
        account: Account,
        arn: str,
        settings: QueueSettings,
        find: Callable[[str], "Store | None"],
    ) -> None:
        self.arn = arn
        self.settings = settings
        self.messages: OrderedDict[int, Stored] = OrderedDict()
        self.levels: Counter[State] = Counter()
        self.totals: Counter[str] = Counter()
        self.lineup = FifoLineup() if settings.fifo else StandardLineup()
        self._account = account
        self._clock = account.clock
        self._find = find
        self._timers: Heap[Stored] = Heap()
        self._polls: OrderedDict[Poll, None] = OrderedDict()
        self._watchers: list[trio.CancelScope] = []
        self._alarm = math.inf  # No poll sleeps past this moment.

    def catch_up(self) -> float:
        """Bring the queue up to the present, and return that."""
        now = self._clock.now()
        while (moment := self._next_event()) <= now + SLACK:
            while self._timers.lowest_rank() <= moment:
                self._move(self._timers.first(), State.VISIBLE)
            while self._next_expiry() <= moment:
                self._move(next(iter(self.messages.values())), State.GONE)
            self.changed(moment)
        return now

    def add(self, message: Stored, now: float, delay: int = 0) -> None:
        message.arrived_at = now
        self.messages[message.serial] = message
        self.totals["sent"] += 1
        if delay:
            self._move(message, State.DELAYED, until=now + delay)
        else:
            self._move(message, State.VISIBLE)

    def hide(self, message: Stored, until: float) -> None:
        self._move(message, State.HIDDEN, until=until)

    def remove(self, message: Stored) -> None:
        self._move(message, State.GONE)

    def changed(self, now: float) -> None:
        """Serve the polls and wake the watchers. This ends every operation that changes things."""
        while self._polls:
            poll = next(iter(self._polls))
            if poll.ends_at + SLACK >= now and not self._fill(poll, now):
                break
            del self._polls[poll]
            poll.sleep.cancel()
        for watcher in self._watchers:
            watcher.cancel()
        alarm = self._next_event()
        if alarm < self._alarm:
            for poll in self._polls:
                poll.sleep.deadline = self._clock.in_trio(min(alarm, poll.ends_at))
        self._alarm = alarm

    async def receive(self, poll: Poll, now: float, outlives_client: Callable[[], bool]) -> None:
        """Fill *poll*, waiting for messages until it ends."""
        self._polls[poll] = None
        self.changed(now)
        try:
            while poll in self._polls and now + SLACK < poll.ends_at:
                wake_at = self._clock.in_trio(min(self._next_event(), poll.ends_at))
                poll.sleep = trio.CancelScope(deadline=wake_at)
                with poll.sleep:
                    await trio.sleep_forever()
                now = self.catch_up()
        except trio.Cancelled:
            if not outlives_client():
                self._polls.pop(poll, None)
            raise
        self._polls.pop(poll, None)

    async def wait_for_change(self) -> None:
        watcher = trio.CancelScope(deadline=self._clock.in_trio(self._next_event()))
        self._watchers.append(watcher)
        try:
            with watcher:
                await trio.sleep_forever()
        finally:
            self._watchers.remove(watcher)

    def purge(self) -> None:
        now = self.catch_up()
        for message in list(self.messages.values()):
            self.remove(message)
        self.changed(now)

    def end_polls(self) -> None:
        while self._polls:
            self._polls.popitem(last=False)[0].sleep.cancel()

    def _next_event(self) -> float:
        return min(self._timers.lowest_rank(), self._next_expiry())

    def _next_expiry(self) -> float:
        oldest = next(iter(self.messages.values()), None)
        return oldest.arrived_at + self.settings.retention if oldest else math.inf

    def _move(self, message: Stored, state: State, *, until: float | None = None) -> None:
        was, message.state = message.state, state
        self.levels[was] -= 1
        self.levels[state] += 1
        if until is None:
            self._timers.discard(message)
        else:
            self._timers.put(message, until)
        if state is State.GONE:
            del self.messages[message.serial]
        self.lineup.moved(message, was)

    def _fill(self, poll: Poll, now: float) -> bool:
        for message in self.lineup.next_in_line(poll.most):
            if self._redrive(message, now):
                continue
            if message.first_received_at is None:
                message.first_received_at = now
            message.received_at = now
            message.receive_count += 1
            message.receipts += 1
            self.totals["received"] += 1
            self.hide(message, now + poll.visibility)
            poll.taken.append(replace(message))
            if len(poll.taken) == poll.most:
                break
        return bool(poll.taken)

    def _redrive(self, message: Stored, now: float) -> bool:
        policy = self.settings.redrive
        if not policy or message.receipts < policy.max_receives:
            return False
        target = self._find(policy.arn)
        if target is None:
            return False
        self.remove(message)
        self.totals["redriven"] += 1
        serial = next(self._account.serials)
        target.add(replace(message, serial=serial, receipts=0, source_arn=self.arn), now)
        target.changed(now)
        return True
