"""Reading a database URL, and turning its options into what each driver takes.

A URL may hold a password, so no error quotes one, or the value of an option, or keeps a cause that
might.
"""

import inspect
import re
import uuid
from dataclasses import dataclass, field
from typing import Any, NoReturn
from urllib.parse import urlencode

import sqlalchemy
from sqlalchemy import URL, exc

from .. import ConfigError
from .._core.extras import needing_extra

# The options that SQLAlchemy reads itself.
SQLALCHEMY_OPTIONS = frozenset({"plugin"})

# libpq's options that asyncpg takes only inside its `dsn` argument, where it reads them as libpq
# does. It sends the last two to the server.
ASYNCPG_DSN_OPTIONS = frozenset(
    {
        "dbname",
        "sslmode",
        "sslcert",
        "sslkey",
        "sslpassword",
        "sslrootcert",
        "sslcrl",
        "sslnegotiation",
        "ssl_min_protocol_version",
        "ssl_max_protocol_version",
        "application_name",
        "options",
    }
)

# libpq's options that asyncpg lacks, with the values that allow what asyncpg does anyway.
ASYNCPG_DEFAULTS = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "client_encoding": ("utf8", "utf-8"),
    "sslcompression": ("0",),
    "sslsni": ("1",),
}


def _unique_statement_name() -> str:
    return f"trioruntime_{uuid.uuid4().hex}"


# In transaction mode, PgBouncer may give each transaction another connection to the server. A
# prepared statement must therefore not be reused, nor share its name with another client's.
PGBOUNCER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "psycopg": {"prepare_threshold": None},
    "asyncpg": {
        "statement_cache_size": 0,
        "prepared_statement_cache_size": 0,
        "prepared_statement_name_func": _unique_statement_name,
    },
}


@dataclass(frozen=True, repr=False)
class Address:
    """A URL that SQLAlchemy accepts, and the driver's arguments that such a URL cannot carry."""

    url: URL
    connect_args: dict[str, Any] = field(default_factory=dict)


def parse_url(subject: str, text: str | URL) -> URL:
    """Raise `ConfigError` if *text* is no URL."""
    try:
        url = sqlalchemy.make_url(text.strip() if isinstance(text, str) else text)
    except (exc.ArgumentError, ValueError):
        url = None
    # An "@" in the host is the rest of a password that was not percent-encoded. If that password
    # also holds a "/", the real host is read as a part of the database's name.
    if (
        url is None
        or "@" in (url.host or "")
        or (url.host and re.search("@.*/", url.database or ""))
    ):
        _refuse_form(subject)
    return url


def parse_address(subject: str, text: str | URL, *, is_async: bool) -> Address:
    """Raise `ConfigError` if *text* is no URL, or has an option that its driver lacks."""
    url = parse_url(subject, text)
    backend, plus, driver = url.drivername.partition("+")
    if backend in ("postgres", "postgresql"):
        # Many hosting services write the scheme as "postgres", but SQLAlchemy does not accept it.
        url = url.set(drivername=f"postgresql{plus}{driver}")
        return _postgres_address(subject, url, driver.removesuffix("_async") or "psycopg")
    if url.drivername == "sqlite" and is_async:
        url = url.set(drivername="sqlite+aiosqlite")
    return Address(url)


def _postgres_address(subject: str, url: URL, driver: str) -> Address:
    # As in libpq, the last value of a repeated option counts.
    options = {name: values[-1] for name, values in url.normalized_query.items()}
    connect_args: dict[str, Any] = {}
    pgbouncer = options.pop("pgbouncer", "false").lower()
    if pgbouncer not in ("true", "false"):
        raise ConfigError(f"{subject}: the URL's option 'pgbouncer' must be true or false")
    if options.get("ssl") == "true":
        # libpq reads this spelling of JDBC's in a URL, but neither driver takes it as an argument.
        del options["ssl"]
        options.setdefault("sslmode", "require")

    with needing_extra("postgres", subject):
        if options and driver == "asyncpg":
            connect_args = _take_asyncpg_arguments(subject, options)
            _refuse_unknown(subject, driver, options, _asyncpg_options())
        elif options and driver == "psycopg":
            _refuse_unknown(subject, driver, options, _psycopg_options())
    if pgbouncer == "true":
        connect_args.update(PGBOUNCER_ARGUMENTS.get(driver, {}))
    # SQLAlchemy reads several hosts from a repeated option, so what is left keeps every value.
    query = {name: url.query.get(name, value) for name, value in options.items()}
    return Address(url.set(query=query), connect_args)


def _take_asyncpg_arguments(subject: str, options: dict[str, str]) -> dict[str, Any]:
    """Remove libpq's options from *options*, and return the arguments that do the same."""
    arguments: dict[str, Any] = {}
    for name, values in ASYNCPG_DEFAULTS.items():
        if options.get(name, "").lower() in values:
            del options[name]
    if "connect_timeout" in options:
        try:
            seconds = int(options.pop("connect_timeout"))
        except ValueError:
            text = f"{subject}: the URL's option 'connect_timeout' must be a whole number"
            raise ConfigError(text) from None
        arguments["timeout"] = seconds if seconds > 0 else None
    if options.get("sslrootcert") == "system":
        # asyncpg would look for a file of that name. `ssl=True` verifies the server against the
        # system's certificates, but makes asyncpg ignore every other option for TLS.
        del options["sslrootcert"]
        mode = options.pop("sslmode", "verify-full")
        if mode != "verify-full" or any(name.startswith("ssl") for name in options):
            raise ConfigError(
                f"{subject}: with asyncpg, the URL's option 'sslrootcert' can name the system's "
                "certificates only beside sslmode=verify-full and no other option for TLS"
            )
        arguments["ssl"] = True
    for_dsn = {name: options.pop(name) for name in sorted(ASYNCPG_DSN_OPTIONS & options.keys())}
    if for_dsn:
        arguments["dsn"] = f"postgresql://?{urlencode(for_dsn)}"
    return arguments


def _asyncpg_options() -> set[str]:
    import asyncpg

    return {*inspect.signature(asyncpg.connect).parameters, "prepared_statement_cache_size"}


def _psycopg_options() -> set[str]:
    import psycopg

    from_libpq = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    return {*from_libpq, *inspect.signature(psycopg.Connection.connect).parameters, "requiressl"}


def _refuse_unknown(subject: str, driver: str, options: dict[str, str], known: set[str]) -> None:
    unknown = sorted(options.keys() - known - SQLALCHEMY_OPTIONS)
    if not unknown:
        return
    # With an "@" among the options, their names may be a part of a password.
    if any("@" in name + value for name, value in options.items()):
        _refuse_form(subject)
    advice = "remove it, or use psycopg" if driver == "asyncpg" else "remove it"
    raise ConfigError(
        f"{subject}: {driver} does not take the URL's option {unknown[0]!r}; {advice}"
    )


def _refuse_form(subject: str) -> NoReturn:
    raise ConfigError(
        f"{subject}: the URL must look like postgresql://user:password@host/name, with any "
        "'@', ':' or '/' in the password percent-encoded"
    )
