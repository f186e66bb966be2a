"""The outbox is tested on each path to each database, with the fixtures of the database's tests."""

import uuid
from pathlib import Path

import psycopg
import pytest

from tests.db.conftest import POSTGRES, SQLITE, make_target, mark_other_paths_slow

TABLES = ["trioruntime_outbox", "trioruntime_outbox_schedules", "trioruntime_inbox"]
# These two paths cover both dialects and both database classes.
QUICK_PATHS = {"blocking psycopg", "async aiosqlite"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_other_paths_slow(items, Path(__file__).parent, QUICK_PATHS)


def make_empty_target(request, tmp_path, monkeypatch):
    target = make_target(request, tmp_path, monkeypatch)
    target.sql(*(f"DROP TABLE IF EXISTS {table}" for table in TABLES))
    return target


@pytest.fixture(params=POSTGRES + SQLITE)
def target(request, tmp_path, monkeypatch):
    """Each path to each database, with an empty table `orders` and none of the default tables."""
    return make_empty_target(request, tmp_path, monkeypatch)


@pytest.fixture(params=POSTGRES)
def on_postgres(request, tmp_path, monkeypatch):
    return make_empty_target(request, tmp_path, monkeypatch)


@pytest.fixture(params=["postgresql", "sqlite"])
def empty_url(request, tmp_path):
    """The URL, for a blocking driver, of a new database that has no table at all."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/db"
    url, name = request.getfixturevalue("postgres").url(), f"empty_{uuid.uuid4().hex}"
    with psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url.rpartition('/')[0]}/{name}"
