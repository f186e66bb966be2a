import os
import sys

import pytest

from tests.db.paths import Target
from tests.postgres_server import find_programs, running_postgres

POSTGRES = ["blocking psycopg", "async asyncpg", "async psycopg", "thread-loop asyncpg"]
SQLITE = ["blocking pysqlite", "async aiosqlite"]


@pytest.fixture(scope="session")
def postgres():
    if not find_programs():
        assert not os.environ.get("CI"), "CI needs PostgreSQL"
        pytest.skip("PostgreSQL is not installed, so only the SQLite tests run")
    with running_postgres() as server:
        yield server


def make_target(request, tmp_path, monkeypatch):
    path, driver = request.param.split()
    if path == "thread-loop":
        monkeypatch.setitem(sys.modules, "trio_asyncio", None)
    if "sqlite" in driver:
        return Target(path, f"sqlite+{driver}:///{tmp_path}/db", f"sqlite:///{tmp_path}/db")
    postgres = request.getfixturevalue("postgres")
    return Target(path, postgres.url(driver), postgres.url())


@pytest.fixture(params=POSTGRES + SQLITE)
def target(request, tmp_path, monkeypatch):
    """Each path to each database, with an empty table `orders`."""
    return make_target(request, tmp_path, monkeypatch)


@pytest.fixture(params=POSTGRES)
def on_postgres(request, tmp_path, monkeypatch):
    return make_target(request, tmp_path, monkeypatch)
