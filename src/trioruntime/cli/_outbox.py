"""`trioruntime outbox`: run one of the operator's queries, and print its result."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Literal, TypeVar

import click

from ._database import run_on_database
from ._exit import SetupError
from ._text import counted, escaped

# isort: split
# `_database` has named the missing extra, if SQLAlchemy is not installed.
from sqlalchemy import Connection, MetaData, Table, inspect

from ..outbox._admin import MAX_BEHIND, StoredRow, discard_parked, list_rows, retry_parked
from ..outbox._tables import outbox_table

T = TypeVar("T")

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

    return run_on_database(url, lambda transact: transact(run_query), "The outbox")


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
