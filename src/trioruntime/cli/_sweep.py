"""Looking through a queue, and giving back what is not taken out of it."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import click
import msgspec
import trio

from ..sqs._dead_letters import NOTE
from ..sqs._pipeline import in_batches
from ..sqs._queue import Queue
from ..sqs._wire import MAX_BATCH, Received
from ._text import messages

HIDDEN_SECONDS = 300
RELEASE_SECONDS = 60


@dataclass(frozen=True)
class Letter:
    """A message, and the queue that SQS moved it from, if it did."""

    received: Received
    source_arn: str | None

    def noted(self, field: str) -> str | None:
        """Return a text from the note that a consumer leaves on a dead letter."""
        try:
            value = json.loads(self.received.attribute_values()[NOTE])[field]
        except (KeyError, TypeError, ValueError, RecursionError):
            return None
        return value if isinstance(value, str) else None

    @property
    def source(self) -> str | None:
        return self.noted("source") or self.source_arn


class Sweep:
    """Takes each message of *queue* once. What is still in `held` at the end is given back."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.held: dict[str, str] = {}

    @asynccontextmanager
    async def releasing(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            with trio.move_on_after(RELEASE_SECONDS, shield=True):
                await self._release()
            if self.held:
                delay = f"up to {HIDDEN_SECONDS} s"
                raise click.ClickException(f"{messages(len(self.held))} will stay hidden {delay}")

    async def take(self, most: int) -> list[Letter]:
        """Return up to *most* messages that are not held yet, or none if there are no more."""
        repeats = 0
        while repeats <= len(self.held) and (letters := await self._receive(most)):
            by_id = {each.received.message_id: each for each in letters}
            new = [each for key, each in by_id.items() if key not in self.held]
            self.held |= {key: each.received.receipt_handle for key, each in by_id.items()}
            if new:
                return new
            repeats += len(letters)
        return []

    async def _receive(self, most: int) -> list[Letter]:
        reply = await self.queue.aws.call(
            "sqs",
            "ReceiveMessage",
            QueueUrl=self.queue.url,
            MaxNumberOfMessages=min(most, MAX_BATCH),
            WaitTimeSeconds=1,  # A short poll asks only some of SQS's servers.
            VisibilityTimeout=HIDDEN_SECONDS,
            MessageSystemAttributeNames=["All"],
            MessageAttributeNames=["All"],
        )
        found: list[dict[str, Any]] = reply.get("Messages") or []
        return [
            Letter(
                msgspec.convert(each, Received),
                each.get("Attributes", {}).get("DeadLetterQueueSourceArn"),
            )
            for each in found
        ]

    async def _release(self) -> None:
        for ids in in_batches(list(self.held)):
            entries = [{"ReceiptHandle": self.held[each], "VisibilityTimeout": 0} for each in ids]
            results = await self.queue.batch("ChangeMessageVisibilityBatch", entries)
            for each, result in zip(ids, results, strict=True):
                if not isinstance(result, Exception):
                    del self.held[each]
