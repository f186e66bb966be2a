"""What is added to each of Django's connections, once this package has been imported."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import trio
from django.core.exceptions import SynchronousOnlyOperation
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from ..lowlevel import current_component

T = TypeVar("T")

# The seconds for which a statement waits for a table of an in-memory database, and between its
# tries. The first is the driver's own timeout for a file.
TABLE_LOCK_TIMEOUT = 5
TABLE_LOCK_INTERVAL = 0.002


def refuse_on_trio_thread() -> None:
    """Raise in a component's async code, as Django itself does under asyncio."""
    if not trio.lowlevel.in_trio_task() or (component := current_component()) is None:
        return
    if not os.environ.get("DJANGO_ALLOW_ASYNC_UNSAFE"):
        raise SynchronousOnlyOperation(
            f"{component.name}: a query in an async def would block the whole service; use a plain "
            "def with db.wrap or inbox.once, or await trio.to_thread.run_sync(db.wrap(fn))"
        )


def waiting_for_tables(execute: Callable[..., T], *args: Any) -> T:
    """Call *execute* again while another connection to an in-memory database holds its table.

    Django's tests use such a database. SQLite waits by itself only for the lock of a file.
    """
    deadline = time.monotonic() + TABLE_LOCK_TIMEOUT
    while True:
        try:
            return execute(*args)
        except Exception as error:
            codes = [getattr(each, "sqlite_errorname", "") for each in (error, error.__cause__)]
            if "SQLITE_LOCKED_SHAREDCACHE" not in codes or time.monotonic() > deadline:
                raise
        time.sleep(TABLE_LOCK_INTERVAL)


def _guard(execute: Callable[..., T], sql: str, params: Any, many: bool, context: Any) -> T:
    refuse_on_trio_thread()
    return waiting_for_tables(execute, sql, params, many, context)


@receiver(connection_created)
def _add_guard(connection: Any, **_: object) -> None:
    # Django's `execute_wrapper` removes the last item at the end of its block, so this goes first.
    if _guard not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _guard)
