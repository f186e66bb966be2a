"""`Database`, which lets Trio code use an async driver by running it on an asyncio loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import trio
from sqlalchemy import Connection, Engine

from .. import ComponentOptions, ConfigError
from .._core.transactions import transaction_watcher
from .._core.unawaited import check_finished_handler, checking_awaits
from ..bridge import AsyncioBridge
from ..bridge._loops import open_loop
from ..bridge._task import AsyncioTask
from ..lowlevel import record_completion
from ._async_transaction import AsyncTransaction
from ._base import BaseDatabase, UrlSource
from ._drivers import max_overflow, run_in_greenlet, warn_if_cannot_interrupt
from ._interface import HandlerCall, HandlerForm
from ._permit import ConnectionPermit
from ._proxies import Session, Transaction

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

T = TypeVar("T")


class Database(BaseDatabase):
    """A database reached through asyncpg, psycopg or aiosqlite.

    Args:
        url_or_async_engine: A URL, or an async function that returns one, makes an engine that
            this owns, tests at the start and disposes of. The function is called again for new
            connections. An `AsyncEngine` is only borrowed.
        bridge: The loop to run on, listed earlier in the App. A borrowed engine needs one, so
            that its owner can dispose of it on the same loop.
        engine_options: For `create_async_engine`.
        query_timeout: The seconds for the health check's query.
        cancel_timeout: How long a cancelled caller waits for its rollback, or for its commit.
    """

    _handler_form = HandlerForm(True, ("body", "tx"), Session, "trioruntime.db.Session")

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
        # An `AsyncEngine` wraps an `Engine`, and that is what the transactions use.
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
            self._validator.instance("bridge", bridge, AsyncioBridge)
        elif not self._owns_engine:
            self._validator.refuse("bridge", "given with an engine: its loop owns the pool", bridge)

    def transaction(self) -> AbstractAsyncContextManager[Transaction]:
        """Commit when the block ends, or roll back if it raises or is cancelled.

        Once the commit has begun, its outcome is reported in place of any cancellation.

        Raises:
            TransactionError: The database failed. What the block raises passes unchanged.
            LifecycleError: The database is not open.
            RuntimeError: The block called a method such as `execute`, and did not await it.
        """
        return self._users_transaction(Transaction)

    def session(self) -> AbstractAsyncContextManager[Session]:
        """Like `transaction`, for the ORM."""
        return self._users_transaction(Session)

    @asynccontextmanager
    async def _users_transaction(
        self, make_proxy: Callable[[AsyncTransaction], T]
    ) -> AsyncIterator[T]:
        watcher = transaction_watcher.get()
        async with self._admit(priority=False) as permit:
            transaction = self._new_transaction(permit, self._cancel_timeout)
            is_committing = False
            try:
                await transaction.connect(lambda: self._begin(permit, is_users=True))
                if watcher is not None:
                    watcher.transaction_began(transaction)
                proxy = make_proxy(transaction)
                with checking_awaits(ending=proxy):
                    yield proxy
                is_committing = True
                await transaction.commit()
            except BaseException as error:
                if watcher is not None:
                    in_commit = error if is_committing and isinstance(error, Exception) else None
                    watcher.transaction_failed(transaction, in_commit)
                raise
            finally:
                # This does nothing if the commit has begun.
                await transaction.roll_back()  # noqa: ASYNC102 - it has its own shield
        if watcher is not None:
            # A transaction that has committed is never reported as cancelled. The next checkpoint
            # raises `Cancelled` again.
            with suppress(trio.Cancelled):
                await watcher.transaction_committed(transaction)
        record_completion()

    async def _run_with(
        self, permit: ConnectionPermit, fn: Callable[[Connection], T], cancel_timeout: float
    ) -> T:
        transaction = self._new_transaction(permit, cancel_timeout)
        try:
            await transaction.connect(lambda: self._begin(permit, is_users=False))
            result = await transaction.run_step(lambda: fn(transaction.core.connection))
            await transaction.commit()
        finally:
            await transaction.roll_back()  # noqa: ASYNC102 - it has its own shield
        return result

    def _new_transaction(self, permit: ConnectionPermit, cancel_timeout: float) -> AsyncTransaction:
        return AsyncTransaction(self.name, self._engine, self._loop, permit, cancel_timeout)

    async def _run_handler(self, call: HandlerCall) -> bool:
        async with self.session() if call.wants_session else self.transaction() as transaction:
            if None in [await transaction.scalar(record) for record in call.records]:
                return False
            call.check_result(await call.handler(transaction))
            await check_finished_handler()
        return True

    @asynccontextmanager
    async def _open_driver(self) -> AsyncIterator[None]:
        warn_if_cannot_interrupt(self.name, self._engine)
        if self._bridge:
            self._loop = self._bridge._require_loop()
            yield
        else:
            async with open_loop(prefer_inline=True) as self._loop:
                yield

    def _run_without_trio(self, fn: Callable[[Connection], T]) -> T:
        # The database's own loop may be Trio's, or may be blocked too.
        return asyncio.run(run_in_greenlet(partial(super()._run_without_trio, fn)))

    async def _dispose(self) -> None:
        for engine in self._own_engines():
            disposal = AsyncioTask(self._loop, partial(run_in_greenlet, engine.dispose))
            await disposal.wait_until_ended()

    def _choose_limiter(self, pool_size: int | None) -> trio.CapacityLimiter:
        # The limiter admits as many callers as the pool has connections, so that none waits in the
        # pool's own queue. That queue can lose a connection when a waiter is cancelled.
        overflow = max_overflow(self._engine)
        if pool_size is None or overflow < 0:
            return trio.CapacityLimiter(math.inf)
        return trio.CapacityLimiter(pool_size + overflow)
