"""What both SQLAlchemy databases share: the engine, the permits, metrics and the health check."""

import abc
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Unpack

import trio
from sqlalchemy import URL, Connection, Engine, orm

from .. import ComponentOptions, ConfigError, LifecycleError, Need, Outcome, Stage, Statistics
from ..lowlevel import Validator, get_logger
from ._admission import Admission
from ._deadlines import MIN_CLEANUP_TIME, cleanup_shield, receive_due_cancellation
from ._engines import (
    has_one_connection,
    make_engine,
    pool_size,
    pool_timeout,
    spare_engine,
    with_memory_shared,
)
from ._errors import DatabaseUnavailable, TransactionError
from ._health import HealthCheck
from ._interface import AbstractDatabase, HookT
from ._permit import ConnectionPermit, Permits
from ._proxies import Session, Transaction
from ._rds_iam import RdsIam
from ._redaction import ignore_warnings_with_keys
from ._transaction import TransactionCore, ping
from ._url_function import Reconnector, UrlCache
from ._urls import Address, parse_address
from ._write_access import WriteAccess

logger = get_logger("trioruntime")

T = TypeVar("T")

UrlSource = str | URL | Callable[[], Awaitable[str | URL]]

# The dialects whose name is used as `backend`. That becomes a label of metrics, so the list is
# fixed, and any other dialect is reported as "database".
KNOWN_BACKENDS = ("postgresql", "sqlite", "mysql", "mariadb", "mssql", "oracle")

# The shares of `close_timeout` that the close may spend waiting for rollbacks, and then disposing
# of the engine. The remaining quarter is left for closing the asyncio loop.
ROLLBACK_SHARE = 0.25
DISPOSE_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class DatabaseStatistics(Statistics):
    """`active_jobs` counts the connections in use, and `buffered_events` the callers that wait.

    Attributes:
        capacity: How many transactions may run at once.
    """

    capacity: float = math.inf

    @property
    def saturated(self) -> bool:
        return self.active_jobs >= self.capacity


class BaseDatabase(AbstractDatabase):
    """Owns or borrows an engine, and gives each transaction a `ConnectionPermit`."""

    backend = "database"

    def __init__(
        self,
        source: UrlSource | Engine,
        *,
        limiter: trio.CapacityLimiter | None,
        engine_options: Mapping[str, Any] | None,
        query_timeout: float,
        cancel_timeout: float,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        ignore_warnings_with_keys()
        self._validator = Validator(self)
        self._is_async = self._handler_form.is_async
        self._query_timeout = self._validator.positive("query_timeout", query_timeout)
        self._cancel_timeout = self._validator.positive("cancel_timeout", cancel_timeout)
        if limiter is not None:
            self._validator.instance("limiter", limiter, trio.CapacityLimiter)
        self._given_limiter = limiter
        # `_set_engine` replaces this. Until then it serves only `statistics`.
        self._limiter = limiter or trio.CapacityLimiter(math.inf)
        self._engine_options = engine_options or {}
        self._owns_engine = not isinstance(source, Engine)
        self._get_url = source if callable(source) else None
        self._permits = Permits()
        # `_run_apart` makes this, and the limiter of its pool.
        self._spare: tuple[Engine, trio.CapacityLimiter] | None = None
        self._write_access = WriteAccess()
        self._health_check = HealthCheck(
            lambda: self._acquire_permit(math.inf),
            self._ping,
            self._write_access,
            self._query_timeout,
        )
        # This is `None` unless the database is open.
        self._nursery: trio.Nursery | None = None
        subject = self._validator.subject
        if engine_options and not self._owns_engine:
            raise ConfigError(f"{subject}: engine_options go with a URL, not an engine")
        if isinstance(source, Engine):
            self._set_engine(source)
        elif not callable(source):
            self._make_engine(parse_address(subject, source, is_async=self._is_async))

    @abc.abstractmethod
    def _choose_limiter(self, pool_size: int | None) -> trio.CapacityLimiter:
        """Return the limiter that bounds how many transactions run at once."""

    @abc.abstractmethod
    async def _run_with(
        self, permit: ConnectionPermit, fn: Callable[[Connection], T], cancel_timeout: float
    ) -> T:
        """Call `fn(connection)` as a transaction of the runtime's own.

        However this ends, *permit* is released once the connection is back in the pool.
        """

    @abc.abstractmethod
    async def _dispose(self) -> None:
        """Close the connections in the pools of `_own_engines`."""

    def _open_driver(self) -> AbstractAsyncContextManager[None]:
        """Open what the driver needs. It stays open until the engine has been disposed of."""
        return nullcontext()

    def describe_needs(self) -> Iterator[Need]:
        if isinstance(self._get_url, RdsIam):
            yield self._get_url.need()
        elif self._get_url is not None:
            note = "What its URL function calls, such as Secrets Manager, is not covered."
            yield Need("function", "for its URL", note=note)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        reconnector = await self._make_engine_from(self._get_url) if self._get_url else None
        async with self._open_driver():
            try:
                if self._owns_engine:
                    # A wrong URL or password fails the start, and not the first transaction.
                    permit = await self._acquire_permit(pool_timeout(self._engine))
                    await self._ping(permit)
                async with trio.open_nursery() as self._nursery:
                    with reconnector.calling_in(self._nursery) if reconnector else nullcontext():
                        yield
                    self._nursery.cancel_scope.cancel()
            finally:
                # New transactions are refused from here on, so `_close` sees every one.
                was_open = self._is_open
                self._nursery = None
                # A start that was cancelled has no time left, so its cleanup is given some. A
                # close has a deadline of its own. Under a grace period, it is reported as stuck
                # if it overruns that by even a few milliseconds.
                at_least = 0 if was_open else MIN_CLEANUP_TIME
                await self._close(at_least)  # noqa: ASYNC102 - the disposal has its own shield
        await receive_due_cancellation()

    async def check(self) -> None:
        """Run a query within `query_timeout`, unless a busy pool's transactions are succeeding."""
        saturated = self._limiter.available_tokens <= 0
        await self._health_check.check(self.name, self._nursery, saturated=saturated)

    def statistics(self) -> DatabaseStatistics:
        limiter = self._limiter.statistics()
        return DatabaseStatistics(
            state=self.state,
            active_jobs=limiter.borrowed_tokens,
            buffered_events=limiter.tasks_waiting,
            capacity=limiter.total_tokens,
        )

    @property
    def _is_open(self) -> bool:
        return self._nursery is not None

    @property
    def _dialect_name(self) -> str | None:
        # There is no engine until a URL function has been called.
        return self._engine.dialect.name if hasattr(self, "_engine") else None

    async def _run_own(self, fn: Callable[[Connection], T]) -> T:
        async with self._admit(priority=True) as permit:
            return await self._run_with(permit, fn, self._cancel_timeout)

    async def _run_apart(self, fn: Callable[[Connection], T]) -> T:
        if not self._is_open or has_one_connection(self._engine):
            return await self._run_own(fn)
        if self._spare is None:
            size = pool_size(self._engine) or math.inf
            self._spare = spare_engine(self._engine), trio.CapacityLimiter(size)
        permit = ConnectionPermit(self._spare[1], self._permits, priority=False, is_spare=True)
        await permit.acquire(self.name, pool_timeout(self._engine))
        if self._nursery is None:
            permit.release()
            raise LifecycleError(f"{self.name} has closed")
        return await self._run_with(permit, fn, self._cancel_timeout)

    def _run_without_trio(self, fn: Callable[[Connection], T]) -> T:
        if has_one_connection(self._engine):
            raise DatabaseUnavailable(f"{self.name} has no second connection")
        engine = spare_engine(self._engine)
        try:
            with engine.begin() as connection:
                return fn(connection)
        finally:
            engine.dispose()

    def _stage(
        self, subject: str, transaction: object, kind: type[HookT], add: Callable[[HookT], None]
    ) -> None:
        core: TransactionCore | None
        if isinstance(transaction, Transaction | Session):
            core = transaction._transaction.core_for_staging()
        elif isinstance(transaction, Connection):
            core = TransactionCore.of(transaction)
        elif isinstance(transaction, orm.Session):
            core = TransactionCore.of(transaction.bind)
        else:
            raise TypeError(
                f"{subject} takes the connection, session or `tx` of a transaction first, "
                f"got {type(transaction).__name__}"
            )
        if core is None or core.connection.engine is not getattr(self, "_engine", None):
            raise TransactionError(
                f"{subject}: this {type(transaction).__name__} is not in a running transaction of "
                f"{self.name}; use the one that its run(), transaction() or session() gives, "
                "before that ends"
            )
        core.check_can_stage()
        # A session joins the transaction, and sends a SAVEPOINT, only when it first needs the
        # connection. That must come before the staging, or its rollback would not undo that.
        if isinstance(transaction, orm.Session):
            transaction.connection()
        elif core.session is not None and core.session.in_nested_transaction():
            core.session.connection()
        add(core.commit_hook(kind))

    def _begin(self, permit: ConnectionPermit, is_users: bool) -> TransactionCore:
        engine = self._spare[0] if self._spare and permit.is_spare else self._engine
        return TransactionCore(self.name, engine, self._write_access, is_users=is_users)

    async def _ping(self, permit: ConnectionPermit) -> None:
        """Run the health check's query. If cancelled, do not wait for the rollback."""
        query = partial(ping, database_name=self.name, write_access=self._write_access)
        await self._run_with(permit, query, cancel_timeout=0)

    async def _close(self, at_least: float) -> None:
        """Roll back the transactions that are still running, and dispose of an owned engine."""
        permits = list(self._permits.held)
        for permit in permits:
            permit.revoke()
        with cleanup_shield(self.close_timeout * ROLLBACK_SHARE, at_least=at_least) as rollbacks:
            for permit in permits:
                if not permit.released.is_set():
                    await permit.released.wait()
        # A probe is cancelled without a wait for its rollback, and is counted here too.
        if rollbacks.cancelled_caught:
            text = "%s ran out of time to close, with %d of its connections still in use"
            logger.warning(text, self.name, sum(not each.released.is_set() for each in permits))
        if self._own_engines():
            # The shield lets the connections be closed after a start that was cancelled, too.
            with cleanup_shield(self.close_timeout * DISPOSE_SHARE, at_least=at_least) as disposal:
                await self._dispose()
            if disposal.cancelled_caught:
                text = "%s ran out of time to close its idle connections, and has abandoned them"
                logger.warning(text, self.name)

    def _own_engines(self) -> list[Engine]:
        engines = [self._engine] if self._owns_engine else []
        return [*engines, self._spare[0]] if self._spare else engines

    async def _make_engine_from(self, get_url: Callable[[], Awaitable[str | URL]]) -> Reconnector:
        cache = UrlCache(self._validator.subject, get_url, is_async=self._is_async)
        address = await cache.load()
        self._make_engine(address)
        fixed = with_memory_shared(address.url, self._engine_options).get("connect_args", {})
        return Reconnector(cache, self._engine, fixed)

    def _make_engine(self, address: Address) -> None:
        subject, options = self._validator.subject, self._engine_options
        self._set_engine(make_engine(subject, address, options, is_async=self._is_async))

    def _set_engine(self, engine: Engine) -> None:
        self._engine = engine
        self._limiter = self._choose_limiter(pool_size(self._engine))
        if self._engine.dialect.name in KNOWN_BACKENDS:
            self.backend = self._engine.dialect.name

    async def _acquire_permit(self, timeout: float, *, priority: bool = False) -> ConnectionPermit:
        permit = ConnectionPermit(self._limiter, self._permits, priority=priority)
        await permit.acquire(self.name, timeout)
        return permit

    async def _acquire_observed_permit(self, *, priority: bool) -> ConnectionPermit:
        began = trio.current_time()
        outcome = Outcome.CANCELLED
        try:
            permit = await self._acquire_permit(pool_timeout(self._engine), priority=priority)
            outcome = Outcome.SUCCESS
        except DatabaseUnavailable:
            outcome = Outcome.TIMEOUT
            raise
        finally:
            self.observe(Stage.CHECKOUT, outcome, seconds=trio.current_time() - began)
        return permit

    async def _acquire_permit_if_open(self, *, priority: bool) -> ConnectionPermit:
        if self._is_open:
            permit = await self._acquire_observed_permit(priority=priority)
            # The close may have begun during the wait. It revokes only the permits that were held
            # when it began, so nothing would stop this transaction.
            if self._is_open:
                return permit
            permit.release()
        raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")

    def _admit(self, *, priority: bool) -> Admission:
        acquire = partial(self._acquire_permit_if_open, priority=priority)
        return Admission(self, self._health_check, acquire)
