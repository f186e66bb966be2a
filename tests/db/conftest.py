from pathlib import Path

import pytest

from tests.db.paths import Target
from tests.loops import use_loop

POSTGRES = [
    "blocking psycopg",
    "async asyncpg",
    "async psycopg",
    "thread-loop asyncpg",
    "trio-loop asyncpg",
]
SQLITE = ["blocking pysqlite", "async aiosqlite"]
# These paths cover both database classes on both dialects.
QUICK_PATHS = {"blocking psycopg", "async asyncpg", *SQLITE}


def paths_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {each for each in parameters if isinstance(each, str) and each in POSTGRES + SQLITE}


def mark_other_paths_slow(items, directory, quick_paths):
    """Mark as slow the other paths of each test in *directory* that runs on a quick path."""
    here = [item for item in items if item.path.is_relative_to(directory)]
    covered = {item.function for item in here if paths_of(item) & quick_paths}
    for item in here:
        if item.function in covered and paths_of(item) - quick_paths:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_other_paths_slow(items, Path(__file__).parent, QUICK_PATHS)


def make_target(request, tmp_path, monkeypatch):
    path, driver = request.param.split()
    if path == "trio-loop":
        use_loop(monkeypatch, "trio")
    elif path == "thread-loop":  # This is where a `Database` runs when it is given a bridge.
        monkeypatch.setattr("trioruntime.bridge._loops._can_run_inline", lambda: False)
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
