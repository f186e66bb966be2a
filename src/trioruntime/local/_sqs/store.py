"""The messages of one queue, and the polls that wait for them.

There is no background task. Delays, visibility timeouts and retention periods end in `catch_up`,
which replays the events that fell due since its last call, each at its own time. A task that waits
sleeps until the next such event, and then calls `catch_up` itself.

So every operation has three steps: call `catch_up`, make the change, and call `notify_changed`.
There is no checkpoint between the steps, which is why the store needs no lock.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import trio

from .._account import TIME_TOLERANCE, Account
from .attempts import ReceiveAttempts
from .heap import Heap
from .ordering import FifoOrder, StandardOrder, State, StoredMessage
from .settings import QueueSettings


@dataclass(eq=False, kw_only=True)
class Poll:
    """One ReceiveMessage call, which takes up to *max_messages* and waits until *ends_at*."""

    max_messages: int
    visibility: int
    ends_at: float
    attempt_id: str | None
    taken: list[StoredMessage] = field(default_factory=list)
    _sleep_scope: trio.CancelScope = field(default_factory=trio.CancelScope)

    def take(self, message: StoredMessage) -> None:
        # The reply is rendered when the poll's task next runs. By then another poll may have
        # received the message, and this reply must not carry that poll's receipt handle. So the
        # poll keeps a copy.
        self.taken.append(replace(message))

    async def sleep_until(self, deadline: float) -> None:
        """Sleep until *deadline* on Trio's clock, unless `wake` or `reschedule` is called."""
        self._sleep_scope = trio.CancelScope(deadline=deadline)
        with self._sleep_scope:
            await trio.sleep_forever()

    def reschedule(self, deadline: float) -> None:
        self._sleep_scope.deadline = deadline

    def wake(self) -> None:
        self._sleep_scope.cancel()


class Store:
    """The state of one queue. *find_store* returns the store with a given ARN, if there is one."""

    def __init__(
        self,
        account: Account,
        arn: str,
        settings: QueueSettings,
        find_store: Callable[[str], "Store | None"],
    ) -> None:
        self.arn = arn
        self.settings = settings
        self.created_at = account.clock.now()
        self.modified_at = self.created_at
        # The messages by serial number. They are in the order of arrival, so the first one is the
        # next to reach the end of the retention period.
        self.messages: OrderedDict[int, StoredMessage] = OrderedDict()
        # How many messages are in each state now. The count for GONE has no meaning.
        self.levels: Counter[State] = Counter()
        # How many messages have ever been "sent", "received", "acked" and "redriven".
        self.totals: Counter[str] = Counter()
        self.order = FifoOrder() if settings.fifo else StandardOrder()
        self._account = account
        self._clock = account.clock
        self._find_store = find_store
        self._attempts = ReceiveAttempts(self.messages)
        # The delayed and the hidden messages, ranked by the time at which each becomes visible.
        self._timers: Heap[StoredMessage] = Heap()
        # The polls that have no messages yet. This is an ordered set, with the oldest first.
        self._polls: OrderedDict[Poll, None] = OrderedDict()
        # The tasks in `wait_for_change`.
        self._watchers = trio.lowlevel.ParkingLot()
        # Invariant: no poll sleeps past this time.
        self._polls_wake_by = math.inf
        self._lag: Callable[[str], float] | None = None

    def catch_up(self) -> float:
        """Replay the events that have fallen due, and return the current time."""
        now = self._clock.now()
        while (event_time := self._next_event()) <= now + TIME_TOLERANCE:
            while self._timers.lowest_rank() <= event_time:
                self._move(self._timers.first(), State.VISIBLE)
            while self._next_expiry() <= event_time:
                oldest = next(iter(self.messages.values()))
                self._move(oldest, State.GONE)
            self.notify_changed(event_time)
        return now

    def add(self, message: StoredMessage, now: float, delay: float = 0) -> None:
        message.record_arrival(now)
        self.messages[message.serial] = message
        self.totals["sent"] += 1
        if self._lag:
            delay += self._lag(message.id)
        if delay:
            self._move(message, State.DELAYED, until=now + delay)
        else:
            self._move(message, State.VISIBLE)

    def hide(self, message: StoredMessage, until: float) -> None:
        self._move(message, State.HIDDEN, until=until)

    def acknowledge(self, message: StoredMessage) -> None:
        """Remove a message that a client has deleted."""
        self.remove(message)
        self.totals["acked"] += 1

    def remove(self, message: StoredMessage) -> None:
        self._move(message, State.GONE)

    def notify_changed(self, now: float) -> None:
        """Give messages to the waiting polls, oldest poll first, and wake the watchers."""
        while self._polls:
            poll = next(iter(self._polls))
            # A poll can be here after its end, if its client has gone or its task has not run
            # yet. It must not take a message then.
            has_ended = poll.ends_at + TIME_TOLERANCE < now
            if not has_ended:
                self._fill(poll, now)
                if not poll.taken:
                    break
            del self._polls[poll]
            poll.wake()
        self._watchers.unpark_all()
        # The change may have set a timer that is due before the polls would wake. Nothing else
        # would replay that event in time, so the polls have to wake earlier.
        next_event = self._next_event()
        if next_event < self._polls_wake_by:
            for poll in self._polls:
                poll.reschedule(self._clock.to_trio_time(min(next_event, poll.ends_at)))
        self._polls_wake_by = next_event

    async def receive(self, poll: Poll, now: float, outlives_client: Callable[[], bool]) -> None:
        """Wait until *poll* has taken messages or has ended.

        If the call is cancelled and `outlives_client()` is true, the poll stays until its end. It
        can then take messages that no client will see, as a poll on SQS can.
        """
        # A repeat takes no new messages, so it does not wait behind the older polls.
        if not self._repeat_attempt(poll, now):
            self._polls[poll] = None
        self.notify_changed(now)
        try:
            while poll in self._polls and now + TIME_TOLERANCE < poll.ends_at:
                wake_at = min(self._next_event(), poll.ends_at)
                await poll.sleep_until(self._clock.to_trio_time(wake_at))
                now = self.catch_up()
        except trio.Cancelled:
            if not outlives_client():
                self._polls.pop(poll, None)
            raise
        self._polls.pop(poll, None)

    async def wait_for_change(self) -> None:
        """Wait until an operation changes the queue, or until the next event falls due."""
        with trio.move_on_at(self._clock.to_trio_time(self._next_event())):
            await self._watchers.park()

    def update_settings(self, changes: dict[str, str]) -> None:
        """Apply attributes that the caller has checked."""
        # Events that are already due must be replayed under the old settings.
        now = self.catch_up()
        self.modified_at = now
        self.settings = QueueSettings(self.settings.attributes | changes, fifo=self.settings.fifo)
        self.notify_changed(now)

    def purge(self) -> None:
        now = self.catch_up()
        for message in list(self.messages.values()):
            self.remove(message)
        self.notify_changed(now)

    def end_polls(self) -> None:
        """Make every waiting poll return with no messages."""
        while self._polls:
            poll, _ = self._polls.popitem(last=False)
            poll.wake()

    def set_lag(self, lag: Callable[[str], float] | None) -> None:
        """Delay each visible message, and each that arrives later, by `lag(id)` seconds."""
        now = self.catch_up()
        self._lag = lag
        for message in self.messages.values():
            if lag and message.state is State.VISIBLE and (seconds := lag(message.id)):
                self._move(message, State.DELAYED, until=now + seconds)
        self.notify_changed(now)

    def skip_next_wait(self) -> None:
        """End the delays and visibility timeouts that would end next."""
        now = self.catch_up()
        # The messages of one receive, or of one batch of changes, come back together.
        until = self._timers.lowest_rank() + 0.1
        while self._timers and self._timers.lowest_rank() <= until:
            self._move(self._timers.first(), State.VISIBLE)
        self.notify_changed(now)

    def _next_event(self) -> float:
        """Return when a message next becomes visible or expires, or infinity if none will."""
        return min(self._timers.lowest_rank(), self._next_expiry())

    def _next_expiry(self) -> float:
        oldest = next(iter(self.messages.values()), None)
        return oldest.arrived_at + self.settings.retention if oldest else math.inf

    def _move(self, message: StoredMessage, state: State, *, until: float | None = None) -> None:
        """Put *message* in *state*. If *until* is given, it becomes visible at that time.

        Every change of state comes through here, so that the counts, the timers and the order
        always agree with the messages.
        """
        previous = message.state
        message.move_to(state)
        self.levels[previous] -= 1
        self.levels[state] += 1
        if until is None:
            self._timers.discard(message)
        else:
            self._timers.put(message, until)
        if state is State.GONE:
            del self.messages[message.serial]
        self.order.state_changed(message, previous)

    def _fill(self, poll: Poll, now: float) -> None:
        """Give *poll* as many of the deliverable messages as it may take."""
        # An abandoned poll with the same id may have taken messages while this one waited.
        if self._repeat_attempt(poll, now):
            return
        for message in self.order.deliverable(poll.max_messages):
            # Like SQS, this redrives a message only when a receive would otherwise return it.
            if self._redrive_if_due(message, now):
                continue
            message.record_receive(now)
            self.totals["received"] += 1
            self.hide(message, now + poll.visibility)
            poll.take(message)
            if len(poll.taken) == poll.max_messages:
                break
        if poll.attempt_id and poll.taken:
            self._attempts.record(poll.attempt_id, poll.taken, now)

    def _repeat_attempt(self, poll: Poll, now: float) -> bool:
        """Give *poll* the messages of an earlier receive with its id. Say if there were any."""
        if poll.attempt_id is None:
            return False
        messages = self._attempts.repeatable(poll.attempt_id, now)
        if not messages:
            return False
        for message in messages:
            self.hide(message, now + poll.visibility)
            poll.take(message)
        self._attempts.record(poll.attempt_id, poll.taken, now)
        return True

    def _redrive_if_due(self, message: StoredMessage, now: float) -> bool:
        """Move a message that has had all its receives to the dead-letter queue. Say if it did."""
        policy = self.settings.redrive
        if not policy or message.receives_here < policy.max_receives:
            return False
        target = self._find_store(policy.arn)
        if target is None:
            # The dead-letter queue has been deleted, so the message goes on being delivered.
            return False
        self.remove(message)
        self.totals["redriven"] += 1
        serial = self._account.next_serial()
        target.add(replace(message, serial=serial, receives_here=0, source_arn=self.arn), now)
        target.notify_changed(now)
        return True
