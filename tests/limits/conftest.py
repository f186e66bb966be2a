from pathlib import Path

import pytest

from tests.db.conftest import POSTGRES, SQLITE, make_target, mark_other_paths_slow
from tests.outbox.conftest import QUICK_PATHS, empty_url  # noqa: F401
from tests.sqs.conftest import fifo, queue  # noqa: F401

TABLES = [
    f"trioruntime_{name}" for name in ("limits", "limit_keys", "limit_lines", "limit_messages")
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_other_paths_slow(items, Path(__file__).parent, QUICK_PATHS)


def make_empty_target(request, tmp_path, monkeypatch):
    target = make_target(request, tmp_path, monkeypatch)
    target.sql(*(f"DROP TABLE IF EXISTS {table}" for table in TABLES))
    return target


@pytest.fixture(params=POSTGRES + SQLITE)
def every_target(request, tmp_path, monkeypatch):
    """Each path to each database, with none of the limits' tables."""
    return make_empty_target(request, tmp_path, monkeypatch)


@pytest.fixture(params=sorted(QUICK_PATHS))
def target(request, tmp_path, monkeypatch):
    return make_empty_target(request, tmp_path, monkeypatch)


@pytest.fixture(params=["blocking psycopg", "async asyncpg"])
def on_postgres(request, tmp_path, monkeypatch):
    return make_empty_target(request, tmp_path, monkeypatch)
