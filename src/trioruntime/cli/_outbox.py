"""`trioruntime outbox`: run one of the operator's queries, and print its result.

The URL may hold a password. The errors of `trioruntime.db` never quote it, but their causes may,
so only their own text is shown.
"""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import click
import trio

from .. import ConfigError, StartError
from ._exit import SetupError
from ._text import counted, escaped

try:
    from ..db import BlockingDatabase, Database, TransactionError
except ConfigError as missing_extra:
    raise SetupError(str(missing_extra)) from None

from sqlalchemy import Connection, MetaData, Table, inspect

from .._sql.tables import check_dialect
from ..db._urls import parse_address
from ..outbox._admin import MAX_BEHIND, StoredRow, discard_parked, list_rows, retry_parked
from ..outbox._tables import outbox_table

T = TypeVar("T")

ASYNC_DRIVERS = ("+asyncpg", "+psycopg_async", "+aiosqlite")
CHANGES = {"retried": retry_parked, "discarded": discard_parked}
HEADINGS = ("id", "state", "destination", "group", "behind", "attempts", "written (UTC)")


def show(
    url: str, table: str, *, parked_only: bool, limit: int, bodies: bool, as_json: bool
) -> None:
    # The one further row tells whether the list is complete.
    query = partial(list_rows, parked_only=parked_only, limit=limit + 1, bodies=bodies)
    found = _run(url, table, query)
    rows = found[:limit]
    if as_json:
        lines = [json.dumps(asdict(row), default=datetime.isoformat) for row in rows]
    elif rows:
        lines = _table(rows)
    else:
        lines = ["No row is parked." if parked_only else "The outbox is empty."]
    for line in lines:
        click.echo(line)
    if len(found) > limit:
        click.echo(f"There are more than {counted(limit, 'row')}; raise --limit.", err=True)


def change(
    action: Literal["retried", "discarded"],
    url: str,
    table: str,
    ids: Sequence[int] | None,
    *,
    as_json: bool,
) -> None:
    changed = _run(url, table, partial(CHANGES[action], ids=ids))
    not_parked = sorted(set(ids or ()) - set(changed))
    if as_json:
        click.echo(json.dumps({action: changed, "not_parked": not_parked}))
    else:
        click.echo(f"{action.capitalize()} {counted(len(changed), 'row')}.")
    if not_parked:
        raise click.ClickException(f"no parked row has the ID {', '.join(map(str, not_parked))}")


def _run(url: str, table_name: str, query: Callable[[Connection, Table], T]) -> T:
    """Return the result of *query*, which runs as one transaction."""
    schema, _, name = table_name.rpartition(".")
    if not name:
        raise SetupError("--table needs a name")
    table = outbox_table(MetaData(schema=schema or None), name)

    def run_query(connection: Connection) -> T:
        _check_table(connection, table)
        return query(connection, table)

    # Without a handler, Python would print the traceback that a failed start logs.
    logging.getLogger("trioruntime").addHandler(logging.NullHandler())
    try:
        return trio.run(_transact, _database_at(url), run_query)
    except ConfigError as error:
        raise SetupError(str(error)) from None
    except StartError as error:
        is_outage = isinstance(error.__cause__, TransactionError)
        raise click.ClickException(str(error.__cause__ if is_outage else error)) from None
    except TransactionError as error:
        raise click.ClickException(str(error)) from None


def _database_at(text: str) -> BlockingDatabase | Database:
    url = parse_address("--database", text, is_async=False).url
    check_dialect("The outbox", url.get_backend_name())
    # SQLite would make an empty database at a mistyped path.
    is_path = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if is_path and not Path(url.database or "").is_file():
        raise SetupError("--database: there is no such SQLite file")
    kind = Database if url.drivername.endswith(ASYNC_DRIVERS) else BlockingDatabase
    return kind(text, name="database")


async def _transact(db: BlockingDatabase | Database, fn: Callable[[Connection], T]) -> T:
    async with db.running():
        if isinstance(db, BlockingDatabase):
            return await db.run(fn)
        async with db.transaction() as tx:
            return await tx.run_sync(fn)


def _check_table(connection: Connection, table: Table) -> None:
    """Refuse a table that is missing, or is another one, whose rows `discard` must not delete."""
    inspector = inspect(connection)
    if not inspector.has_table(table.name, table.schema):
        raise SetupError(f"the database has no table {table.fullname!r}; name yours with --table")
    present = {column["name"] for column in inspector.get_columns(table.name, table.schema)}
    if missing := [name for name in table.columns.keys() if name not in present]:  # noqa: SIM118
        raise SetupError(f"{table.fullname!r} is not an outbox: it has no column {missing[0]!r}")


def _table(rows: list[StoredRow]) -> list[str]:
    """Return the headings and a line for each row, with its error and its body below it."""
    cells = [HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *summaries = ("  ".join(map(str.ljust, each, widths)).rstrip() for each in cells)
    lines = [heading]
    for row, summary in zip(rows, summaries, strict=True):
        lines.append(summary)
        details = {"error": row.last_error, "body": row.body}
        lines += [f"    {key}: {escaped(text)}" for key, text in details.items() if text]
    return lines


def _cells(row: StoredRow) -> tuple[str, ...]:
    behind = "-" if row.behind is None else f"{row.behind:,}"
    return (
        str(row.id),
        row.state,
        escaped(row.destination),
        escaped(row.group or "-"),
        f"{behind}+" if row.behind == MAX_BEHIND else behind,
        str(row.attempts),
        f"{row.created_at:%Y-%m-%d %H:%M:%S}",
    )
