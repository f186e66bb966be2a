"""`trioruntime limits`: run one of the operator's queries, and print its result."""

import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial

import click

from .._messaging.limits import Settlement, Unparked
from .._messaging.outgoing import SendLimits
from .._messaging.wire import MAX_BATCH, MAX_DELAY
from ..aws import AwsClient, AwsError
from ..sqs._dead_letters import marked_copy_of
from ..sqs._queue import Address, Queue
from ._database import Transact, run_on_database
from ._exit import SetupError
from ._text import counted, escaped

# isort: split
# `_database` has named the missing extra, if SQLAlchemy is not installed.
from sqlalchemy import Connection, MetaData, inspect

from ..limits import _admin
from ..limits._tables import Tables, define_tables

HEADINGS = ("name", "kind", "limit", "state", "running", "waiting")


def show(url: str, schema: str | None, *, as_json: bool) -> None:
    async def read(transact: Transact) -> list[_admin.StoredLimit]:
        tables = await _find_tables(transact, schema)
        return await transact(partial(_admin.list_limits, tables=tables))

    limits = run_on_database(url, read)
    if as_json:
        lines = [json.dumps(asdict(each)) for each in limits]
    else:
        cells = [HEADINGS, *map(_cells, limits)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, each, widths)).rstrip() for each in cells]
    for line in lines:
        click.echo(line)


def change(url: str, schema: str | None, name: str, result: str, **values: float | None) -> None:
    async def write(transact: Transact) -> None:
        tables = await _find_tables(transact, schema)
        await transact(lambda connection: _admin.change_limit(connection, tables, name, **values))

    run_on_database(url, write)
    click.echo(f"The limit {escaped(name)} {result}.")


def requeue_parked(url: str, schema: str | None, name: str) -> None:
    async def requeue(transact: Transact) -> int:
        tables = await _find_tables(transact, schema)
        sent = 0
        async with AwsClient() as aws:
            for arn in await transact(partial(_admin.queues_of, tables=tables, name=name)):
                queue = await Address.parse("a parked message", arn).resolve(aws)
                sent += await _requeue_to(queue, partial(_swap, transact, tables, name, arn))
        return sent

    try:
        click.echo(f"Sent {counted(run_on_database(url, requeue), 'message')} back.")
    except AwsError as error:
        raise click.ClickException(f"{error}; what was not sent is still parked") from None


async def _swap(
    transact: Transact, tables: Tables, name: str, arn: str, settled: list[Settlement], count: int
) -> list[Unparked]:
    return await transact(lambda c: _admin.swap_parked(c, tables, name, arn, settled, count))


async def _requeue_to(
    queue: Queue, swap: Callable[[list[Settlement], int], Awaitable[list[Unparked]]]
) -> int:
    """Send each message that *swap* leases. Its row is deleted only once SQS has accepted that."""
    max_bytes = SendLimits.of(False, await queue.attributes_if_allowed()).max_bytes
    sent = 0
    settled: list[Settlement] = []
    while messages := await swap(settled, MAX_BATCH):
        entries = [
            marked_copy_of(each, max_bytes, each.earlier_tries)
            | {"DelaySeconds": min(math.ceil(each.delay), MAX_DELAY)}
            for each in messages
        ]
        results = await queue.send_all(entries)
        errors = [each for each in results if isinstance(each, AwsError)]
        sent += len(results) - len(errors)
        settled = [
            Settlement(each, each.delay if isinstance(r, AwsError) else None, each.earlier_tries)
            for each, r in zip(messages, results, strict=True)
        ]
        if errors:
            await swap(settled, 0)
            raise errors[0]
    return sent


async def _find_tables(transact: Transact, schema: str | None) -> Tables:
    tables = define_tables(MetaData(schema=schema))

    def exist(connection: Connection) -> bool:
        return all(inspect(connection).has_table(each.name, schema) for each in tables)

    if not await transact(exist):
        raise SetupError("the database has no tables of limits; check --database and --schema")
    return tables


def _cells(limit: _admin.StoredLimit) -> tuple[str, ...]:
    number = f"{limit.limit:,}" + (f" per {limit.per:,} s" if limit.per else "")
    return (
        escaped(limit.name),
        limit.kind,
        number + (f" (code: {limit.in_code:,})" if limit.override else ""),
        "paused" if limit.paused else "active",
        "-" if limit.running is None else f"{limit.running:,}",
        f"{limit.waiting:,}",
    )
