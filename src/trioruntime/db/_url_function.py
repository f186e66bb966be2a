"""Calling a URL function again for new connections, so that a password can change."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import trio
from sqlalchemy import URL, Dialect, Engine, event

from .. import ConfigError, LifecycleError
from .._core.portal import PortalCall
from ..lowlevel import RepeatedFault, get_logger
from ._drivers import wait_in_greenlet
from ._rds_iam import RdsIam
from ._urls import Address, parse_address

logger = get_logger("trioruntime")

# The seconds for which a URL function's answer is used for new connections.
MAX_AGE = 60

# Failed connects cause at most one call in this many seconds.
RETRY_INTERVAL = 1

# The seconds that a new connection waits for the function, before it uses the last answer.
CALL_TIMEOUT = 5


class UrlCache:
    """The last answer of a URL function. Use it only on Trio's thread."""

    # This exists once `load` has returned.
    address: Address

    def __init__(
        self,
        subject: str,
        fn: Callable[[], Awaitable[str | URL]],
        *,
        is_async: bool,
    ) -> None:
        self._subject = subject
        self._fn = fn
        self._is_async = is_async
        # An IAM token dies with the keys that signed it, so each connection gets its own.
        self._gives_tokens = isinstance(fn, RdsIam)
        self._max_age = 0 if self._gives_tokens else MAX_AGE
        self._lock = trio.Lock()
        self._expires_at = -math.inf
        self._next_retry_at = -math.inf
        self._fault = RepeatedFault(logger)

    async def load(self) -> Address:
        """Call the function for the first time. What it raises passes unchanged."""
        self.address = await self._call()
        return self.address

    async def get(self, failed: Address | None = None) -> Address:
        """Return the address for a new connection, given the one that has just *failed*, if any.

        If the function fails or is slow, this logs that and returns the last answer.
        """
        deadline = trio.current_time() + CALL_TIMEOUT
        with trio.move_on_at(deadline):
            async with self._lock:
                now = trio.current_time()
                # If the address has changed since the failure, another caller has asked already.
                if failed is self.address and now >= self._next_retry_at:
                    self._next_retry_at = now + RETRY_INTERVAL
                    await self._refresh(deadline)
                elif failed is None and now >= self._expires_at:
                    await self._refresh(deadline)
        return self.address

    async def _call(self) -> Address:
        # A call that fails counts too, so that an outage of the secret's store is not made worse.
        self._expires_at = trio.current_time() + self._max_age
        address = parse_address(self._subject, await self._fn(), is_async=self._is_async)
        if self._gives_tokens:
            # The engine keeps its URL, which other code can print or copy.
            arguments = {**address.connect_args, "password": address.url.password}
            return Address(address.url._replace(password=None), arguments)
        return address

    async def _refresh(self, deadline: float) -> None:
        try:
            address = await self._call()
        except trio.Cancelled:
            if trio.current_time() >= deadline:
                self._log_failure(f"took over {CALL_TIMEOUT} s")
            raise
        except Exception as error:
            # The error's text may quote the secret.
            problem = "returned a bad URL" if isinstance(error, ConfigError) else "raised"
            self._log_failure(f"{problem} ({type(error).__name__})")
            return
        if address.url.drivername != self.address.url.drivername:
            self._log_failure("returned a URL for another driver")
            return
        self.address = address

    def _log_failure(self, problem: str) -> None:
        text = "%s: the URL function %s, so its last answer is used"
        self._fault.warning(text, self._subject, problem)


class Reconnector:
    """Makes each new connection of *engine* with the address that *cache* gives at that time.

    Args:
        fixed: The names in the user's `connect_args`, which take precedence over any URL.
    """

    def __init__(self, cache: UrlCache, engine: Engine, fixed: Collection[str]) -> None:
        self._cache = cache
        self._fixed = fixed
        self._token = trio.lowlevel.current_trio_token()
        self._context = contextvars.copy_context()
        self._nursery: trio.Nursery | None = None
        _, self._first_arguments = _driver_arguments(engine.dialect, cache.address)
        event.listen(engine, "do_connect", self._connect)

    @contextmanager
    def calling_in(self, nursery: trio.Nursery) -> Iterator[None]:
        """Within the block, the function runs in *nursery*. Outside it, the last answer is used."""
        self._nursery = nursery
        try:
            yield
        finally:
            self._nursery = None

    # The methods below run where SQLAlchemy connects: in a thread, or in a greenlet on asyncio.

    def _connect(self, dialect: Dialect, _record: object, _args: object, given: Any) -> Any:
        address = self._wait_for_address(dialect, failed=None)
        try:
            return self._connect_to(dialect, address, given)
        except Exception:
            # psycopg gives no code for a wrong password, so any failure may be one.
            newer = self._wait_for_address(dialect, failed=address)
            if newer == address:
                raise
        return self._connect_to(dialect, newer, given)

    def _wait_for_address(self, dialect: Dialect, failed: Address | None) -> Address:
        if nursery := self._nursery:
            get = partial(self._cache.get, failed)
            call = PortalCall(self._token, get, "closed", nursery=nursery, context=self._context)
            # A lookup goes on if its caller is cancelled, since its answer serves the next caller.
            with suppress(LifecycleError):
                if dialect.is_async:
                    return wait_in_greenlet(asyncio.wrap_future(call.start()))
                # The lookup has its own timeout. This one is for a Trio that is blocked.
                return call.start().result(2 * CALL_TIMEOUT)
        return self._cache.address

    def _connect_to(self, dialect: Dialect, address: Address, given: dict[str, Any]) -> Any:
        """Connect with the arguments *given*, but with *address* in place of the first one."""
        args, from_url = _driver_arguments(dialect, address)
        kept = {
            name: value
            for name, value in given.items()
            if name in self._fixed or name not in self._first_arguments
        }
        return dialect.connect(*args, **{**from_url, **kept})


def _driver_arguments(dialect: Dialect, address: Address) -> tuple[list[Any], dict[str, Any]]:
    args, keywords = dialect.create_connect_args(address.url.difference_update_query(["plugin"]))
    return list(args), {**keywords, **address.connect_args}
