"""`trioruntime send`: stream JSON Lines to a queue."""

import uuid
from contextlib import suppress

import click
import trio

from ..aws import AwsError
from ..sqs import Outgoing, Publisher, PublishError
from ..sqs._queue import Queue
from ._jsonl import InputError, read_numbered
from ._text import messages, show_progress

# A line's number in the file, and its body.
Line = tuple[int, str]

# How many lines are sent in one `send_many`, and how many more are read ahead. This bounds the
# memory that a file of any size takes.
MAX_CHUNK_LINES = 100


class SendCommand:
    """One run of the command. It records what became of each line, to report that at the end."""

    def __init__(self, file: str, group: str | None) -> None:
        self._file = file
        self._group = group
        self._sent = 0
        # The number of the last line that was given to the publisher.
        self._last_line = 0
        # The numbers of the lines that were certainly not sent, and of those that may have been.
        # Sending stops at the first chunk that has any, so both are about the latest chunk.
        self._not_sent: list[int] = []
        self._unconfirmed: list[int] = []
        self._input_error: InputError | None = None

    async def run(self, queue: Queue, stop: trio.Event) -> None:
        if queue.address.fifo and self._group is None:
            raise click.ClickException(f"{queue.address.name} is a FIFO queue; give --group")
        publisher = Publisher(queue.url, aws=queue.aws)
        send_channel, receive_channel = trio.open_memory_channel[Line](MAX_CHUNK_LINES)
        try:
            async with publisher.open(), trio.open_nursery() as nursery:
                nursery.start_soon(self._read, send_channel)
                nursery.start_soon(_close_at_stop, stop, send_channel)
                async for line in receive_channel:
                    chunk = _fill_chunk(line, receive_channel)
                    if stop.is_set():
                        break
                    await self._send(publisher, chunk, queue.address.fifo)
                    show_progress(f"{self._sent:,} sent")
                nursery.cancel_scope.cancel()
        finally:
            show_progress("")
            self._report(queue.address.name)
        if self._input_error:
            raise self._input_error

    async def _read(self, send_channel: trio.MemorySendChannel[Line]) -> None:
        def read_in_thread() -> None:
            for line in read_numbered(self._file, in_thread=True):
                trio.from_thread.run(send_channel.send, line)

        # `_close_at_stop` may close the channel while the thread is sending to it.
        with send_channel, suppress(trio.ClosedResourceError):
            try:
                # A read from a pipe or a terminal can block for ever, so the thread is abandoned.
                await trio.to_thread.run_sync(read_in_thread, abandon_on_cancel=True)
            except InputError as error:
                # Raising here would cancel the sending of the good lines that came before the bad
                # one. `run` raises the error once they have been sent.
                self._input_error = error

    async def _send(self, publisher: Publisher, chunk: list[Line], fifo: bool) -> None:
        numbers = [number for number, _ in chunk]
        self._last_line = numbers[-1]
        # This is set first, so that the report is right if the call is cancelled.
        self._unconfirmed = numbers
        try:
            await publisher.send_many(
                Outgoing(body, group=self._group, dedup_id=uuid.uuid4().hex if fifo else None)
                for _, body in chunk
            )
        except PublishError as error:
            failures = {
                number: result
                for number, result in zip(numbers, error.results, strict=True)
                if isinstance(result, Exception)
            }
            self._sent += len(chunk) - len(failures)
            self._unconfirmed = []
            for number, failure in failures.items():
                if _may_have_arrived(failure):
                    self._unconfirmed.append(number)
                else:
                    self._not_sent.append(number)
            first = min(failures)
            raise InputError(self._file, str(failures[first]), line=first) from None
        self._sent += len(chunk)
        self._unconfirmed = []

    def _report(self, queue_name: str) -> None:
        summary = f"Sent {messages(self._sent)} to {queue_name}"
        if self._sent:
            summary += f": everything up to line {self._last_line}"
            if self._not_sent or self._unconfirmed:
                summary += ", except as below"
        click.echo(f"{summary}.")
        _list_lines("Not sent", self._not_sent)
        _list_lines("Unconfirmed, may have arrived", self._unconfirmed)


def _list_lines(label: str, numbers: list[int]) -> None:
    if numbers:
        noun = "line" if len(numbers) == 1 else "lines"
        click.echo(f"{label}: {noun} {', '.join(map(str, numbers))}.")


def _fill_chunk(first: Line, receive_channel: trio.MemoryReceiveChannel[Line]) -> list[Line]:
    """Return *first* and the lines that have been read after it, without waiting for more."""
    chunk = [first]
    with suppress(trio.WouldBlock, trio.EndOfChannel):
        while len(chunk) < MAX_CHUNK_LINES:
            chunk.append(receive_channel.receive_nowait())
    return chunk


def _may_have_arrived(error: Exception) -> bool:
    """Return whether SQS may have stored the message in spite of *error*."""
    # With status 200 SQS refused this entry, and with 400 it refused the whole call. A timeout, a
    # lost connection or a server error can come after the message was stored.
    return isinstance(error, AwsError) and error.retryable and error.status not in (200, 400)


async def _close_at_stop(stop: trio.Event, send_channel: trio.MemorySendChannel[Line]) -> None:
    """Close the channel at the stop, which ends the loop in `run` if it is waiting for a line."""
    await stop.wait()
    send_channel.close()
