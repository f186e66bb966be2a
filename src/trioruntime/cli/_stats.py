"""`trioruntime stats`: how many messages some queues hold, once or repeatedly."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import click
import trio

from .. import ConfigError
from ..aws import AwsClient, AwsError
from ..sqs._queue import Address, Queue
from ._text import counted, escaped

# The seconds that reading one queue may take. A queue that is silent delays the others this long.
READ_TIMEOUT = 10

HEADINGS = ("queue", "waiting", "in flight", "delayed", "dead letters")


@dataclass(frozen=True, kw_only=True)
class QueueStats:
    """What is known of one queue. The names of the fields are the keys that --json prints."""

    queue: str
    waiting: int | None = None
    in_flight: int | None = None
    delayed: int | None = None
    dead_letter_queue: str | None = None
    dead_letters: int | None = None
    error: str | None = None


class ReadFailed(Exception):
    """A queue's attributes could not be read. The text says why."""


class StatsCommand:
    """One run of the command. With an *interval* it looks again and again until it is stopped."""

    def __init__(self, names: Sequence[str], as_json: bool, interval: float | None) -> None:
        self._names = names
        self._as_json = as_json
        self._interval = interval
        # The queues that have been found, so that each later look costs one call for each.
        self._found: dict[Address, Queue] = {}

    async def run(self, aws: AwsClient, addresses: Sequence[Address], stop: trio.Event) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._report, aws, addresses, nursery.cancel_scope)
            # No message is held, so a look that is under way need not finish.
            await stop.wait()
            nursery.cancel_scope.cancel()

    async def _report(
        self, aws: AwsClient, addresses: Sequence[Address], scope: trio.CancelScope
    ) -> None:
        while True:
            began = trio.current_time()
            rows = await self._look(aws, addresses)
            if not _write(self._format(rows)):
                break
            if self._interval is None:
                if failed := sum(row.error is not None for row in rows):
                    raise click.ClickException(f"{counted(failed, 'queue')} could not be read")
                break
            await trio.sleep_until(began + self._interval)
        scope.cancel()

    async def _look(self, aws: AwsClient, addresses: Sequence[Address]) -> list[QueueStats]:
        rows: dict[str, QueueStats] = {}

        async def add_row(name: str, address: Address) -> None:
            rows[name] = await self._stats_of(name, address, aws)

        async with trio.open_nursery() as nursery:
            for name, address in zip(self._names, addresses, strict=True):
                nursery.start_soon(add_row, name, address)
        return [rows[name] for name in self._names]

    async def _stats_of(self, name: str, address: Address, aws: AwsClient) -> QueueStats:
        try:
            attributes = await self._read(address, aws)
        except ReadFailed as error:
            return QueueStats(queue=name, error=str(error))
        waiting, in_flight, delayed = _counts(attributes)
        dlq_name = dead_letters = problem = None
        if arn := json.loads(attributes.get("RedrivePolicy") or "{}").get("deadLetterTargetArn"):
            try:
                dlq = Address.parse("the redrive policy", arn)
                dlq_name = dlq.name
                dead_letters = sum(_counts(await self._read(dlq, aws)))
            except (ReadFailed, ConfigError) as error:
                problem = f"its dead-letter queue: {error}"
        return QueueStats(
            queue=name,
            waiting=waiting,
            in_flight=in_flight,
            delayed=delayed,
            dead_letter_queue=dlq_name,
            dead_letters=dead_letters,
            error=problem,
        )

    async def _read(self, address: Address, aws: AwsClient) -> Mapping[str, str]:
        with trio.move_on_after(READ_TIMEOUT):
            try:
                if address not in self._found:
                    self._found[address] = await address.resolve(aws)
                return await self._found[address].attributes()
            except (AwsError, ConfigError) as error:
                raise ReadFailed(str(error)) from None
        raise ReadFailed(f"SQS gave no answer in {READ_TIMEOUT} s")

    def _format(self, rows: list[QueueStats]) -> str:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        if self._as_json:
            return json.dumps({"time": now, "queues": [asdict(row) for row in rows]})
        table = "\n".join(_table(rows))
        return table if self._interval is None else f"{now}\n{table}\n"


def _counts(attributes: Mapping[str, str]) -> list[int]:
    """Return the numbers of waiting, in-flight and delayed messages."""
    suffixes = ("", "NotVisible", "Delayed")
    return [int(attributes.get(f"ApproximateNumberOfMessages{each}", 0)) for each in suffixes]


def _table(rows: list[QueueStats]) -> list[str]:
    """Return the headings, a line for each queue, and then a line for each error."""
    cells: list[Sequence[str]] = [HEADINGS]
    for row in rows:
        counts = [_cell(count) for count in (row.waiting, row.in_flight, row.delayed)]
        has_no_policy = row.dead_letter_queue is None and row.error is None
        cells.append([row.queue, *counts, "-" if has_no_policy else _cell(row.dead_letters)])
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [
        "  ".join([name.ljust(name_width), *map(str.rjust, numbers, widths)])
        for name, *numbers in cells
    ]
    for position, row in enumerate(rows, 1):
        if row.dead_letter_queue:
            lines[position] += f"  in {row.dead_letter_queue}"
    lines += [f"{row.queue}: {row.error}" for row in rows if row.error]
    return [escaped(line) for line in lines]


def _cell(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _write(text: str) -> bool:
    """Print *text*, and return whether the output is still being read."""
    try:
        click.echo(text)
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail on the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return False
    return True
