"""Making an engine from an address, and reading the limits of its pool.

A URL may hold a password, so no error quotes one or keeps a cause that might.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy
from sqlalchemy import URL, Engine, exc, pool

from .. import ConfigError
from .._core.extras import needing_extra
from ._urls import Address

# The seconds that a caller waits for a free connection, if the pool has no timeout of its own. It
# is the default of SQLAlchemy's `QueuePool`.
DEFAULT_POOL_TIMEOUT = 30


def make_engine(
    subject: str, address: Address, options: Mapping[str, Any], *, is_async: bool
) -> Engine:
    """Return an engine that has not connected yet. For an async one, return its `sync_engine`."""
    driver = address.url.drivername
    try:
        engine = _create_engine(subject, address, options, is_async)
    except ConfigError:
        raise
    except exc.NoSuchModuleError:
        raise ConfigError(f"{subject}: SQLAlchemy has no dialect {driver!r}") from None
    except exc.InvalidRequestError:
        raise ConfigError(f"{subject}: {driver} blocks; use BlockingDatabase") from None
    except (TypeError, ValueError, exc.ArgumentError) as error:
        # The error's text may quote the URL, so it is shown only if the URL is not at fault.
        if options and _accepts_url(subject, address, is_async):
            raise ConfigError(f"{subject}: engine_options were refused: {error}") from None
        text = f"{subject}: {driver} refused the URL; check its host, its port and its options"
        raise ConfigError(text) from None
    if engine.dialect.is_async and not is_async:
        raise ConfigError(f"{subject}: {driver} is an async driver; use Database")
    return engine


def spare_engine(engine: Engine) -> Engine:
    """Return an engine that connects as *engine* does, with an empty pool of its own."""
    options = dict(engine.get_execution_options())
    options.pop("isolation_level", None)
    return Engine(
        engine.pool.recreate(),
        engine.dialect,
        engine.url,
        hide_parameters=True,
        execution_options=options,
    )


def has_one_connection(engine: Engine) -> bool:
    """Say whether another connection might reach another database, as for SQLite in memory."""
    return isinstance(engine.pool, pool.StaticPool | pool.SingletonThreadPool)


def pool_size(engine: Engine) -> int | None:
    """Return how many connections the pool keeps, if it has such a number."""
    if isinstance(engine.pool, pool.StaticPool):
        return 1
    if isinstance(engine.pool, pool.QueuePool):
        return engine.pool.size() or None  # A size of 0 means that there is no limit.
    return None


def pool_timeout(engine: Engine) -> float:
    """Return how many seconds a caller may wait for a free connection."""
    if isinstance(engine.pool, pool.QueuePool):
        return engine.pool.timeout()
    return DEFAULT_POOL_TIMEOUT


def _create_engine(
    subject: str, address: Address, options: Mapping[str, Any], is_async: bool
) -> Engine:
    url = address.url
    # `hide_parameters` keeps the values of a statement out of SQLAlchemy's errors and logs.
    options = {"hide_parameters": True, **with_memory_shared(url, options)}
    if address.connect_args:
        options["connect_args"] = {**address.connect_args, **options.get("connect_args", {})}
    extra = "sqlite" if url.get_backend_name() == "sqlite" else "postgres"
    with needing_extra(extra, subject):
        if is_async:
            from sqlalchemy.ext.asyncio import create_async_engine

            return create_async_engine(url, **options).sync_engine
        return sqlalchemy.create_engine(url, **options)


def _accepts_url(subject: str, address: Address, is_async: bool) -> bool:
    try:
        _create_engine(subject, address, {}, is_async)
    except (TypeError, ValueError, exc.ArgumentError):
        return False
    return True


def with_memory_shared(url: URL, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return *options*, with those added that an in-memory SQLite database needs.

    Such a database exists only within one connection, so every thread must share that connection.
    """
    if url.get_backend_name() != "sqlite" or url.database not in (None, "", ":memory:"):
        return options
    connect_args = {"check_same_thread": False, **options.get("connect_args", {})}
    return {"poolclass": pool.StaticPool, **options, "connect_args": connect_args}
