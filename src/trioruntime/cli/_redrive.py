"""`trioruntime redrive`: send dead letters back, copying each before deleting it."""

import math
from collections import Counter
from dataclasses import dataclass

import click
import trio

from .. import ConfigError
from ..aws import AwsError
from ..sqs._dead_letters import copy_of
from ..sqs._outgoing import SendLimits
from ..sqs._queue import Address, Queue
from ..sqs._wire import MAX_BATCH
from ._progress import show_progress
from ._reasons import matches
from ._scan import QueueScan, ScannedMessage, count_messages
from ._text import escaped, messages

# Some of the reasons that are printed for a message that stays in the dead-letter queue. The first
# two are the only ones that do not make the command fail.
CAME_BACK = "it came back during this run"
NO_MATCH = "its reason does not match"
GROUP_IS_BLOCKED = "an earlier message of its group stayed"
HOLD_RAN_OUT = "it could not be kept hidden until its turn"

# One receive asks for no more messages than --rate lets through in this many seconds.
RECEIVE_AHEAD = 60


@dataclass(frozen=True, kw_only=True)
class RedriveOptions:
    """The command's options. With no *reasons*, every message matches."""

    to: str | None = None
    limit: int | None = None
    reasons: tuple[str, ...] = ()
    dry_run: bool = False
    rate: float | None = None


async def redrive_messages(options: RedriveOptions, dlq: Queue, stop: trio.Event) -> None:
    """Move messages out of *dlq*, to the queue that *options* names or else to their sources."""
    await RedriveCommand(dlq, options, stop).run()


class RateLimiter:
    """Spaces callers evenly, at *rate* a second. Time that was not used is not saved up."""

    def __init__(self, rate: float) -> None:
        self._interval = 1 / rate
        self._next_turn = -math.inf
        self._lock = trio.Lock()

    async def wait(self, stop: trio.Event) -> None:
        """Return at the caller's turn, or as soon as *stop* is set."""
        async with self._lock:
            with trio.move_on_at(self._next_turn):
                await stop.wait()
            self._next_turn = trio.current_time() + self._interval


@dataclass(frozen=True)
class Target:
    """A queue that messages are copied to, and what it accepts."""

    queue: Queue
    limits: SendLimits


class RedriveCommand:
    """One run of the command. It counts the messages that were moved and those that stayed."""

    def __init__(self, dlq: Queue, options: RedriveOptions, stop: trio.Event) -> None:
        self._dlq = dlq
        self._options = options
        self._stop = stop
        self._limiter = RateLimiter(options.rate) if options.rate and not options.dry_run else None
        self._scan = QueueScan(dlq)
        # How many messages were moved, or would be in a dry run, by the URL of their target.
        self._moved = Counter[str]()
        # About how many messages `dlq` held at the start.
        self._total = 0
        # How many messages stayed, for each reason.
        self._stayed = Counter[str]()
        # The queues that have been found, by the name, URL or ARN that was looked up.
        self._targets: dict[str, Target] = {}
        # The queues whose redrive policy names `dlq`. This is `None` until they are needed.
        self._source_urls: list[str] | None = None
        # The message IDs that SQS gave to this run's copies.
        self._copy_ids: set[str] = set()
        # The groups in which a message stayed. Moving a later one would break FIFO order.
        self._blocked_groups: set[str] = set()

    async def run(self) -> None:
        if self._options.to is not None:
            # A wrong --to is reported before any message has been received.
            await self._find_target(self._options.to)
        self._total = await count_messages(self._dlq)
        try:
            async with self._scan.releasing():
                unseen = await self._move_all()
        finally:
            self._report()
        if unseen:
            click.echo(unseen)
        if not self._options.dry_run:
            click.echo(f"About {messages(await count_messages(self._dlq))} left.")
        failed = self._stayed.total() - self._stayed[CAME_BACK] - self._stayed[NO_MATCH]
        if failed:
            raise click.ClickException(f"{messages(failed)} could not be moved")

    def _report(self) -> None:
        dry_run = self._options.dry_run
        moved, stayed = ("Would move", "would stay") if dry_run else ("Moved", "stayed")
        click.echo(f"{moved} {messages(self._moved.total())} from {self._dlq.address.name}.")
        if dry_run:
            for url, count in self._moved.most_common():
                click.echo(f"{count:,} would go to {escaped(url)}")
        for reason, count in self._stayed.items():
            click.echo(f"{count:,} {stayed}: {escaped(reason)}")

    def _show_progress(self) -> None:
        moved = f"{self._moved.total():,} {'to move' if self._options.dry_run else 'moved'}"
        show_progress(f"{self._scan.seen:,} of about {self._total:,} read, {moved}")

    async def _move_all(self) -> str | None:
        """Move the messages that match. If some could not be read, return a sentence on them."""
        # The run reads no more messages than were there at its start, so it ends even if more keep
        # arriving.
        to_read = self._total
        to_try = self._options.limit or self._total
        while to_read > 0 and to_try > 0 and not self._stop.is_set():
            self._show_progress()
            batch = await self._scan.take(self._receive_size(to_read, to_try))
            if not batch:
                return self._scan.describe_unseen(self._total)
            groups: dict[str, list[ScannedMessage]] = {}
            for message in batch:
                if self._came_back(message):
                    self._stayed[CAME_BACK] += 1
                elif to_try > 0:
                    to_read -= 1
                    if self._matches(message):
                        to_try -= 1
                    groups.setdefault(self._group_of(message), []).append(message)
            # Groups are moved concurrently, and the messages of each group one after another.
            async with trio.open_nursery() as nursery:
                for group, members in groups.items():
                    nursery.start_soon(self._move_in_order, group, members)
        return None

    def _receive_size(self, to_read: int, to_try: int) -> int:
        # With --reason, a small --limit must not make the search take one message at a time.
        size = min(MAX_BATCH, to_read if self._options.reasons else min(to_read, to_try))
        if self._options.rate and not self._options.dry_run:
            return math.ceil(min(size, self._options.rate * RECEIVE_AHEAD))
        return size

    def _matches(self, message: ScannedMessage) -> bool:
        return not self._options.reasons or matches(message.reason, self._options.reasons)

    def _came_back(self, message: ScannedMessage) -> bool:
        """Return whether *message* is one of this run's copies, which has failed again."""
        # SQS keeps a message's ID when it moves it. A consumer forwards a new message instead, and
        # records the earlier ID in its note.
        return (
            message.received.message_id in self._copy_ids
            or message.note_field("message_id") in self._copy_ids
        )

    def _group_of(self, message: ScannedMessage) -> str:
        """Return the FIFO group of *message*. Without one, it is a group of its own."""
        group = message.received.attributes.message_group_id
        if group and self._dlq.address.fifo:
            return group
        return message.received.message_id

    async def _move_in_order(self, group: str, members: list[ScannedMessage]) -> None:
        for message in members:
            reason: str | None
            if not self._matches(message):
                reason = NO_MATCH
            elif group in self._blocked_groups:
                reason = GROUP_IS_BLOCKED
            else:
                if self._limiter:
                    await self._limiter.wait(self._stop)
                if self._stop.is_set():
                    return
                reason = await self._move(message)
            if reason:
                self._blocked_groups.add(group)
                self._stayed[reason] += 1
            self._show_progress()

    async def _move(self, message: ScannedMessage) -> str | None:
        """Move the message to its target and count it, or return why it stays."""
        try:
            name = self._options.to or message.source or await self._only_source()
            if name is None:
                return "its source is not known; give --to"
            target = await self._find_target(name)
        except (AwsError, ConfigError, click.ClickException) as error:
            return f"its source could not be found; give --to ({error})"
        if not self._options.dry_run and (reason := await self._copy_and_delete(message, target)):
            return reason
        self._moved[target.queue.url] += 1
        return None

    async def _copy_and_delete(self, message: ScannedMessage, target: Target) -> str | None:
        # Once the message has reappeared, another run may move it too, and the delete may fail.
        if not self._scan.has_time_to_move(message):
            return HOLD_RAN_OUT
        # The message is deleted only once its copy has been accepted. A failure or a cancellation
        # between the two calls can leave a duplicate, but cannot lose the message.
        [sent] = await target.queue.send([copy_of(message.received, target.limits, None)])
        if isinstance(sent, AwsError):
            return f"its copy failed ({sent})"
        self._copy_ids.add(sent.message_id)
        [deleted] = await self._dlq.delete([message.received.receipt_handle])
        if isinstance(deleted, AwsError):
            return f"it was copied but not deleted, so it is in both queues ({deleted})"
        self._scan.mark_deleted(message)
        return None

    async def _find_target(self, name: str) -> Target:
        # Two groups may look up the same queue at the same time. They get equal results, so the
        # only cost is the repeated calls.
        if name not in self._targets:
            address = Address.parse("the target", name)
            queue = await self._dlq.sibling(address)
            attributes = await queue.attributes_if_allowed()
            if await self._is_the_dlq(queue.full_address(attributes)):
                raise click.ClickException("the target is the dead-letter queue itself")
            limits = SendLimits.of(address.fifo, attributes)
            self._targets[name] = Target(queue, limits)
        return self._targets[name]

    async def _is_the_dlq(self, target: Address) -> bool:
        # A queue of the same name in another region or account is another queue.
        if target.name != self._dlq.address.name:
            return False
        return target.could_be(self._dlq.full_address(await self._dlq.attributes()))

    async def _only_source(self) -> str | None:
        """Return the URL of the queue that uses this dead-letter queue, if there is exactly one."""
        if self._source_urls is None:
            self._source_urls = await self._dlq.dead_letter_sources()
        return self._source_urls[0] if len(self._source_urls) == 1 else None
