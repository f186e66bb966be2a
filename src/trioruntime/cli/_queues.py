"""What `send`, `peek` and `redrive` share: reaching a queue, and looking through one."""

from __future__ import annotations

import json
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    import trio

    from ..sqs._queue import Queue
    from ..sqs._wire import Received

F = TypeVar("F", bound=Callable[..., None])

LOCAL_PORT = 4566
HIDDEN_SECONDS = 300
RELEASE_SECONDS = 60


def local_options(command: F) -> F:
    local = "Use `trioruntime local` or `run --local`, with dummy keys, instead of AWS."
    port = f"The port for --local.  [default: {LOCAL_PORT}]"
    command = click.option("--port", type=click.IntRange(1, 65535), help=port)(command)
    return click.option("--local", is_flag=True, help=local)(command)


def escaped(text: str) -> str:
    """Return *text* as one line that cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def messages(count: int) -> str:
    return f"{count:,} message{'' if count == 1 else 's'}"


def work_on(
    name: str, local: bool, port: int | None, work: Callable[[Queue, trio.Event], Awaitable[None]]
) -> None:
    """Find the queue and run *work*, turning a mistake into one line.

    The first SIGINT or SIGTERM sets the event that *work* is given, and the second cancels it.
    """
    import trio

    from .._core.errors import ConfigError
    from ..aws import AwsClient, AwsError
    from ..aws._stand_in import StandIn
    from ..sqs._queue import Address

    if port and not local:
        raise click.ClickException("--port needs --local")
    stand_in = StandIn(region="us-east-1", endpoint_url=f"http://127.0.0.1:{port or LOCAL_PORT}")
    stop, received = trio.Event(), list[int]()

    async def watch(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        async for number in signals:
            received.append(number)
            if stop.is_set():
                scope.cancel()
            stop.set()

    async def main() -> None:
        address = Address.parse("the argument", name)
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with AwsClient(region=address.region) as aws, trio.open_nursery() as nursery:
                nursery.start_soon(watch, signals, nursery.cancel_scope)
                await work(await address.resolve(aws), stop)
                nursery.cancel_scope.cancel()

    try:
        with stand_in.installed() if local else nullcontext():
            trio.run(main)
    except* (AwsError, ConfigError, click.ClickException, BrokenPipeError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise click.ClickException(escaped(str(error))) from None
    if received:
        click.echo("Interrupted.", err=True)
        raise click.exceptions.Exit(128 + received[0])


@dataclass(frozen=True)
class Letter:
    """A message, and the queue that SQS moved it from, if it did."""

    received: Received
    source_arn: str | None

    def noted(self, field: str) -> str | None:
        """Return a text from the note that a consumer leaves on a dead letter."""
        from ..sqs._dead_letters import NOTE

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
        import trio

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
        while repeats <= len(self.held) and (letters := await self._receive(min(most, 10))):
            by_id = {each.received.message_id: each for each in letters}
            new = [each for key, each in by_id.items() if key not in self.held]
            self.held |= {key: each.received.receipt_handle for key, each in by_id.items()}
            if new:
                return new
            repeats += len(letters)
        return []

    async def _receive(self, most: int) -> list[Letter]:
        import msgspec

        from ..sqs._wire import Received

        reply = await self.queue.aws.call(
            "sqs",
            "ReceiveMessage",
            QueueUrl=self.queue.url,
            MaxNumberOfMessages=most,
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
        from ..sqs._pipeline import in_batches

        for ids in in_batches(list(self.held)):
            entries = [{"ReceiptHandle": self.held[each], "VisibilityTimeout": 0} for each in ids]
            results = await self.queue.batch("ChangeMessageVisibilityBatch", entries)
            for each, result in zip(ids, results, strict=True):
                if not isinstance(result, Exception):
                    del self.held[each]
