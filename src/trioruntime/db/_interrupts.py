"""Asking a driver's connection to stop its statement. Where it can't, nothing happens."""

import asyncio
import contextlib
from typing import Any

INTERRUPT_EVERY = 0.05  # An interrupt that comes before its statement is lost, so it is repeated.
INTERRUPT_TIMEOUT = 1


def interrupt(connection: Any) -> None:
    with contextlib.suppress(Exception):
        if hasattr(connection, "cancel_safe"):
            connection.cancel_safe(timeout=INTERRUPT_TIMEOUT)
        elif stop := getattr(connection, "interrupt", getattr(connection, "cancel", None)):
            stop()


async def interrupt_async(driver: str, connection: Any) -> None:
    with contextlib.suppress(Exception):
        async with asyncio.timeout(INTERRUPT_TIMEOUT):
            if driver == "psycopg":
                await connection.cancel_safe()
            elif driver == "asyncpg":  # It has no public way.
                await connection._cancel(asyncio.get_running_loop().create_future())
            elif driver == "aiosqlite":
                await connection.interrupt()
