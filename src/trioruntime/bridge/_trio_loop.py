"""trio-asyncio's loop, which runs on Trio's thread and uses Trio's clock.

Importing trio-asyncio patches asyncio for the whole process. So this module is imported only when
that loop has been chosen.
"""

import asyncio
import sys
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..lowlevel import get_logger

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import trio_asyncio

logger = get_logger("trioruntime")


@asynccontextmanager
async def open_trio_loop() -> AsyncIterator[asyncio.AbstractEventLoop]:
    _patch_psycopg()
    _patch_anyio()
    _restore_default_policy()
    async with trio_asyncio.open_loop() as loop:
        _survive_exits(loop)
        yield loop


def _survive_exits(loop: Any) -> None:
    """Log a callback's `SystemExit`, which would end the loop. This uses private names of it."""
    run_one_callback = loop._main_loop_one

    async def run_one_and_survive(no_wait: bool = False) -> None:
        try:
            await run_one_callback(no_wait)
        except trio_asyncio._base.TrioAsyncioExit:  # The loop stops itself with this subclass.
            raise
        except SystemExit as error:
            logger.warning("asyncio: a callback raised SystemExit", exc_info=error)

    vars(loop)["_main_loop_one"] = run_one_and_survive


def _patch_psycopg() -> None:
    """Let psycopg find trio-asyncio's loop. This uses a private name of psycopg.

    trio-asyncio replaces `asyncio.get_running_loop`. If psycopg was imported before that, it still
    holds the original function, which does not know of trio-asyncio's loop.
    """
    if sys.modules.get("psycopg") is None:
        return
    waiting = sys.modules.get("psycopg.waiting")
    if hasattr(waiting, "get_running_loop"):
        vars(waiting)["get_running_loop"] = asyncio.get_running_loop
    else:
        logger.warning(
            "This version of psycopg has no psycopg.waiting.get_running_loop, so its async "
            "connections may not find the asyncio loop. If they fail, install an earlier psycopg."
        )


def _patch_anyio() -> None:
    """Do the same for anyio, on which Starlette is built. This uses a private module of anyio."""
    if backend := sys.modules.get("anyio._backends._asyncio"):
        for name in ("get_running_loop", "current_task"):
            vars(backend)[name] = getattr(asyncio, name)


def _restore_default_policy() -> None:
    """Keep `asyncio.run` working as usual. This uses private names of trio-asyncio.

    While no event loop policy is set, trio-asyncio makes every later `asyncio.run` in this thread
    run on Trio too.
    """
    patches = trio_asyncio._loop
    if patches._faked_policy.policy is None:
        patches._faked_policy.policy = patches._original_policy
