"""Async drivers, used from Trio."""

import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import trio
from sqlalchemy import Engine
from sqlalchemy.util import greenlet_spawn

from .._core.component import ComponentOptions
from .._core.errors import ConfigError
from ..bridge import AsyncioBridge
from ..bridge._call import Call
from ..bridge._loops import open_loop
from ._base import BaseDatabase, UrlSource
from ._lane import Lane
from ._proxies import Session, Transaction
from ._ticket import Ticket
from ._unit import SELECT_ONE

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

T = TypeVar("T")


class Database(BaseDatabase):
    """A database reached through asyncpg, psycopg or aiosqlite.

    Args:
        url_or_async_engine: A URL, or an async function that returns one, makes an engine that
            this owns, proves at the start and disposes of. An `AsyncEngine` is only borrowed.
        bridge: The loop to run on, listed earlier in the App. A borrowed engine needs one, so
            that its owner can dispose of it on the same loop.
        engine_options: For `create_async_engine`.
        query_timeout: The seconds for the health check's `SELECT 1`.
        cancel_timeout: How long a cancelled caller waits for its rollback, or for its commit.
    """

    _is_async = True

    def __init__(
        self,
        url_or_async_engine: "UrlSource | AsyncEngine",
        *,
        bridge: AsyncioBridge | None = None,
        engine_options: Mapping[str, Any] | None = None,
        query_timeout: float = 1.0,
        cancel_timeout: float = 3.0,
        **options: Unpack[ComponentOptions],
    ) -> None:
        if isinstance(url_or_async_engine, Engine):
            raise ConfigError("Database: that engine blocks; use BlockingDatabase")
        source: Any = getattr(url_or_async_engine, "sync_engine", url_or_async_engine)
        super().__init__(
            source,
            limiter=None,
            engine_options=engine_options,
            query_timeout=query_timeout,
            cancel_timeout=cancel_timeout,
            **options,
        )
        self._bridge = bridge
        if bridge is not None:
            self._settings.instance("bridge", bridge, AsyncioBridge)
        elif not self._owns_engine:
            self._settings.refuse("bridge", "given with an engine: its loop owns the pool", bridge)

    def transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """Commit when the block ends, or roll back if it raises or is cancelled.

        Once the commit has begun, its outcome is reported in place of any cancellation.

        Raises:
            TransactionError: The database failed. What the block raises passes unchanged.
            LifecycleError: The database is not open.
        """
        return self._for_user(Transaction)

    def session(self) -> AbstractAsyncContextManager[Session]:
        """Like `transaction`, for the ORM."""
        return self._for_user(Session)

    @asynccontextmanager
    async def _for_user(self, proxy: Callable[[Lane], T]) -> AsyncIterator[T]:
        with self._observed():
            async with self._transact(await self._admit(), self._cancel_timeout) as lane:
                yield proxy(lane)

    @asynccontextmanager
    async def _transact(self, ticket: Ticket, patience: float) -> AsyncIterator[Lane]:
        lane = Lane(self.name, self._engine, self._loop, ticket, patience)
        try:
            await lane.connect()
            yield lane
            await lane.commit()
        finally:
            await lane.roll_back()  # noqa: ASYNC102 - it has its own shield

    async def _ping(self, ticket: Ticket) -> None:
        async with self._transact(ticket, patience=0) as lane:
            await Transaction(lane).execute(SELECT_ONE)

    @asynccontextmanager
    async def _open_driver(self) -> AsyncIterator[None]:
        if self._bridge:
            self._loop = self._bridge._open_loop()
            yield
        else:
            async with open_loop() as self._loop:
                yield

    async def _dispose(self) -> None:
        await Call(self._loop, lambda: greenlet_spawn(self._engine.dispose)).ended.wait()

    def _choose_limiter(self, size: int | None) -> trio.CapacityLimiter:
        # Callers wait here, since the pool's own queue can lose a connection to a cancellation.
        overflow = getattr(self._engine.pool, "_max_overflow", 0)
        return trio.CapacityLimiter(math.inf if size is None or overflow < 0 else size + overflow)
