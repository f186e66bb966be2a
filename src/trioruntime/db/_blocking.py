"""`BlockingDatabase`, which runs each transaction of a blocking driver in one thread."""

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple, Unpack

import trio
from sqlalchemy import Connection, Engine, orm

from .. import ComponentOptions, ConfigError
from .._core.threads import run_into_future
from .._core.unawaited import checking_awaits
from ..lowlevel import call_in_trio, record_completion, watched
from ._base import BaseDatabase, UrlSource
from ._deadlines import cleanup_shield
from ._drivers import INTERRUPT_INTERVAL
from ._errors import unanswered_commit_error
from ._functions import call_plain
from ._interface import HandlerCall, HandlerForm
from ._permit import ConnectionPermit
from ._thread_transaction import CancellableTransaction, ThreadTransaction
from ._threads import run_in_thread

T = TypeVar("T")
ArgsT = TypeVarTuple("ArgsT")


class ThreadedDatabase(BaseDatabase):
    """A database whose transactions each run in one thread, and can be cancelled."""

    async def _run_with(
        self,
        permit: ConnectionPermit,
        fn: Callable[[Connection], T],
        cancel_timeout: float,
        *,
        is_users: bool = False,
    ) -> T:
        transaction = ThreadTransaction(self.name, lambda: self._begin(permit, is_users), fn)
        value = await self._run_transaction(permit, transaction, cancel_timeout)
        transaction.core.after_commit()
        return value

    async def _run_transaction(
        self,
        permit: ConnectionPermit,
        transaction: CancellableTransaction[T],
        cancel_timeout: float,
    ) -> T:
        # Trio discards the result of a thread whose caller was cancelled. The outcome of a commit
        # is still needed then, so the thread puts it in this future.
        result = Future[T]()

        def revoke() -> None:
            if transaction.forbid_commit():
                # This is one interrupt, in a thread that nobody waits for.
                trio.lowlevel.start_thread_soon(transaction.interrupt, lambda _: None)

        permit.on_revoke(revoke)
        try:
            await self._run_in_thread(lambda: run_into_future(result, transaction.run))
            permit.release()
        except BaseException:  # noqa: ASYNC103 - raised again unless the commit has begun
            # The caller was cancelled, but the thread may still be using the connection. The
            # permit is released when the thread ends, even if the caller has left by then.
            token = trio.lowlevel.current_trio_token()
            result.add_done_callback(lambda _: call_in_trio(token, permit.release))
            # `cancel` succeeds only if the thread has not begun, and the thread then does nothing.
            will_not_commit = result.cancel() or transaction.forbid_commit()
            if will_not_commit:
                with cleanup_shield(cancel_timeout):
                    await self._interrupt_until_released(transaction, permit)  # noqa: ASYNC102
                raise
            # The commit has begun. Raising `Cancelled` would tell the caller that nothing was
            # saved, so the commit's own outcome is reported, even after the deadline of the
            # caller's hook. The next checkpoint raises `Cancelled` again.
            with trio.move_on_after(cancel_timeout, shield=True):
                await permit.released.wait()
        if not result.done():
            raise unanswered_commit_error(self.name)
        return result.result()

    async def _interrupt_until_released(
        self, transaction: CancellableTransaction[T], permit: ConnectionPermit
    ) -> None:
        while not permit.released.is_set():
            await self._run_in_thread(transaction.interrupt)
            with trio.move_on_after(INTERRUPT_INTERVAL):
                await permit.released.wait()

    async def _dispose(self) -> None:
        for engine in self._own_engines():
            await self._run_in_thread(engine.dispose)

    async def _run_in_thread(self, fn: Callable[[], None]) -> None:
        await run_in_thread(fn)


class BlockingDatabase(ThreadedDatabase):
    """A database reached through psycopg, sqlite3 or any other blocking driver.

    Args:
        url_or_engine: A URL, or an async function that returns one, makes an engine that this
            owns, tests at the start and disposes of. The function is called again for new
            connections. An `Engine` is only borrowed.
        limiter: Bounds the threads. It defaults to the pool's size, and may not exceed that.
        engine_options: For `create_engine`.
        query_timeout: The seconds for the health check's query.
        cancel_timeout: How long a cancelled caller waits for its rollback, or for its commit.
    """

    _handler_form = HandlerForm(
        False, ("body", "connection"), orm.Session, "sqlalchemy.orm.Session"
    )

    def __init__(
        self,
        url_or_engine: UrlSource | Engine,
        *,
        limiter: trio.CapacityLimiter | None = None,
        engine_options: Mapping[str, Any] | None = None,
        query_timeout: float = 1.0,
        cancel_timeout: float = 3.0,
        **options: Unpack[ComponentOptions],
    ) -> None:
        if hasattr(url_or_engine, "sync_engine"):
            raise ConfigError("BlockingDatabase: that engine is async; use Database")
        super().__init__(
            url_or_engine,
            limiter=limiter,
            engine_options=engine_options,
            query_timeout=query_timeout,
            cancel_timeout=cancel_timeout,
            **options,
        )

    @watched
    async def run(self, fn: Callable[[Connection, *ArgsT], T], *args: *ArgsT) -> T:
        """Call `fn(connection, *args)` in a thread, as one transaction, and return its result.

        If this is cancelled the statement is stopped and nothing is committed, unless the commit
        had begun. Then it returns or raises as usual.

        Raises:
            TransactionError: The database failed. What *fn* itself raises passes unchanged.
            LifecycleError: The database is not open.
            RuntimeError: *fn* called a method such as `send`, which it cannot await.
        """
        if inspect.iscoroutinefunction(fn):
            raise TypeError(f"{self.name}.run takes a plain function, since it runs in a thread")

        def call_fn(connection: Connection) -> T:
            with checking_awaits():
                return call_plain(f"{self.name}.run", fn, connection, *args)

        async with self._admit(priority=False) as permit:
            result = await self._run_with(permit, call_fn, self._cancel_timeout, is_users=True)
        record_completion()
        return result

    async def _run_handler(self, call: HandlerCall) -> bool:
        def record_and_call(connection: Connection) -> bool:
            if None in [connection.scalar(record) for record in call.records]:
                return False
            if not call.wants_session:
                call.check_result(call.handler(connection))
                return True
            # In this mode the session's commit only flushes, and `run` commits the transaction.
            with orm.Session(
                connection, expire_on_commit=False, join_transaction_mode="rollback_only"
            ) as session:
                call.check_result(call.handler(session))
                session.commit()
            return True

        return await self.run(record_and_call)

    def _choose_limiter(self, pool_size: int | None) -> trio.CapacityLimiter:
        given = self._given_limiter
        if given is None:
            if pool_size is None:
                self._validator.refuse("limiter", "given, since this pool has no size", given)
            return trio.CapacityLimiter(pool_size)
        # A thread beyond the pool's size could block in the pool, where it cannot be interrupted.
        if pool_size is not None and given.total_tokens > pool_size:
            allowed = f"no larger than the pool's size of {pool_size}"
            self._validator.refuse("limiter", allowed, given.total_tokens)
        return given
