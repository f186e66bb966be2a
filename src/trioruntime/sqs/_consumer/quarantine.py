"""Runs a message alone if it is suspected of killing the process, so that a death convicts only it.

`tries` says which messages are suspects. The quarantine is one for all the consumers of a run of
Trio, because they share the process. While it has a suspect, no poll and no other handler begins.
"""

import math
from collections.abc import Callable

import trio

from ..._messaging.gate import Gate
from ..._messaging.message import Delivery
from ...lowlevel import Notifier, get_logger
from .backlog import Backlog
from .lease import Lease
from .parts import ConsumerParts
from .verdicts import Excused

logger = get_logger("trioruntime")

# The seconds between two looks at the consumers: while they wait for a suspect, and otherwise.
SHORT_INTERVAL = 0.05
LONG_INTERVAL = 1

# A suspect waits for the handlers that are younger than the first time, in seconds. It then has the
# process to itself for the second. So a handler that never ends cannot stop all other work.
MAX_WAIT_FOR_HANDLER = 30
MAX_TIME_ALONE = 60

# A poll that stays open for this many seconds has found no further suspect.
MAX_WAIT_FOR_POLL = 0.5

# Each follower of a suspect is hidden for this many seconds longer than the message before it.
STAGGER = 5

# The most seconds for which a retry waits for the copies of messages on their last receive.
MAX_WAIT_FOR_COPIES = 2


class Quarantine:
    """The state that the consumers of one run share.

    Attributes:
        suspect: The message whose turn it is.
        is_closed: Whether all other work must wait.
    """

    def __init__(self) -> None:
        self.members: list[QuarantineGate] = []
        self.suspect: Lease | None = None
        self.is_closed = False
        self._closed_at = -math.inf
        self._alone_until = math.inf

    def close(self) -> None:
        """Stop the other work, unless a suspect has had the process for too long already."""
        if self.suspect is None:
            self._set_closed(True)

    def step(self) -> None:
        """Send back the suspects that can wait in their queue, and give the next one its turn."""
        now = trio.current_time()
        if self.suspect is not None and not any(each.holds(self.suspect) for each in self.members):
            self.suspect = None
        waiting = [(lease, member) for member in self.members for lease in member.runnable_suspects]
        if self.suspect is None:
            self._set_closed(bool(waiting))
        else:
            self._set_closed(now < self._alone_until)
        if not waiting:
            return
        # A death is a strike against every suspect that is held. So those that can be replaced by
        # a copy go back. The others take turns in an order that is reversed after each death, and
        # so each has run before the culprit by the second one.
        is_reversed = max(lease.strikes or 0 for lease, _ in waiting) % 2 == 1
        waiting.sort(key=lambda pair: pair[0].received.first_id, reverse=is_reversed)
        waiting.sort(key=lambda pair: pair[1].tries.can_copy(pair[0]))
        for lease, member in waiting[self.suspect is None :]:
            if member.tries.can_copy(lease):
                delay = 0 if self.is_closed else MAX_TIME_ALONE
                member.backlog.dismiss(lease, Excused(delay=delay))
            elif lease is self.suspect:
                # Its call ended before the handler began, as when its limits could not be reached.
                member.resume(lease)
        polls_may_stay = now >= self._closed_at + MAX_WAIT_FOR_POLL
        if self.suspect is None and all(each.is_quiet(polls_may_stay) for each in self.members):
            self.suspect, member = waiting[0]
            self._alone_until = now + MAX_TIME_ALONE
            member.choose(self.suspect)

    def _set_closed(self, is_closed: bool) -> None:
        if is_closed != self.is_closed:
            self.is_closed = is_closed
            self._closed_at = trio.current_time()
            for member in self.members:
                member.follow_quarantine()


_current: trio.lowlevel.RunVar[Quarantine] = trio.lowlevel.RunVar("quarantine")


def _current_quarantine() -> Quarantine:
    try:
        return _current.get()
    except LookupError:
        _current.set(Quarantine())
        return _current.get()


class QuarantineGate(Gate):
    """One consumer's part in the quarantine."""

    backlog: Backlog  # `run` sets this.

    def __init__(self, parts: ConsumerParts) -> None:
        self.tries = parts.tries
        self._context = parts.context
        self._leases = parts.leases
        self._polls = parts.polls
        self._heartbeat = parts.heartbeat
        self._other_gates = (parts.pause, parts.requirements)
        self._quarantine = _current_quarantine()
        self._last_began: Callable[[], float] = lambda: -math.inf
        self._has_news = False
        self._on_news = Notifier()
        self._chosen: Lease | None = None
        # The messages on their last receive whose copies are on the way.
        self._copied: list[Lease] = []
        self._copies_due_at = -math.inf

    @property
    def runnable_suspects(self) -> list[Lease]:
        """The suspects that wait for their turn. While the consumer is held up, none counts."""
        return self.backlog.suspects if self._is_unhindered else []

    @property
    def _is_unhindered(self) -> bool:
        return all(gate.allows_polls for gate in self._other_gates)

    @property
    def has_runnable_suspect(self) -> bool:
        return bool(self.runnable_suspects) or (self._chosen is not None and self._is_unhindered)

    def try_enter(self, delivery: Delivery) -> bool:
        assert isinstance(delivery, Lease)
        if self._quarantine.is_closed and delivery is not self._quarantine.suspect:
            return False
        # A message with an unexplained receive may kill the process before the copies are made.
        return delivery.is_explained or not self._copied

    def notice_suspect(self) -> None:
        """Stop the other work at once. The suspect may still be on its way to the backlog."""
        # Only a member opens the quarantine again, and a dead letter can be sent after `run` ends.
        if self in self._quarantine.members:
            self._quarantine.close()
        self._notify()

    def spare_followers(self, suspect: Lease, received: list[Lease]) -> None:
        """Have a FIFO *suspect* and its followers come back one by one, if the process dies.

        Followers that came with a killer every time would have its count, and be convicted next.
        Only a suspect with no strike is parted from them. After a strike that would be too late,
        and they are safer with it, where they are seen to be followers.
        """
        if self._heartbeat and self._context.queue.address.fifo and suspect.strikes == 0:
            first, *followers = [each for each in received if each.group == suspect.group]
            if first is suspect and followers:
                self._heartbeat.stagger(followers, STAGGER)

    def notice_copy(self, lease: Lease) -> None:
        """Keep the possible killers waiting until a copy has replaced *lease*."""
        self._copied.append(lease)
        self._copies_due_at = self._context.now() + MAX_WAIT_FOR_COPIES
        self.follow_quarantine()
        self._notify()

    def follow_quarantine(self) -> None:
        self.allows_polls = not self._quarantine.is_closed
        self.must_be_asked = self._quarantine.is_closed or bool(self._copied)
        self.wake()

    def holds(self, suspect: Lease) -> bool:
        """Say whether *suspect* is this consumer's, and its turn is not over."""
        if suspect is self._chosen and (suspect.strikes is None or suspect.verdict is not None):
            self._chosen = None
            self.wake()
        return suspect is self._chosen

    def is_quiet(self, polls_may_stay: bool) -> bool:
        return (
            (polls_may_stay or not self._polls.open)
            and not self._leases.unsent
            and not any(lease.lag and lease.is_being_extended for lease in self._leases)
            and self._last_began() + MAX_WAIT_FOR_HANDLER <= self._context.now()
        )

    def choose(self, suspect: Lease) -> None:
        text = "%s runs message %s alone, because the process may have died during its last try"
        logger.warning(text, self._context.name, suspect.received.first_id)
        self._chosen = suspect
        self.resume(suspect)

    def resume(self, suspect: Lease) -> None:
        self.backlog.resume(suspect)
        self.wake()

    async def run(self, backlog: Backlog, last_began: Callable[[], float]) -> None:
        """Take part in the quarantine until cancelled.

        *last_began* returns when the consumer's youngest running handler began, or minus infinity.
        """
        self.backlog, self._last_began = backlog, last_began
        quarantine = self._quarantine
        quarantine.members.append(self)
        try:
            self.follow_quarantine()
            while True:
                await self._on_news.wait_until(lambda: self._has_news)
                self._has_news = False
                await self._attend()
        finally:
            quarantine.members.remove(self)
            quarantine.step()

    async def _attend(self) -> None:
        """Look at the consumers at intervals, until this one has no suspect and awaits no copy."""
        while True:
            is_awaited = self._quarantine.is_closed or self._copied
            await trio.sleep(SHORT_INTERVAL if is_awaited else LONG_INTERVAL)
            self._forget_sent_copies()
            self._quarantine.step()
            if not (self.backlog.suspects or self._chosen or self._copied):
                return

    def _forget_sent_copies(self) -> None:
        if self._copied:
            is_overdue = self._context.now() >= self._copies_due_at
            self._copied = [each for each in self._copied if not (is_overdue or each.is_removed)]
            self.follow_quarantine()

    def _notify(self) -> None:
        self._has_news = True
        self._on_news.notify()
