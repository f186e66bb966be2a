"""Runs the Django worker of docs/handlers.md, as it is printed there, against PostgreSQL."""

import contextlib
import os
import sys
from pathlib import Path

import psycopg
import pytest
import trio

from tests.postgres_server import find_programs, running_postgres
from tests.process.watching import until
from tests.samples.blocks import python_blocks
from trioruntime.local import LocalAws

ROOT = Path(__file__).parent.parent
BLOCKS = python_blocks((ROOT / "docs/handlers.md").read_text())
FILES = {block.file_name: block.source for block in BLOCKS if block.file_name}
MIGRATE = ["-m", "django", "migrate", "--settings", "settings", "--pythonpath", "."]
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
CLIENTS = f"{OTHERS} AND backend_type = 'client backend'"

# More messages than the worker has threads, so that some thread gets a second one.
NAMES = [f"user{number}" for number in range(8)]


@pytest.fixture(scope="module")
def postgres():
    if not find_programs():
        assert not os.environ.get("CI"), "CI needs PostgreSQL"
        pytest.skip("PostgreSQL is not installed")
    with running_postgres() as server:
        yield server


@pytest.fixture
def url(postgres):
    return postgres.url().replace("+psycopg", "")


@pytest.fixture
def database(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection
        connection.execute("DELETE FROM auth_user")


@contextlib.asynccontextmanager
async def running_worker(url, directory, without=None):
    """Yield the worker's queue and its log. The text *without* is first cut from the recipe."""
    assert without is None or any(without in source for source in FILES.values())
    for name, source in FILES.items():
        (directory / name).write_text(source.replace(without, "") if without else source)
    local, log = LocalAws(), directory / "log"
    queue = local.create_queue("signups")
    async with local.serving() as endpoint:
        variables = {"PYTHONPATH": str(ROOT / "src"), "AWS_ENDPOINT_URL": endpoint}
        options = {"cwd": directory, "env": {**os.environ, **variables, "DATABASE_URL": url}}
        await trio.run_process([sys.executable, *MIGRATE], **options)
        with log.open("w") as file:
            command = [sys.executable, "signups.py"]
            process = await trio.lowlevel.open_process(command, stderr=file, **options)
        try:
            yield queue, log
        finally:
            process.kill()
            await process.wait()


def close_connections(database):
    """Close the worker's connections from the server's side, and return how many there were."""
    return len(database.execute(f"SELECT pg_terminate_backend(pid, 10000) {CLIENTS}").fetchall())


@pytest.mark.slow
async def test_no_message_fails_though_the_server_closes_every_connection(url, database, tmp_path):
    async with running_worker(url, tmp_path) as (queue, log):
        for count, name in enumerate([*NAMES, NAMES[0]], 1):
            queue.send(name)
            await queue.wait_for(acked=count)
            assert close_connections(database) >= 1
    assert queue.statistics().received == len(NAMES) + 1
    assert "Error" not in log.read_text()
    rows = database.execute("SELECT username FROM auth_user ORDER BY 1").fetchall()
    assert rows == [(name,) for name in NAMES]


@pytest.mark.slow
@pytest.mark.parametrize("without", ["@fresh_connections()\n", '"CONN_HEALTH_CHECKS": True,'])
async def test_a_closed_connection_fails_a_message_without(without, url, database, tmp_path):
    async with running_worker(url, tmp_path, without) as (queue, log):

        def has_failed():
            return "OperationalError" in log.read_text()

        for count, name in enumerate(NAMES, 1):
            queue.send(name)
            await until(lambda count=count: queue.statistics().acked == count or has_failed())
            close_connections(database)
        assert has_failed()


@pytest.mark.slow
async def test_without_a_maximum_age_no_connection_outlasts_its_message(url, database, tmp_path):
    async with running_worker(url, tmp_path, '"CONN_MAX_AGE": 600,') as (queue, _):
        for name in NAMES:
            queue.send(name)
        await queue.wait_for(acked=len(NAMES))
        # Trio ends an idle thread after 10 seconds, which would also close its connection.
        with trio.fail_after(8):
            await until(lambda: not database.execute(f"SELECT pid {CLIENTS}").fetchall())
