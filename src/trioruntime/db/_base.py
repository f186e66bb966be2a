"""What both kinds of database share: ownership, admission, observation and the health check."""

import abc
import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Unpack

import trio
from sqlalchemy import URL, Engine

from .._core.component import Component, ComponentOptions
from .._core.errors import ConfigError, LifecycleError
from .._core.health import Statistics
from .._core.observations import Outcome, Stage
from .._core.settings import Settings
from ._engines import make_engine, pool_size, pool_wait
from ._errors import TransactionError
from ._ticket import Ticket

UrlSource = str | URL | Callable[[], Awaitable[str | URL]]

BACKENDS = ("postgresql", "sqlite", "mysql", "mariadb", "mssql", "oracle")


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


@dataclass
class Probe:
    """One `SELECT 1`. It is *over* only once its connection is back, however late that is."""

    answered: trio.Event = field(default_factory=trio.Event)
    error: Exception | None = None
    over: bool = False


class BaseDatabase(Component, abc.ABC):
    default_name = "db"
    backend = "database"
    _is_async: bool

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
        self._settings = settings = Settings.of(self)
        self._query_timeout = settings.positive("query_timeout", query_timeout)
        self._cancel_timeout = settings.positive("cancel_timeout", cancel_timeout)
        if limiter is not None:
            settings.instance("limiter", limiter, trio.CapacityLimiter)
        self._given_limiter = limiter
        self._limiter = limiter or trio.CapacityLimiter(math.inf)
        self._engine_options = engine_options or {}
        self._owns_engine = not isinstance(source, Engine)
        self._get_url = source if callable(source) else None
        self._tickets: set[Ticket] = set()
        self._probe = Probe(over=True)
        self._probes: trio.Nursery | None = None
        if engine_options and not self._owns_engine:
            raise ConfigError(f"{settings.subject}: engine_options go with a URL, not an engine")
        if not callable(source):
            self._adopt(source)

    @abc.abstractmethod
    def _choose_limiter(self, size: int | None) -> trio.CapacityLimiter:
        """Return what bounds the transactions, given the pool's *size*."""

    @abc.abstractmethod
    async def _ping(self, ticket: Ticket) -> None:
        """Run `SELECT 1`, and see to it that *ticket* is given back."""

    @abc.abstractmethod
    async def _dispose(self) -> None: ...

    def _open_driver(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if self._get_url:
            self._adopt(await self._get_url())
        async with self._open_driver():
            try:
                if self._owns_engine:
                    await self._ping(await self._take_ticket())
                async with trio.open_nursery() as self._probes:
                    yield
                    self._probes.cancel_scope.cancel()
            finally:
                self._probes = None
                await self._close()  # noqa: ASYNC102 - it has its own shield

    async def check(self) -> None:
        """Run `SELECT 1` within `query_timeout`. While one is stuck, no other is begun."""
        if self._probe.over and self._probes:
            self._probe = Probe()
            self._probes.start_soon(self._run_probe, self._probe, name=f"{self.name} probe")
        probe = self._probe
        with trio.move_on_after(self._query_timeout):
            await probe.answered.wait()
        if probe.error:
            raise copy.copy(probe.error)
        if not probe.answered.is_set():
            raise TimeoutError(f"SELECT 1 took over {self._query_timeout:g} s")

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
        return self._probes is not None

    async def _close(self) -> None:
        left = list(self._tickets)
        for ticket in left:
            ticket.revoke()
        with trio.move_on_after(self.close_timeout / 4):
            for ticket in left:
                await ticket.returned.wait()
        if self._owns_engine:
            with trio.move_on_after(self.close_timeout / 2, shield=True):
                await self._dispose()

    def _adopt(self, source: str | URL | Engine) -> None:
        if not isinstance(source, Engine):
            subject, options = self._settings.subject, self._engine_options
            source = make_engine(subject, source, options, is_async=self._is_async)
        self._engine = source
        self._limiter = self._choose_limiter(pool_size(source))
        if source.dialect.name in BACKENDS:
            self.backend = source.dialect.name

    async def _take_ticket(self) -> Ticket:
        ticket = Ticket(self._limiter, self._tickets)
        await ticket.take(self.name, pool_wait(self._engine))
        return ticket

    async def _admit(self) -> Ticket:
        """Take a ticket for a user's transaction, if the database is open before and after."""
        if self._is_open:
            ticket = await self._take_ticket()
            if self._is_open:
                return ticket
            ticket.give_back()
        raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")

    @contextmanager
    def _observed(self) -> Iterator[None]:
        began, outcome = trio.current_time(), Outcome.CANCELLED
        try:
            yield
            outcome = Outcome.SUCCESS
        except Exception:
            outcome = Outcome.FAILURE
            raise
        finally:
            self.observe(Stage.TRANSACTION, outcome, seconds=trio.current_time() - began)

    async def _run_probe(self, probe: Probe) -> None:
        ticket = None
        with trio.move_on_after(self._query_timeout):
            try:
                ticket = await self._take_ticket()
                await self._ping(ticket)
            except TransactionError as error:
                probe.error = error
            probe.answered.set()
        if ticket and not ticket.returned.is_set():
            await ticket.returned.wait()
        probe.over = True
