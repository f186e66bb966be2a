import math
import os
import traceback

import pytest
import trio
from sqlalchemy import text

from tests.db.paths import transact
from tests.postgres_server import PASSWORD, find_pgbouncer
from trioruntime import ConfigError, StartError
from trioruntime.db import BlockingDatabase, Database
from trioruntime.db._url_function import CALL_TIMEOUT, MAX_AGE, RETRY_INTERVAL, UrlCache


async def scalar(db, sql):
    return await transact(db, lambda connection: connection.scalar(text(sql)))


async def test_libpqs_options_take_effect(on_postgres):
    options = (
        "sslmode=prefer&connect_timeout=20&application_name=my+shop&channel_binding=prefer"
        "&options=-c%20work_mem%3D7MB&target_session_attrs=read-write&client_encoding=UTF8"
    )
    async with on_postgres.kind(f"{on_postgres.url}?{options}").running() as db:
        assert await scalar(db, "SHOW application_name") == "my shop"
        assert await scalar(db, "SHOW work_mem") == "7MB"


@pytest.mark.parametrize(
    ("option", "says"),
    [
        # This server has no TLS, so an option that demands it must make the connect fail.
        ("sslmode=require", "TLS could not be set up"),
        ("ssl=true", "TLS could not be set up"),
        ("sslrootcert=system&sslmode=verify-full", "TLS could not be set up"),
        ("sslmode=always", "the option sslmode has a bad value"),
    ],
)
async def test_an_option_that_cannot_be_met_fails_the_start(on_postgres, option, says):
    with pytest.raises(StartError, match=says):
        await on_postgres.kind(f"{on_postgres.url}?{option}").serve()


@pytest.mark.parametrize("kind", [Database, BlockingDatabase])
@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgres+psycopg"])
async def test_either_scheme_works_on_either_kind(postgres, kind, scheme):
    async with kind(postgres.url().replace("postgresql+psycopg", scheme)).running() as db:
        assert await scalar(db, "SELECT 7") == 7


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("postgresql+asyncpg://u:SECRET@127.0.0.1/d?keepalives=1", "option 'keepalives'"),
        ("postgresql+asyncpg://u:SECRET@127.0.0.1/d?channel_binding=require", "'channel_binding'"),
        ("postgresql+asyncpg://u@127.0.0.1/d?connect_timeout=SECRET", "'connect_timeout'"),
        ("postgresql+asyncpg://u@127.0.0.1/d?sslrootcert=system&sslkey=SECRET", "'sslrootcert'"),
        ("postgresql://u@127.0.0.1/d?pasword=SECRET", "option 'pasword'"),
        ("postgresql://u@127.0.0.1/d?pgbouncer=SECRET", "true or false"),
        ("postgresql://u@/d?host=127.0.0.1&port=SECRET", "refused the URL"),
        ("postgresql://u:a@b?SECRET=c@127.0.0.1/d", "percent-encoded"),
        ("postgresql://u:a@SECRET/c@127.0.0.1/d", "percent-encoded"),
        ("postgresql://u:SECRET/d", "must look like"),
        ("sqlite://u:p@SECRET/d", "refused the URL"),
        ("sqlite:///d?timeout=SECRET", "refused the URL"),
    ],
)
@pytest.mark.parametrize("engine_options", [None, {"echo": False}])
def test_a_bad_url_is_explained_and_not_quoted(url, says, engine_options):
    with pytest.raises(ConfigError, match=says) as raised:
        Database(url.replace("SECRET", PASSWORD), engine_options=engine_options)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


async def test_one_option_makes_transactions_work_behind_pgbouncer(on_postgres, postgres):
    async def work():
        for _ in range(25):
            assert await scalar(db, "SELECT count(*) FROM orders") == 0

    if not find_pgbouncer():
        assert not os.environ.get("CI"), "CI needs PgBouncer"
        pytest.skip("PgBouncer is not installed")
    with postgres.pgbouncer() as port:
        url = on_postgres.url.replace(f":{postgres.port}", f":{port}") + "?pgbouncer=true"
        async with on_postgres.kind(url).running() as db, trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(work)


@pytest.mark.parametrize("user", ["first", "second"])
async def test_a_new_password_or_user_is_fetched_when_a_connect_fails(on_postgres, user, caplog):
    async def get_url():
        calls.append(login)
        return on_postgres.url.replace(f"tests:{PASSWORD}", login)

    on_postgres.sql(
        "DROP ROLE IF EXISTS first, second",
        "CREATE ROLE first LOGIN PASSWORD 'old-secret'",
        "CREATE ROLE second LOGIN PASSWORD 'new-secret'",
    )
    calls, login = [], "first:old-secret"
    async with on_postgres.kind(get_url).running() as db:
        await db._dispose()
        assert (await scalar(db, "SELECT current_user"), len(calls)) == ("first", 1)
        on_postgres.sql("ALTER ROLE first PASSWORD 'new-secret'")
        login = f"{user}:new-secret"
        await db._dispose()
        assert (await scalar(db, "SELECT current_user"), len(calls)) == (user, 2)
    assert "secret" not in caplog.text


async def test_an_old_answer_is_replaced_before_a_new_connection(on_postgres, monkeypatch):
    async def get_url():
        return f"{on_postgres.url}?application_name=call{next(numbers)}"

    numbers = iter(range(100))
    monkeypatch.setattr("trioruntime.db._url_function.MAX_AGE", 0)
    async with on_postgres.kind(get_url).running() as db:
        for expected in "call0", "call1", "call2":
            assert await scalar(db, "SHOW application_name") == expected
            assert await scalar(db, "SHOW application_name") == expected
            await db._dispose()


async def test_the_function_is_called_once_a_minute_or_a_second(autojump_clock):
    async def get_url():
        calls.append(trio.current_time())
        await trio.lowlevel.checkpoint()
        return "sqlite://"

    calls = []
    cache = UrlCache("db", get_url, is_async=False)
    await cache.load()
    for wait, fails in (MAX_AGE - 1, 0), (1, 0), (2, 1), (0, 1), (RETRY_INTERVAL, 1):
        await trio.sleep(wait)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(cache.get, cache.address if fails else None)
    assert calls == [0, MAX_AGE, MAX_AGE + 2, MAX_AGE + 2 + RETRY_INTERVAL]


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (KeyError(PASSWORD), "raised (KeyError)"),
        (PASSWORD, "returned a bad URL"),
        ("postgresql://127.0.0.1/d", "returned a URL for another driver"),
        (math.inf, f"took over {CALL_TIMEOUT} s"),
    ],
)
async def test_the_last_answer_outlasts_a_failing_function(autojump_clock, caplog, answer, says):
    async def get_url():
        current = answers.pop()
        if isinstance(current, Exception):
            raise current
        return await trio.sleep(current) if current is math.inf else current

    answers = [answer, "sqlite://"]
    cache = UrlCache("db", get_url, is_async=False)
    first = await cache.load()
    assert await cache.get(failed=first) is first
    assert says in caplog.text
    assert PASSWORD not in caplog.text
