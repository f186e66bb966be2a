"""Finding the queues that `redrive` sends to, and moving messages to them in batches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import click
import trio

from .. import ConfigError
from .._messaging.content import attributes_size
from .._messaging.outgoing import SendLimits
from .._messaging.wire import MAX_BATCH
from ..aws import AwsError
from ..sqs._dead_letters import copy_of
from ..sqs._queue import Address, Queue
from ._scan import QueueScan, ScannedMessage

HOLD_RAN_OUT = "it could not be kept hidden until its turn"

# With --rate, a call carries what the rate lets through in this many seconds, or else one message.
BURST = 0.1


@dataclass(frozen=True, eq=False)
class Target:
    """A queue that messages are copied to, and what it accepts."""

    queue: Queue
    limits: SendLimits


class Targets:
    """Looks up the targets of the messages of *dlq*, whose full address is *dlq_address*."""

    def __init__(self, dlq: Queue, dlq_address: Address) -> None:
        self._dlq = dlq
        self._dlq_address = dlq_address
        # The result for each name, URL or ARN that a message gave as its source.
        self._sources: dict[str, Target | str] = {}

    async def find(self, name: str) -> Target:
        address = Address.parse("the target", name)
        queue = await self._dlq.sibling(address)
        attributes = await queue.attributes_if_allowed()
        if queue.full_address(attributes).could_be(self._dlq_address):
            raise click.ClickException("the target is the dead-letter queue itself")
        return Target(queue, SendLimits.of(address.fifo, attributes))

    async def source_of(self, message: ScannedMessage) -> Target | str:
        """Return the queue that *message* came from, or the reason why that is not known."""
        # Any consumer can forward to any queue, so a redrive policy that names this dead-letter
        # queue does not show where a message came from.
        name = message.source
        if name is None:
            return "its source is not known; give --to"
        if name not in self._sources:
            try:
                self._sources[name] = await self.find(name)
            except (AwsError, ConfigError, click.ClickException) as error:
                self._sources[name] = f"its source could not be found; give --to ({error})"
        return self._sources[name]


class Mover:
    """Copies messages that *scan* holds, and then deletes them from *dlq*.

    Attributes:
        copy_ids: The message IDs that SQS gave to the copies.
    """

    def __init__(self, dlq: Queue, scan: QueueScan, rate: float | None, stop: trio.Event) -> None:
        self.copy_ids: set[str] = set()
        self._dlq = dlq
        self._scan = scan
        self._stop = stop
        self._rate = rate
        self._next_turn = -math.inf
        self._turn_lock = trio.Lock()
        self._batch_size = max(1, int(min(MAX_BATCH, rate * BURST))) if rate else MAX_BATCH

    def in_batches(
        self, target: Target, messages: Iterable[ScannedMessage]
    ) -> Iterator[list[ScannedMessage]]:
        """Split *messages* into lists that each fit in one call to *target*."""
        batch: list[ScannedMessage] = []
        batch_bytes = 0
        for message in messages:
            size = size_of(message)
            # With the queue's own limit, a message that is too large for it fails alone.
            is_full = len(batch) == self._batch_size or batch_bytes + size > target.limits.max_bytes
            if batch and is_full:
                yield batch
                batch, batch_bytes = [], 0
            batch.append(message)
            batch_bytes += size
        if batch:
            yield batch

    async def move(
        self, target: Target, batch: list[ScannedMessage]
    ) -> list[tuple[ScannedMessage, str | None]]:
        """Move one batch. Return each message with the reason why it stays, or `None` if it moved.

        After a stop, nothing is tried and the list is empty.
        """
        if self._rate:
            # The messages are spaced evenly. Time that was not used is not saved up.
            async with self._turn_lock:
                with trio.move_on_at(self._next_turn):
                    await self._stop.wait()
                self._next_turn = trio.current_time() + len(batch) / self._rate
        if self._stop.is_set():
            return []
        outcomes: list[tuple[ScannedMessage, str | None]] = []
        held = []
        for message in batch:
            # Once a message has reappeared, another run may move it too, and the delete may fail.
            if self._scan.has_time_to_move(message):
                held.append(message)
            else:
                outcomes.append((message, HOLD_RAN_OUT))

        # A message is deleted only once its copy has been accepted. A failure or a cancellation
        # between the two calls can leave a duplicate, but cannot lose the message.
        entries = [copy_of(message.received, target.limits, None) for message in held]
        sends = await target.queue.send(entries) if entries else []
        copied = []
        for message, sent in zip(held, sends, strict=True):
            if isinstance(sent, AwsError):
                outcomes.append((message, f"its copy failed ({sent})"))
            else:
                self.copy_ids.add(sent.message_id)
                copied.append(message)

        handles = [self._scan.receipt_handle_of(message) for message in copied]
        deletes = await self._dlq.delete(handles) if handles else []
        for message, deleted in zip(copied, deletes, strict=True):
            if isinstance(deleted, AwsError):
                reason = f"it was copied but not deleted, so it is in both queues ({deleted})"
                outcomes.append((message, reason))
            else:
                self._scan.mark_deleted(message)
                outcomes.append((message, None))
        return outcomes


def size_of(message: ScannedMessage) -> int:
    """Return the bytes that SQS counts for *message*. Its copy has no more."""
    received = message.received
    return len(received.body.encode()) + attributes_size(received.message_attributes or {})
