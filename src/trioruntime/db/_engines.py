"""From a URL to an engine, and what its pool allows. No URL appears in an error."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy
from sqlalchemy import URL, Engine, exc, pool

from .._core.errors import ConfigError
from .._core.extras import needing_extra

DEFAULT_WAIT = 30  # For a connection, as in SQLAlchemy's own pool.


def make_engine(
    subject: str, url: str | URL, options: Mapping[str, Any], *, is_async: bool
) -> Engine:
    """Return an engine that has not connected yet: for an async one, its `sync_engine`."""
    url = _parse(subject, url, is_async)
    try:
        options = {"hide_parameters": True, **_with_memory_shared(url, options)}
        with needing_extra("sqlite" if url.get_backend_name() == "sqlite" else "postgres", subject):
            if is_async:
                from sqlalchemy.ext.asyncio import create_async_engine

                return create_async_engine(url, **options).sync_engine
            engine = sqlalchemy.create_engine(url, **options)
    except TypeError as error:
        raise ConfigError(f"{subject}: engine_options were refused: {error}") from None
    except exc.NoSuchModuleError:
        raise ConfigError(f"{subject}: SQLAlchemy has no dialect {url.drivername!r}") from None
    except exc.InvalidRequestError:
        raise ConfigError(f"{subject}: {url.drivername} blocks; use BlockingDatabase") from None
    if engine.dialect.is_async:
        raise ConfigError(f"{subject}: {url.drivername} is an async driver; use Database")
    return engine


def pool_size(engine: Engine) -> int | None:
    """Return how many connections the pool keeps, if it has such a number."""
    if isinstance(engine.pool, pool.StaticPool):
        return 1
    if isinstance(engine.pool, pool.QueuePool):
        return engine.pool.size() or None  # 0 is no limit.
    return None


def pool_wait(engine: Engine) -> float:
    return engine.pool.timeout() if isinstance(engine.pool, pool.QueuePool) else DEFAULT_WAIT


def _parse(subject: str, text: str | URL, is_async: bool) -> URL:
    try:
        url = sqlalchemy.make_url(text.strip() if isinstance(text, str) else text)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise ConfigError(
            f"{subject}: the URL must look like postgresql://user:password@host/name, with any "
            "'@', ':' or '/' in the password percent-encoded"
        )
    known = {"postgres": "postgresql", "sqlite": "sqlite+aiosqlite" if is_async else "sqlite"}
    return url.set(drivername=known.get(url.drivername, url.drivername))


def _with_memory_shared(url: URL, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """An in-memory SQLite database lives in one connection, which every thread must share."""
    if url.get_backend_name() != "sqlite" or url.database not in (None, "", ":memory:"):
        return options
    connect_args = {"check_same_thread": False, **options.get("connect_args", {})}
    return {"poolclass": pool.StaticPool, **options, "connect_args": connect_args}
