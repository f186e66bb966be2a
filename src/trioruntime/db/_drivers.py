"""What differs between drivers, and every use of a private name of SQLAlchemy or a driver.

tests/db/test_private_names.py has a test for each private name, which fails when the name goes.
The one other such name is psycopg's, in `bridge/_trio_loop.py`.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, orm
from sqlalchemy.util import await_, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from ..lowlevel import get_logger

T = TypeVar("T")

logger = get_logger("trioruntime")

# The seconds between interrupts. An interrupt that arrives before its statement has begun does
# nothing, so it is repeated until the statement has ended.
INTERRUPT_INTERVAL = 0.05

# The seconds that one interrupt may take. With PostgreSQL each one opens a new connection.
INTERRUPT_TIMEOUT = 1

# psycopg's `TransactionStatus.INERROR`: a statement in this transaction has failed. It is written
# as a number because psycopg may not be installed.
PSYCOPG_IN_ERROR = 3


async def run_in_greenlet(fn: Callable[[], T]) -> T:
    """For asyncio code: call *fn*, which may use SQLAlchemy's blocking API on an async driver.

    SQLAlchemy's own async API is built in the same way.
    """
    return await greenlet_spawn(fn)


def wait_in_greenlet(awaitable: Awaitable[T]) -> T:
    """For code inside `run_in_greenlet`: wait for *awaitable* without blocking the loop."""
    return await_(awaitable)


def discard_pooled_connections(connection: Connection) -> None:
    """Close *connection*, and have its pool replace each of the others before its next use."""
    if not connection.invalidated:
        # SQLAlchemy does the same when a connection is lost, and has no public way to ask for it.
        connection.engine.pool._invalidate(connection.connection)
        connection.invalidate()


def max_overflow(engine: Engine) -> int:
    """Return how many connections the pool may open beyond its size. Below 0 means no limit."""
    # Only a `QueuePool` has this attribute, and it has no public way to read it.
    return getattr(engine.pool, "_max_overflow", 0)


def prepare_commit(session: orm.Session) -> None:
    """Do all that the commit of *session* does before its COMMIT. The commit then skips that."""
    transaction = session.get_transaction()
    assert transaction is not None, "the session has used its connection"
    # The public `prepare` is the same, but is refused unless the commit has two phases.
    transaction._prepare_impl()


def is_autocommitting(connection: Connection) -> bool:
    """Return whether each statement is saved by itself. This does no I/O."""
    pooled = connection.connection
    # A program may turn off the BEGIN of SQLite's driver, and send its own.
    if getattr(pooled.driver_connection, "in_transaction", False):
        return False
    assert pooled.dbapi_connection is not None, "only a closed or lost connection has none"
    return connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)


def is_inside_greenlet() -> bool:
    """Return whether the caller is code inside `run_in_greenlet`."""
    return in_greenlet()


def is_in_failed_transaction(driver_connection: Any) -> bool:
    """Return whether the driver knows that a statement has failed. Only psycopg can tell."""
    info = getattr(driver_connection, "info", None)
    return getattr(info, "transaction_status", None) == PSYCOPG_IN_ERROR


def can_cancel_task(engine: Engine) -> bool:
    """Return whether cancelling the asyncio task that runs a statement stops the statement.

    With aiosqlite it does not. The statement would go on in aiosqlite's thread, and SQLAlchemy
    would discard the connection, which for an in-memory database holds all the data.
    """
    return engine.dialect.driver != "aiosqlite"


def interrupt(driver_connection: Any) -> None:
    """Ask a blocking driver to stop its statement. This may block.

    Nothing happens if the driver cannot do so, or if the attempt fails.
    """
    with contextlib.suppress(Exception):
        if hasattr(driver_connection, "cancel_safe"):  # This is psycopg.
            driver_connection.cancel_safe(timeout=INTERRUPT_TIMEOUT)
        elif hasattr(driver_connection, "interrupt"):  # This is sqlite3.
            driver_connection.interrupt()
        elif hasattr(driver_connection, "cancel"):  # This is psycopg2, among others.
            driver_connection.cancel()


async def interrupt_async(driver: str, driver_connection: Any) -> None:
    """For asyncio code: like `interrupt`, for the async driver that is named *driver*."""
    with contextlib.suppress(Exception):
        async with asyncio.timeout(INTERRUPT_TIMEOUT):
            if driver == "psycopg":
                await driver_connection.cancel_safe()
            elif driver == "asyncpg":
                # asyncpg has no public way to do this. `_cancel` reports a failure in the future.
                await driver_connection._cancel(asyncio.get_running_loop().create_future())
            elif driver == "aiosqlite":
                await driver_connection.interrupt()


def warn_if_cannot_interrupt(name: str, engine: Engine) -> None:
    """Warn if asyncpg lacks the private method that `interrupt_async` calls.

    That function ignores every error, so nothing else would show that the method has gone.
    """
    if engine.dialect.driver != "asyncpg":
        return
    import asyncpg

    if not hasattr(asyncpg.Connection, "_cancel"):
        logger.warning(
            "%s: this version of asyncpg has no Connection._cancel, so a cancelled statement may "
            "keep running on the server. Install an earlier asyncpg, or use psycopg.",
            name,
        )
