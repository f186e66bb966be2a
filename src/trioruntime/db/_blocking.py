"""Blocking drivers: each transaction on one bounded thread."""

import inspect
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple, Unpack

import trio
from sqlalchemy import Connection, Engine

from .._core.component import ComponentOptions
from .._core.errors import ConfigError
from .._core.threads import call_in_trio, fulfil
from ._base import BaseDatabase, UrlSource
from ._errors import unanswered_commit
from ._interrupts import INTERRUPT_EVERY
from ._job import Job
from ._ticket import Ticket
from ._unit import SELECT_ONE

T = TypeVar("T")
ArgsT = TypeVarTuple("ArgsT")


class BlockingDatabase(BaseDatabase):
    """A database reached through psycopg, sqlite3 or any other blocking driver.

    Args:
        url_or_engine: A URL, or an async function that returns one, makes an engine that this
            owns, proves at the start and disposes of. An `Engine` is only borrowed.
        limiter: Bounds the threads. It defaults to the pool's size, and may not exceed that.
        engine_options: For `create_engine`.
        query_timeout: The seconds for the health check's `SELECT 1`.
        cancel_timeout: How long a cancelled caller waits for its rollback, or for its commit.
    """

    _is_async = False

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
        # Tickets bound the transactions, and each has one interrupt at most.
        self._threads = trio.CapacityLimiter(math.inf)

    async def run(self, fn: Callable[[Connection, *ArgsT], T], *args: *ArgsT) -> T:
        """Call `fn(connection, *args)` in a thread, as one transaction, and return its result.

        If this is cancelled the statement is stopped and nothing is committed, unless the commit
        had begun. Then it returns or raises as usual.

        Raises:
            TransactionError: The database failed. What *fn* itself raises passes unchanged.
            LifecycleError: The database is not open.
        """
        if inspect.iscoroutinefunction(fn):
            raise TypeError(f"{self.name}.run takes a plain function, since it runs in a thread")
        with self._observed():
            ticket = await self._admit()
            return await self._transact(ticket, lambda each: fn(each, *args), self._cancel_timeout)

    async def _ping(self, ticket: Ticket) -> None:
        await self._transact(ticket, lambda connection: connection.scalar(SELECT_ONE), patience=0)

    async def _transact(self, ticket: Ticket, fn: Callable[[Connection], T], patience: float) -> T:
        job, call = Job(self.name, self._engine, fn), Future[T]()

        def revoke() -> None:
            if job.forbid_commit():
                trio.lowlevel.start_thread_soon(job.interrupt, lambda _: None)

        ticket.revoke = revoke
        try:
            await self._in_thread(lambda: fulfil(call, job.perform))
            ticket.give_back()
        except BaseException:  # noqa: ASYNC103 - a commit outranks a cancellation
            token = trio.lowlevel.current_trio_token()
            call.add_done_callback(lambda _: call_in_trio(token, ticket.give_back))
            forbidden = call.cancel() or job.forbid_commit()
            with trio.move_on_after(patience, shield=True):
                await (self._interrupt(job, ticket) if forbidden else ticket.returned.wait())
            if forbidden:
                raise
        if not call.done():
            raise unanswered_commit(self.name)
        return call.result()

    async def _interrupt(self, job: Job[T], ticket: Ticket) -> None:
        while not ticket.returned.is_set():
            await self._in_thread(job.interrupt)
            with trio.move_on_after(INTERRUPT_EVERY):
                await ticket.returned.wait()

    async def _dispose(self) -> None:
        await self._in_thread(self._engine.dispose)

    async def _in_thread(self, fn: Callable[[], None]) -> None:
        await trio.to_thread.run_sync(fn, abandon_on_cancel=True, limiter=self._threads)

    def _choose_limiter(self, size: int | None) -> trio.CapacityLimiter:
        given = self._given_limiter
        if given is None and size is None:
            self._settings.refuse("limiter", "given, since this pool has no size", given)
        if given and size and given.total_tokens > size:
            allowed = f"no larger than the pool's size of {size}"
            self._settings.refuse("limiter", allowed, given.total_tokens)
        return given or trio.CapacityLimiter(size or 1)
