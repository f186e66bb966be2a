"""Counts the tries that are a message's own. There is no I/O here.

SQS counts receives, and a receive is not always a try: the message may have arrived during a stop,
or waited behind another in its FIFO group. Three things keep the two counts together.

- On a standard queue, such a message is replaced by a copy, whose mark holds its tries so far.
- On a FIFO queue a copy would lose its place, so a failed message is kept and retried in place.
- The consumer remembers how the receives that it has seen ended.

A message that is past its limit, and whose last try nobody saw end, is a suspect: the process may
have died while it ran. It runs alone, and each further receive is a strike against it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._messaging.message import Action, Verdict
from ..._messaging.wire import COPY_ATTRIBUTE, MAX_DELAY
from .._dead_letters import DeadLetterPlan, has_room_for_mark
from .context import ConsumerContext
from .lease import MAX_STRIKES, Lease
from .verdicts import Excused

# Without a copy, a stop uses up a receive as a death does. So one such receive makes no suspect.
MIN_RECEIVES_OF_SUSPECT = 3

# Without a mark, a count beyond `MAX_STRIKES` may date from before the message had a limit. Such a
# message goes on running alone, and is convicted only at every so many receives.
STRIKE_PERIOD = 16

# A FIFO follower uses up a receive whenever its group goes back. So a consumer that has a limit
# takes none while its handlers take longer than this many seconds, or if a redrive policy allows
# only this many receives.
MAX_HANDLER_TIME_FOR_FOLLOWERS = 1
MAX_RECEIVES_WITHOUT_FOLLOWERS = 2

# For this many visibility timeouts after a conviction, the rest of that FIFO group counts as the
# killer's followers. Another killer needs at least four to reach its own conviction.
VISIBILITIES_AFTER_CONVICTION = 3

# The most messages whose earlier tries are remembered.
MAX_REMEMBERED = 10_000


@dataclass(frozen=True, kw_only=True, slots=True)
class Requeue(Verdict):
    """A marked copy takes the message's place, and so gets all its receives anew."""

    action: Action = Action.DEFER
    tries: int


class Record(NamedTuple):
    """A message had had *tries* of its own when its receive number *receive_count* ended."""

    receive_count: int
    tries: int


class Tries:
    """What one consumer knows of its messages' tries, and how many *plan* allows.

    Attributes:
        limit: The tries that a message may have. It is infinite if there is no dead-letter queue.
        may_send: Whether a copy may be sent to the queue, as far as is known.
        retries_in_place: Whether a FIFO group's first message is kept between its tries.
    """

    def __init__(self, plan: DeadLetterPlan, context: ConsumerContext) -> None:
        self._fifo = context.queue.address.fifo
        self.limit = min(plan.max_tries, plan.max_receives)
        self.retries_in_place = self._fifo and context.options.heartbeat and plan.may_forward
        self._plan = plan
        self._context = context
        self._may_copy = plan.may_copy
        # Without a dead-letter queue the plan has not asked SQS, so a copy is tried when needed.
        self.may_send = plan.may_copy or (self.limit == math.inf and not self._fifo)
        self._records: dict[str, Record] = {}
        # The FIFO groups whose killer has just been convicted, and until when that matters.
        self._killers_groups: dict[str | None, float] = {}
        self._suspect_from = self.limit + 1
        if self.retries_in_place:
            # SQS moves a message that has had all its receives, so its strikes must come before.
            self._suspect_from = min(self._suspect_from, plan.max_receives - MAX_STRIKES)
        if not plan.may_copy:
            self._suspect_from = max(self._suspect_from, MIN_RECEIVES_OF_SUSPECT)
        self._is_slow = not context.options.batching.takes_list
        self._wary_until = -math.inf
        if plan.has_hidden_messages:
            # They may be those of a process that has died, and will come back together.
            self._be_wary()

    @property
    def reads_singly(self) -> bool:
        """Whether a receive is to ask for only one message, and so takes no follower."""
        if not self._fifo or self.limit == math.inf:
            return False
        has_few_receives = self._plan.max_receives <= MAX_RECEIVES_WITHOUT_FOLLOWERS
        return has_few_receives or self._is_slow or self._context.now() < self._wary_until

    def handler_took(self, seconds: float) -> None:
        if not self._context.options.batching.takes_list:
            self._is_slow = seconds > MAX_HANDLER_TIME_FOR_FOLLOWERS

    def _be_wary(self) -> None:
        """Take no followers for a while, if SQS would move a killer before it is convicted."""
        if self._suspect_from + MAX_STRIKES > self._plan.max_receives:
            self._wary_until = self._context.now() + 2 * self._context.visibility

    @property
    def has_redrive_policy(self) -> bool:
        return self._plan.max_receives < math.inf

    def count(self, leases: list[Lease]) -> list[Lease]:
        """Work out the earlier tries of one receive's messages. Return those that have had any."""
        counted = []
        groups = set()
        for lease in leases:
            received = lease.received
            attributes = received.message_attributes
            is_copy = attributes is not None and COPY_ATTRIBUTE in attributes
            if is_copy or received.attributes.approximate_receive_count != "1":
                self._count(lease, is_follower=lease.group in groups or self._follows_killer(lease))
                if self._fifo and lease.is_convicted:
                    self._note_killer(lease)
                counted.append(lease)
            if self._fifo:
                groups.add(lease.group)
        return counted

    def _follows_killer(self, lease: Lease) -> bool:
        return self._context.now() < self._killers_groups.get(lease.group, -math.inf)

    def _note_killer(self, lease: Lease) -> None:
        now = self._context.now()
        groups = {group: until for group, until in self._killers_groups.items() if until > now}
        groups[lease.group] = now + VISIBILITIES_AFTER_CONVICTION * self._context.visibility
        self._killers_groups = groups

    def _count(self, lease: Lease, *, is_follower: bool) -> None:
        received = lease.received
        receives = received.attributes.receive_count
        record = self._records.get(received.message_id)
        if record is None or record.receive_count >= receives:
            record = Record(0, received.earlier_tries)
            is_explained = receives == 1 and not record.tries
        else:
            is_explained = receives == record.receive_count + 1
        attempt = record.tries + receives - record.receive_count
        strikes = None
        count = receives if self._fifo else attempt
        if not is_explained:
            self._be_wary()
            if count >= self._suspect_from:
                strikes = int(count - self._suspect_from)
        if strikes is not None and strikes > MAX_STRIKES and received.copy_mark is None:
            strikes = MAX_STRIKES if strikes % STRIKE_PERIOD == MAX_STRIKES else strikes % 2
        if is_follower:
            # Its receives were those of the message before it, which had not been deleted.
            attempt = record.tries + 1
            strikes = None if strikes is None else 0
        lease.counted(attempt, is_explained=is_explained, strikes=strikes)

    def is_on_last_receive(self, lease: Lease) -> bool:
        """Say whether the redrive policy would move the message if it went back to its queue."""
        receives = lease.received.attributes.receive_count
        return receives >= self._plan.max_receives and not lease.is_unparked

    def is_last_try(self, lease: Lease) -> bool:
        if lease.attempt >= self.limit:
            return True
        can_try_again = self.retries_in_place or self._can_requeue(lease)
        return self.is_on_last_receive(lease) and not can_try_again

    def moves_last_try(self, lease: Lease) -> bool:
        """Say whether the consumer makes the dead letter, or leaves that to the redrive policy."""
        if not self._plan.may_forward:
            return False
        is_policys_limit = self._plan.max_receives < self._plan.max_tries
        # SQS gives no reason, and on a FIFO queue it would take the rest of the group too.
        is_plain = not (self._fifo or lease.max_batch)
        return not (is_policys_limit and is_plain and self.is_on_last_receive(lease))

    def can_copy(self, lease: Lease) -> bool:
        """Say whether its row, or a marked copy in its place, can keep the message's tries."""
        return lease.is_unparked or (self._may_copy and self.can_replace(lease))

    def can_replace(self, lease: Lease) -> bool:
        """Say whether a copy with a mark can be sent to the queue."""
        return self.may_send and has_room_for_mark(lease.received, self._context.max_bytes)

    def own_tries(self, lease: Lease) -> int:
        """Return the tries of a parked message that goes back to its row."""
        record = self._records.pop(lease.received.message_id, None)
        return record.tries if record else lease.attempt - isinstance(lease.verdict, Excused)

    def replacement_for(self, lease: Lease) -> Requeue | None:
        """Return the copy that must take the place of a message before it runs, if one must."""
        if lease.is_explained or not (self._plan.may_forward and self.can_copy(lease)):
            return None
        if lease.strikes is not None and lease.received.copy_mark is None:
            # Only a mark proves that a message has run alone. One that is far past its limit
            # failed before it had a limit, so it first gets one more ordinary try.
            is_far_past = lease.attempt > self.limit + 1
            return Requeue(delay=0, tries=int(self.limit) - is_far_past)
        if lease.received.attributes.receive_count > 1 and self.is_on_last_receive(lease):
            # If the process died, the redrive policy would move it.
            return Requeue(delay=0, tries=lease.attempt - 1)
        return None

    def cannot_go_back(self, lease: Lease) -> bool:
        """Say whether another receive could dead-letter the message, although it had no try."""
        receives = lease.received.attributes.receive_count
        is_at_risk = receives >= self._suspect_from or self.is_on_last_receive(lease)
        return is_at_risk and not self._can_requeue(lease)

    def can_spare_a_receive(self, lease: Lease) -> bool:
        receives = lease.received.attributes.receive_count
        return receives + 1 < min(self.limit, self._suspect_from) or self.can_copy(lease)

    def stop_copying(self) -> None:
        """Call this once SQS has refused a copy for lack of a permission."""
        self._may_copy = self.may_send = False

    def going_back(self, lease: Lease, retry: Verdict, now: float) -> Verdict:
        """Record that the message goes back to its queue. Return *retry*, or a `Requeue` for it."""
        is_excused = isinstance(retry, Excused)
        tries = lease.attempt - is_excused
        if lease.strikes is None:
            self.remember(lease, tries)
        left = lease.expires_at - now
        if left <= 0 or lease.lost:
            # Another consumer may have the message, so a copy could be a duplicate.
            return retry
        delay = left if retry.delay is None else retry.delay
        if lease.is_unparked:
            # It stays in its row, unless only the redrive policy can make it a dead letter.
            needs_copy = not is_excused and tries >= self.limit and self.can_replace(lease)
        elif self.is_on_last_receive(lease):
            needs_copy = self._can_requeue(lease) and (is_excused or tries < self.limit)
        else:
            needs_copy = is_excused and delay <= MAX_DELAY and self._can_requeue(lease)
        return Requeue(delay=min(delay, MAX_DELAY), tries=tries) if needs_copy else retry

    def remember(self, lease: Lease, tries: int) -> None:
        """Record that the present receive has ended in good order, after *tries* in all."""
        received = lease.received
        self._records.pop(received.message_id, None)
        self._records[received.message_id] = Record(received.attributes.receive_count, tries)
        if len(self._records) > MAX_REMEMBERED:
            del self._records[next(iter(self._records))]

    def _can_requeue(self, lease: Lease) -> bool:
        # A copy with no room for its mark forgets its tries, so it is made only as a last resort.
        is_running_out = lease.received.attributes.receive_count >= self.limit
        return self.can_copy(lease) or (self._may_copy and is_running_out)
