"""`trioruntime redrive`: choose which dead letters go back, where, and in what order."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import click
import trio

from .._messaging.wire import MAX_BATCH
from ..sqs._queue import Queue
from ._reasons import matches
from ._redrive_mover import Mover, Target, Targets, size_of
from ._redrive_order import in_rounds, in_source_order
from ._scan import QueueScan, ScannedMessage, count_messages, for_each, refuse_redrive_policy
from ._text import escaped, messages, show_progress

# Some of the reasons that are printed for a message that stays in the dead-letter queue. The first
# two are the only ones that do not make the command fail.
CAME_BACK = "it came back during this run"
NO_MATCH = "its reason does not match"
GROUP_IS_BLOCKED = "an earlier message of its group stayed"
ORDER_UNKNOWN = (
    "its place in its FIFO group is not known, as {cause}; --unordered moves it in any order"
)

# One receive asks for no more messages than --rate lets through in this many seconds.
RECEIVE_AHEAD = 60

# The most bytes of messages that are kept in memory to be sorted.
MAX_BYTES_TO_SORT = 256 * 2**20

# To sort, a run reads on to the end of the queue, but at most this far past its count at the start.
MAX_ARRIVALS = 1000


@dataclass(frozen=True, kw_only=True)
class RedriveOptions:
    """The command's options. With no *reasons*, every message matches."""

    to: str | None = None
    limit: int | None = None
    reasons: tuple[str, ...] = ()
    dry_run: bool = False
    rate: float | None = None
    unordered: bool = False
    force: bool = False


async def redrive_messages(options: RedriveOptions, dlq: Queue, stop: trio.Event) -> None:
    """Move messages out of *dlq*, to the queue that *options* names or else to their sources."""
    await RedriveCommand(dlq, await dlq.attributes(), options, stop).run()


@dataclass(frozen=True)
class Route:
    """Where a message is to go.

    Attributes:
        target: The queue, or else the reason why there is none.
        group: The FIFO group whose order the message must keep, if there is one.
    """

    message: ScannedMessage
    target: Target | str
    group: str | None


class RedriveCommand:
    """One run of the command. It counts the messages that were moved and those that stayed.

    Most messages are moved as they are read. But a standard queue delivers in any order, so those
    that belong to a FIFO group are set aside, and are sorted once the whole queue has been read.
    """

    def __init__(
        self, dlq: Queue, attributes: Mapping[str, str], options: RedriveOptions, stop: trio.Event
    ) -> None:
        self._dlq = dlq
        self._attributes = attributes
        self._options = options
        self._stop = stop
        self._scan = QueueScan(dlq, attributes)
        self._targets = Targets(dlq, dlq.full_address(attributes))
        self._mover = Mover(dlq, self._scan, options.rate, stop)
        # The queue that --to names, once it has been found.
        self._to: Target | None = None
        # About how many messages `dlq` held at the start.
        self._total = count_messages(attributes)
        # How many of those are still to be read, so that the run ends even if more keep arriving.
        self._to_read = self._total
        # How many more messages that match may be tried.
        self._to_try = options.limit or math.inf
        # How many messages were moved, or would be in a dry run, by the URL of their target.
        self._moved = Counter[str]()
        # How many messages stayed, for each reason.
        self._stayed = Counter[str]()
        # The messages that wait to be sorted, and their total size.
        self._set_aside: list[ScannedMessage] = []
        self._set_aside_bytes = 0
        # The groups in which a message stayed. Moving a later one would break FIFO order. Each is
        # the URL of its target and its ID. With `None` for the URL, it stands for every target.
        self._blocked_groups: set[tuple[str | None, str]] = set()

    async def run(self) -> None:
        options = self._options
        if options.to is not None:
            # A wrong --to is reported before any message has been received.
            self._to = await self._targets.find(options.to)
        if not options.force and not self._tries_all_that_it_reads():
            refuse_redrive_policy(self._dlq, self._attributes)
        try:
            async with self._scan.releasing():
                unread = await self._move_all()
                unread_text = self._scan.describe_unread(unread)
                # A dry run deletes nothing, so it is not expected to reach the end of a group.
                is_expected = options.dry_run and self._scan.holds_fifo_groups
        finally:
            self._report()
        if unread:
            click.echo(unread_text)
        if not options.dry_run:
            click.echo(f"About {messages(count_messages(await self._dlq.attributes()))} left.")
        failed = self._stayed.total() - self._stayed[CAME_BACK] - self._stayed[NO_MATCH]
        if failed:
            raise click.ClickException(f"{messages(failed)} could not be moved")
        if unread and not is_expected:
            raise click.ClickException(f"about {messages(unread)} could not be read")

    def _tries_all_that_it_reads(self) -> bool:
        """Say whether only a failed call can leave a message that was read in the queue."""
        if self._to is None or self._options.dry_run or self._options.reasons:
            return False
        return not (self._sorts_groups and self._to.limits.fifo)

    @property
    def _sorts_groups(self) -> bool:
        return not self._dlq.address.fifo and not self._options.unordered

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

    async def _move_all(self) -> int:
        """Move the messages that match, and return about how many could not be read."""
        # The count at the start is approximate, so sorting needs the queue to be read to its end.
        while (self._to_read > 0 or self._set_aside) and self._may_go_on():
            if self._set_aside_bytes > MAX_BYTES_TO_SORT:
                await self._give_up(f"there is more than {MAX_BYTES_TO_SORT // 2**20} MiB to sort")
            if self._to_read < -MAX_ARRIVALS:
                await self._give_up(f"more than {MAX_ARRIVALS:,} messages arrived during the run")
            self._show_progress()
            batch = await self._scan.take(self._receive_size())
            if not batch:
                unread = self._scan.unread
                if not self._set_aside:
                    # The rest of that count arrived during the run, or has just been deleted.
                    return min(unread, self._to_read)
                await self._move_set_aside("not every message could be read" if unread else None)
                return unread
            await self._take_in(batch)
        return 0

    async def _give_up(self, cause: str) -> NoReturn:
        await self._move_set_aside(cause)
        raise click.ClickException(f"the queue was not read to its end, as {cause}")

    def _may_go_on(self) -> bool:
        return self._to_try > 0 and not self._stop.is_set()

    def _receive_size(self) -> int:
        size: float = MAX_BATCH
        if not self._set_aside:
            size = min(size, self._to_read)
            # With --reason, a small --limit must not make the search take one message at a time.
            if not self._options.reasons:
                size = min(size, self._to_try)
            if self._options.rate and not self._options.dry_run:
                size = min(size, self._options.rate * RECEIVE_AHEAD)
        return math.ceil(size)

    async def _take_in(self, batch: list[ScannedMessage]) -> None:
        """Move the messages of one receive, or set them aside."""
        routes = []
        for message in batch:
            if self._came_back(message):
                self._stayed[CAME_BACK] += 1
                continue
            self._to_read -= 1
            route = await self._route(message)
            if route.group and self._sorts_groups:
                self._set_aside.append(message)
                self._set_aside_bytes += size_of(message)
            else:
                routes.append(route)
        await self._move_in_order(routes)

    def _came_back(self, message: ScannedMessage) -> bool:
        """Return whether *message* is one of this run's copies, which has failed again."""
        # SQS keeps a message's ID when it moves it. A consumer forwards a new message instead, and
        # records the earlier ID in its note.
        return (
            message.received.message_id in self._mover.copy_ids
            or message.note_field("message_id") in self._mover.copy_ids
        )

    async def _route(self, message: ScannedMessage) -> Route:
        target = self._to or await self._targets.source_of(message)
        # A message whose target is not known may have come from a FIFO queue.
        may_go_to_fifo = isinstance(target, str) or target.limits.fifo
        keeps_order = self._dlq.address.fifo or (self._sorts_groups and may_go_to_fifo)
        group = message.received.attributes.message_group_id if keeps_order else None
        return Route(message, target, group)

    async def _move_set_aside(self, obstacle: str | None) -> None:
        """Sort and move the messages that were set aside, unless an *obstacle* hides the order."""
        routes = [await self._route(message) for message in in_source_order(self._set_aside)]
        await self._move_in_order(routes, obstacle and ORDER_UNKNOWN.format(cause=obstacle))

    async def _move_in_order(self, routes: list[Route], refusal: str | None = None) -> None:
        """Move the messages that can go. With a *refusal*, they stay for that reason instead."""
        # The entries of a call fail independently. So a call has at most one message of a group,
        # and the next is sent only when that one has been copied and deleted.
        for heads in in_rounds(routes, lambda route: route.group):
            by_target = defaultdict[Target, list[ScannedMessage]](list)
            for route in heads:
                if not self._may_go_on():
                    break
                if target := self._admit(route, refusal):
                    by_target[target].append(route.message)
            batches = [
                (target, batch)
                for target, admitted in by_target.items()
                for batch in self._mover.in_batches(target, admitted)
            ]
            await for_each(lambda each: self._move_batch(*each), batches)
            if not self._may_go_on():
                return

    def _admit(self, route: Route, refusal: str | None) -> Target | None:
        """Return the target of a message that may be moved, or else record why it stays."""
        reasons = self._options.reasons
        if reasons and not matches(route.message.reason, reasons):
            self._record_stay(route, NO_MATCH)
            return None
        self._to_try -= 1
        if isinstance(route.target, str):
            self._record_stay(route, route.target)
        elif refusal:
            self._record_stay(route, refusal)
        elif self._blocked_groups & {(None, route.group), (route.target.queue.url, route.group)}:
            self._record_stay(route, GROUP_IS_BLOCKED)
        else:
            return route.target
        return None

    async def _move_batch(self, target: Target, batch: list[ScannedMessage]) -> None:
        if self._options.dry_run:
            self._moved[target.queue.url] += len(batch)
            return
        for message, reason in await self._mover.move(target, batch):
            if reason:
                self._record_stay(await self._route(message), reason)
            else:
                self._moved[target.queue.url] += 1
        self._show_progress()

    def _record_stay(self, route: Route, reason: str) -> None:
        self._stayed[reason] += 1
        if route.group:
            # Two sources that share a standard dead-letter queue may use the same group IDs.
            url = None
            if isinstance(route.target, Target) and not self._dlq.address.fifo:
                url = route.target.queue.url
            self._blocked_groups.add((url, route.group))
