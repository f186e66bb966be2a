"""Reading through a queue once, and then making the messages that remain visible again."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import click
import trio

from .._messaging.wire import MAX_BATCH, NOTE, Received, in_batches
from ..sqs._dead_letters import MAX_REASON_LENGTH
from ..sqs._queue import Queue
from ._text import messages, show_progress

T = TypeVar("T")

# The seconds for which a scanned message is hidden. If the command is killed before it can release
# its messages, they come back after this long.
VISIBILITY_TIMEOUT = 300

# A message that is still held is hidden again once it has fewer than this many seconds left.
EXTEND_BELOW = 200

# The seconds between two searches for such messages, and the most that one extension may take.
EXTEND_INTERVAL = 10

# A message with fewer seconds left than this may reappear before it could be copied and deleted.
MIN_TIME_TO_MOVE = 60

# The most messages that a scan holds. SQS allows about 120,000 in flight.
MAX_HELD = 100_000

# How many batch calls are made at a time.
CONCURRENT_CALLS = 10

# The reasons of messages to which no consumer gave one.
MOVED_BY_SQS = "SQS moved it after too many receives"
NO_REASON = "no reason was recorded"

# The seconds that releasing the messages may take at the end, even after a cancellation.
RELEASE_TIMEOUT = 60

# The seconds that a receive waits. With 0, SQS would ask only some of its servers.
WAIT_TIME = 1

# A receive can be empty although messages are waiting. If the queue's counts say that there are
# more, a scan gives up only after this many empty receives in a row.
MAX_EMPTY_RECEIVES = 5


@dataclass(frozen=True)
class ScannedMessage:
    """A received message, and what it says about how it came to be in a dead-letter queue."""

    received: Received

    @property
    def source_arn(self) -> str | None:
        """The queue that SQS moved the message from, if a redrive policy moved it."""
        return self.received.attributes.dead_letter_queue_source_arn

    @property
    def source(self) -> str | None:
        """The queue that the message came from, whether a consumer or SQS moved it."""
        return self.note_field("source_arn") or self.note_field("source") or self.source_arn

    @property
    def reason(self) -> str:
        """Why the message is a dead letter, as far as it says."""
        if reason := self.note_field("reason"):
            return reason[:MAX_REASON_LENGTH]
        return MOVED_BY_SQS if self.source_arn else NO_REASON

    @property
    def note(self) -> dict[str, object]:
        """The attribute that a consumer adds when it forwards a message, or an empty dict."""
        # Any sender can set that attribute, so it may be missing or hold anything at all.
        try:
            note = json.loads(self.received.attribute_values()[NOTE])
        except (KeyError, TypeError, ValueError, RecursionError):
            return {}
        return note if isinstance(note, dict) else {}

    def note_field(self, field: str) -> str | None:
        """Return a field of `note`, if it is text."""
        value = self.note.get(field)
        return value if isinstance(value, str) else None


@dataclass(frozen=True)
class Hold:
    """The latest receipt handle of a hidden message, and the earliest time that it can reappear."""

    receipt_handle: str
    until: float


class QueueScan:
    """Receives each message of *queue* once, and keeps it hidden until `releasing` ends.

    *attributes* are the queue's own. They are empty if the role may not read them.

    Attributes:
        total: About how many messages the queue held at the start, or `None` if that is not known.
        seen: How many different messages `take` has returned.
        unread: About how many other messages the queue held when `take` last returned none.
    """

    def __init__(self, queue: Queue, attributes: Mapping[str, str]) -> None:
        self.total = count_messages(attributes) if attributes else None
        self.seen = 0
        self.unread = 0
        self._queue = queue
        # The messages that the scan is keeping hidden, by message ID.
        self._held: dict[str, Hold] = {}
        # A standard queue can deliver a message again even after it was deleted.
        self._deleted_ids: set[str] = set()

    @property
    def holds_fifo_groups(self) -> bool:
        """Whether the scan's own messages keep SQS from delivering the rest of their groups."""
        return self._queue.address.fifo and bool(self._held)

    @asynccontextmanager
    async def releasing(self) -> AsyncIterator[None]:
        """Keep the scanned messages hidden, and make them visible however the block ends."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_hidden)
                yield
                nursery.cancel_scope.cancel()
        finally:
            with trio.move_on_after(RELEASE_TIMEOUT, shield=True):
                await for_each(self._release, in_batches(list(self._held)))
            show_progress("")
            if self._held:
                still_hidden = messages(len(self._held))
                raise click.ClickException(
                    f"{still_hidden} will stay hidden up to {VISIBILITY_TIMEOUT} s"
                )

    async def take(self, max_messages: int) -> list[ScannedMessage]:
        """Return up to *max_messages* new messages, or an empty list if no more can be read."""
        for _ in range(MAX_EMPTY_RECEIVES):
            if new := await self._receive_new(max_messages):
                return new
            if self.total is not None:
                count = count_messages(await self._queue.attributes())
                self.unread = max(0, count - len(self._held))
                # Each count is approximate, so both have to say that nothing is left.
                if not self.unread and self.seen >= self.total:
                    break
        return []

    async def _receive_new(self, max_messages: int) -> list[ScannedMessage]:
        # SQS can deliver a message again, for example when its visibility timeout could not be
        # extended. More repeats than there are scanned messages are taken to mean that the queue
        # has nothing new. Without that limit, this loop might never end.
        repeats = 0
        while repeats <= self.seen and len(self._held) < MAX_HELD:
            until = trio.current_time() + VISIBILITY_TIMEOUT
            batch = await self._queue.receive(
                min(max_messages, MAX_BATCH),
                WAIT_TIME,
                VISIBILITY_TIMEOUT,
                system_attributes=["All"],
            )
            if not batch:
                break
            # One reply can also hold the same message twice.
            distinct = {received.message_id: received for received in batch}
            new = []
            for message_id, received in distinct.items():
                if message_id not in self._held and message_id not in self._deleted_ids:
                    new.append(ScannedMessage(received))
                # SQS only promises to honour the latest receipt handle of a message.
                self._held[message_id] = Hold(received.receipt_handle, until)
            if new:
                self.seen += len(new)
                return new
            repeats += len(batch)
        return []

    def has_time_to_move(self, message: ScannedMessage) -> bool:
        """Say whether *message* will stay hidden for long enough to be copied and deleted."""
        hold = self._held[message.received.message_id]
        return hold.until - trio.current_time() >= MIN_TIME_TO_MOVE

    def receipt_handle_of(self, message: ScannedMessage) -> str:
        """Return the latest handle of *message*, which may have been received more than once."""
        return self._held[message.received.message_id].receipt_handle

    def mark_deleted(self, message: ScannedMessage) -> None:
        """Record that *message* has been deleted, so that it is not released or taken again."""
        del self._held[message.received.message_id]
        self._deleted_ids.add(message.received.message_id)

    def describe_unread(self, count: int) -> str:
        """Return a sentence on *count* messages that `take` did not return."""
        if len(self._held) >= MAX_HELD:
            cause = f"a scan holds at most {MAX_HELD:,}"
        elif self.holds_fifo_groups:
            cause = "a FIFO queue gives no more of a group while its first messages are held"
        else:
            cause = "they may be in flight elsewhere"
        return f"About {messages(count)} could not be read: {cause}."

    async def _keep_hidden(self) -> None:
        while True:
            await trio.sleep(EXTEND_INTERVAL)
            soon = trio.current_time() + EXTEND_BELOW
            due = [message_id for message_id, hold in self._held.items() if hold.until < soon]
            await for_each(self._extend, in_batches(due))

    async def _extend(self, message_ids: list[str]) -> None:
        # A message may have been deleted since it was found to be due.
        holds = {each: self._held[each] for each in message_ids if each in self._held}
        if not holds:
            return
        until = trio.current_time() + VISIBILITY_TIMEOUT
        changes = [(hold.receipt_handle, VISIBILITY_TIMEOUT) for hold in holds.values()]
        # A call that was abandoned could reach SQS after the release, and hide the messages again.
        with trio.move_on_after(EXTEND_INTERVAL, shield=True):
            results = await self._queue.change_visibility(changes)
            for (message_id, hold), result in zip(holds.items(), results, strict=True):
                # During the call, the message may have been deleted or received again.
                if not isinstance(result, Exception) and self._held.get(message_id) is hold:
                    self._held[message_id] = Hold(hold.receipt_handle, until)

    async def _release(self, message_ids: list[str]) -> None:
        show_progress(f"{len(self._held):,} to make visible again")
        changes = [(self._held[message_id].receipt_handle, 0) for message_id in message_ids]
        results = await self._queue.change_visibility(changes)
        for message_id, result in zip(message_ids, results, strict=True):
            if not isinstance(result, Exception):
                del self._held[message_id]


async def for_each(call: Callable[[T], Awaitable[None]], batches: Iterable[T]) -> None:
    """Await *call* for each of *batches*, `CONCURRENT_CALLS` at a time."""
    remaining = iter(batches)

    async def work() -> None:
        for batch in remaining:
            # A call may be shielded, so a cancellation has to be noticed between calls.
            await trio.lowlevel.checkpoint()
            await call(batch)

    async with trio.open_nursery() as nursery:
        for _ in range(CONCURRENT_CALLS):
            nursery.start_soon(work)


def count_messages(attributes: Mapping[str, str]) -> int:
    """Return about how many messages a queue with *attributes* holds, visible or hidden."""
    visible = int(attributes["ApproximateNumberOfMessages"])
    hidden = int(attributes["ApproximateNumberOfMessagesNotVisible"])
    return visible + hidden


def refuse_redrive_policy(queue: Queue, attributes: Mapping[str, str]) -> None:
    """Raise unless *attributes* show that a receive cannot help to dead-letter a message."""
    name = queue.address.name
    if not attributes:
        problem = f"{name} may have a redrive policy (checking needs sqs:GetQueueAttributes)"
    elif policy := attributes.get("RedrivePolicy"):
        limit = json.loads(policy).get("maxReceiveCount")
        problem = f"{name} has a redrive policy (maxReceiveCount is {limit})"
    else:
        return
    raise click.ClickException(
        f"{problem}. Reading a message uses up one of its receives, so SQS could dead-letter it "
        "although no handler has tried it. Nothing was read; give --force to read anyway"
    )
