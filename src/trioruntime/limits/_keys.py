"""Locks limits, and loads and saves the state of their keys. These functions block."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    Dialect,
    Executable,
    Row,
    Select,
    Table,
    Text,
    any_,
    bindparam,
    select,
    tuple_,
)

from .._messaging.ledger import Key, KeyState, Ledger
from .._sql.clock import as_time, current_time
from .._sql.tables import insert_into, read_committed, take_turns

# The timeout frees the locks of a replica that has frozen. A plan that a driver made while a table
# was empty must not read the whole table later. These end with the transaction, as PgBouncer needs.
IDLE_TIMEOUT = "4s"
SETTINGS = f"""SELECT set_config('idle_in_transaction_session_timeout', '{IDLE_TIMEOUT}', true),
    set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true)"""

# The most keys in one query, since drivers limit the number of parameters.
MAX_KEYS = 5000

# One transaction purges at most this many keys.
PURGE_BATCH = 10_000

# Building a statement takes longer than running it, and the limits are locked meanwhile.
built_once = lru_cache(maxsize=256)

_decode_state = msgspec.json.Decoder(KeyState).decode


def begin(connection: Connection) -> None:
    """Set up the transaction. This must come before its other statements."""
    read_committed(connection)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(SETTINGS)


def lock(connection: Connection, names: Iterable[str]) -> None:
    """Wait for the turn at these limits and queues. Every writer takes them in the same order."""
    take_turns(connection, *(f"limit {name}" for name in sorted(names)))


def read_clock(connection: Connection) -> float:
    return connection.execute(_clock(connection.dialect)).scalar_one().timestamp()


def rows_of(connection: Connection, table: Table, keys: Iterable[Key]) -> Iterator[Row[Any]]:
    """Yield the rows of *table* that have one of *keys*."""
    for wanted in _by_name(keys):
        yield from connection.execute(_select(table, connection.dialect), wanted).all()


def _by_name(keys: Iterable[Key]) -> Iterator[dict[str, Any]]:
    """Yield the parameters of `_has_keys` that together cover *keys*."""
    by_name = defaultdict(list)
    for key in keys:
        by_name[key.name].append(key.value)
    for name, values in by_name.items():
        for start in range(0, len(values), MAX_KEYS):
            yield {"name": name, "keys": values[start : start + MAX_KEYS]}


def _has_keys(table: Table, dialect: Dialect) -> ColumnElement[bool]:
    is_wanted: ColumnElement[bool] = table.c["key"].in_(bindparam("keys", expanding=True))
    if dialect.name == "postgresql":
        # With an array, the driver prepares one statement for any number of keys.
        is_wanted = table.c["key"] == any_(bindparam("keys", type_=ARRAY(Text)))
    return (table.c.name == bindparam("name")) & is_wanted


def upsert(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(_upsert(table, connection.dialect), rows)


def delete(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    """Delete the rows that have these primary keys."""
    if rows:
        connection.execute(_delete(table), rows)


@built_once
def _clock(dialect: Dialect) -> Select[datetime]:
    return select(as_time(current_time(dialect)))


@built_once
def _select(table: Table, dialect: Dialect) -> Executable:
    return select(table).where(_has_keys(table, dialect))


@built_once
def _delete_keys(table: Table, dialect: Dialect) -> Executable:
    return table.delete().where(_has_keys(table, dialect))


@built_once
def _upsert(table: Table, dialect: Dialect) -> Executable:
    insert = insert_into(table, dialect)
    new = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=new)


@built_once
def _delete(table: Table) -> Executable:
    return table.delete().where(*(each == bindparam(each.name) for each in table.primary_key))


def purge(connection: Connection, table: Table, now: float) -> None:
    """Delete idle keys. This comes last in its transaction, and skips locks, so it never waits."""
    primary_key = table.c["name", "key"]
    idle = select(*primary_key).where(table.c.expires_at < now).order_by(table.c.expires_at)
    idle = idle.limit(PURGE_BATCH).with_for_update(skip_locked=True)
    connection.execute(table.delete().where(tuple_(*primary_key).in_(idle)))


class StoredStates:
    """The `states` of *keys*, whose limits the caller has locked."""

    def __init__(self, connection: Connection, table: Table, keys: Collection[Key]) -> None:
        self._connection = connection
        self._table = table
        rows = rows_of(connection, table, keys)
        self._loaded = {Key(row.name, row.key): _decode_state(row.state) for row in rows}
        self.states = dict(self._loaded)

    def save(self, ledger: Ledger, now: float) -> None:
        """Write the states that *ledger* has changed, and delete those that say nothing."""
        changed, idle = [], []
        for key, expires_at in ledger.expiries():
            if expires_at <= now:
                idle += [key] * (key in self._loaded)
            elif self.states[key] != self._loaded.get(key):
                state = msgspec.json.encode(self.states[key]).decode()
                row = {"name": key.name, "key": key.value}
                changed.append({**row, "state": state, "expires_at": expires_at})
        upsert(self._connection, self._table, changed)
        for wanted in _by_name(idle):
            self._connection.execute(_delete_keys(self._table, self._connection.dialect), wanted)
