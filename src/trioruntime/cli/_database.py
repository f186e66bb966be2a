"""Opens the database that `--database` names, for the commands that work on the runtime's tables.

The URL may hold a password. The errors of `trioruntime.db` never quote it, but their causes may,
so only their own text is shown.
"""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import click
import trio

from .. import ConfigError, StartError
from ._exit import SetupError

try:
    from ..db import BlockingDatabase, Database, TransactionError
except ConfigError as missing_extra:
    raise SetupError(str(missing_extra)) from None

from sqlalchemy import Connection

from .._sql.tables import check_dialect
from ..db._urls import parse_address

T = TypeVar("T")

ASYNC_DRIVERS = ("+asyncpg", "+psycopg_async", "+aiosqlite")


class Transact:
    def __init__(self, db: BlockingDatabase | Database) -> None:
        self._db = db

    async def __call__(self, fn: Callable[[Connection], T]) -> T:
        """Call `fn(connection)` as one transaction."""
        return await self._db._run_own(fn)


def run_on_database(
    url: str, fn: Callable[[Transact], Awaitable[T]], subject: str = "A limit"
) -> T:
    """Return the result of *fn*, which runs while the database is open."""

    async def run(db: BlockingDatabase | Database) -> T:
        async with db.running():
            return await fn(Transact(db))

    # Without a handler, Python would print the traceback that a failed start logs.
    logging.getLogger("trioruntime").addHandler(logging.NullHandler())
    try:
        return trio.run(run, _database_at(url, subject))
    except ConfigError as error:
        raise SetupError(str(error)) from None
    except StartError as error:
        is_outage = isinstance(error.__cause__, TransactionError)
        raise click.ClickException(str(error.__cause__ if is_outage else error)) from None
    except TransactionError as error:
        raise click.ClickException(str(error)) from None


def _database_at(text: str, subject: str) -> BlockingDatabase | Database:
    url = parse_address("--database", text, is_async=False).url
    check_dialect(subject, url.get_backend_name())
    # SQLite would make an empty database at a mistyped path.
    is_path = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if is_path and not Path(url.database or "").is_file():
        raise SetupError("--database: there is no such SQLite file")
    kind = Database if url.drivername.endswith(ASYNC_DRIVERS) else BlockingDatabase
    return kind(text, name="database")
