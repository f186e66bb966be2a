"""`trioruntime send`: stream JSON Lines to a queue."""

import sys
import uuid
from contextlib import suppress

import click
import trio

from ..aws import AwsError
from ..sqs import Outgoing, Publisher, PublishError
from ..sqs._queue import Queue
from ._jsonl import InputError, read_numbered
from ._text import ERASE_LINE, messages

Line = tuple[int, str]
LINES_AT_ONCE = 100


class Sending:
    """One run of the command, and its account of the lines."""

    def __init__(self, file: str, group: str | None) -> None:
        self._file = file
        self._group = group
        self._sent = 0
        self._last_line = 0
        self._refused: list[int] = []
        self._unanswered: list[int] = []
        self._problem: click.ClickException | None = None

    async def run(self, queue: Queue, stop: trio.Event) -> None:
        if queue.address.fifo and self._group is None:
            raise click.ClickException(f"{queue.address.name} is a FIFO queue; give --group")
        publisher = Publisher(queue.url, aws=queue.aws)
        feed, lines = trio.open_memory_channel[Line](LINES_AT_ONCE)
        try:
            async with publisher.open(), trio.open_nursery() as nursery:
                nursery.start_soon(self._read, feed)
                nursery.start_soon(_close_on, stop, feed)
                async for line in lines:
                    chunk = _with_those_waiting(line, lines)
                    if stop.is_set():
                        break
                    await self._send(publisher, chunk, queue.address.fifo)
                    _show_progress(f"{self._sent:,} sent")
                nursery.cancel_scope.cancel()
        finally:
            _show_progress("")
            self._report(queue.address.name)
        if self._problem:
            raise self._problem

    async def _read(self, feed: trio.MemorySendChannel[Line]) -> None:
        def pump() -> None:
            for line in read_numbered(self._file, in_thread=True):
                trio.from_thread.run(feed.send, line)

        with feed, suppress(trio.ClosedResourceError):
            try:
                await trio.to_thread.run_sync(pump, abandon_on_cancel=True)
            except InputError as error:
                self._problem = error  # Raised once the lines before it have gone.

    async def _send(self, publisher: Publisher, chunk: list[Line], fifo: bool) -> None:
        numbers = [number for number, _ in chunk]
        self._last_line, self._unanswered = numbers[-1], numbers
        try:
            await publisher.send_many(
                Outgoing(body, group=self._group, dedup_id=uuid.uuid4().hex if fifo else None)
                for _, body in chunk
            )
        except PublishError as error:
            results = zip(numbers, error.results, strict=True)
            failed = {number: each for number, each in results if isinstance(each, Exception)}
            self._sent += len(chunk) - len(failed)
            self._unanswered = [number for number in failed if _may_have_arrived(failed[number])]
            self._refused = [number for number in failed if number not in self._unanswered]
            raise InputError(self._file, str(failed[min(failed)]), line=min(failed)) from None
        self._sent += len(chunk)
        self._unanswered = []

    def _report(self, name: str) -> None:
        exceptions = {"Not sent": self._refused, "Unconfirmed, may have arrived": self._unanswered}
        extent = f": everything up to line {self._last_line}" if self._sent else ""
        but = ", except as below" if self._sent and any(exceptions.values()) else ""
        click.echo(f"Sent {messages(self._sent)} to {name}{extent}{but}.")
        for label, numbers in exceptions.items():
            if numbers:
                noun = "line" if len(numbers) == 1 else "lines"
                click.echo(f"{label}: {noun} {', '.join(map(str, numbers))}.")


def _with_those_waiting(first: Line, lines: trio.MemoryReceiveChannel[Line]) -> list[Line]:
    chunk = [first]
    with suppress(trio.WouldBlock, trio.EndOfChannel):
        while len(chunk) < LINES_AT_ONCE:
            chunk.append(lines.receive_nowait())
    return chunk


def _may_have_arrived(error: Exception) -> bool:
    return isinstance(error, AwsError) and error.retryable and error.status not in (200, 400)


async def _close_on(stop: trio.Event, feed: trio.MemorySendChannel[Line]) -> None:
    await stop.wait()
    feed.close()


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        click.echo(ERASE_LINE + text, nl=False, err=True)
