"""`trioruntime outbox`, on tables that the tests fill themselves."""

import json
import subprocess
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from sqlalchemy import MetaData, create_engine

from tests.cli.test_queue_commands import PROGRAM
from tests.postgres_server import PASSWORD, free_port
from trioruntime._sql.clock import as_time
from trioruntime.cli import main
from trioruntime.outbox._tables import lane_of, outbox_table

WRITTEN = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
BODY = "card 4111"


class Store:
    def __init__(self, url, blocking_url):
        self.url = url
        self.engine = create_engine(blocking_url)
        self.table = outbox_table(MetaData(), "trioruntime_outbox")
        self.table.drop(self.engine, checkfirst=True)
        self.table.create(self.engine)

    def add(self, *, due_in=None, group=None, **values):
        """Add a row, which is parked unless it is given *due_in* seconds."""
        due_at = None if due_in is None else as_time(datetime.now(UTC) + timedelta(seconds=due_in))
        insert = self.table.insert().values(
            event_id=uuid.UUID(int=1),
            destination="orders",
            group_id=group,
            lane=group and lane_of("orders", group),
            body=BODY,
            attributes="{}",
            due_at=due_at,
            created_at=as_time(WRITTEN),
            **values,
        )
        with self.engine.begin() as connection:
            connection.execute(insert)

    def run(self, *arguments):
        return invoke(*arguments, env={"DATABASE_URL": self.url})

    def listed(self, key, *arguments):
        lines = self.run("list", "--json", *arguments).stdout.splitlines()
        return [json.loads(line)[key] for line in lines]


def invoke(*arguments, env=None):
    environment = {"DATABASE_URL": None, **(env or {})}
    return CliRunner().invoke(main, ["outbox", *arguments], env=environment, catch_exceptions=False)


@pytest.fixture(params=["psycopg", "asyncpg", "pysqlite", "aiosqlite"])
def store(request, tmp_path):
    if "sqlite" in request.param:
        store = Store(f"sqlite+{request.param}:///{tmp_path}/db", f"sqlite:///{tmp_path}/db")
    else:
        postgres = request.getfixturevalue("postgres")
        store = Store(postgres.url(request.param), postgres.url())
    yield store
    store.engine.dispose()


on_sqlite = pytest.mark.parametrize("store", ["pysqlite"], indirect=True)


def test_list_shows_parked_rows_and_what_waits_behind_them(store):
    store.add(group="a", attempts=1, last_error="too\x1b[2J\nlong")
    for group in "aab":
        store.add(group=group, due_in=-5)
    store.add(attempts=2)
    assert store.run("list").stdout.splitlines() == [
        "id  state   destination  group  behind  attempts  written (UTC)",
        "1   parked  orders       a      2       1         2026-01-02 03:04:05",
        r"    error: too\x1b[2J\nlong",
        "5   parked  orders       -      -       2         2026-01-02 03:04:05",
    ]


def test_list_all_tells_each_state(store):
    store.add()
    store.add(due_in=-5)
    store.add(due_in=60, lease=uuid.uuid4(), attempts=1)
    store.add(due_in=60, last_error="throttled", attempts=1)
    store.add(due_in=60)
    assert store.listed("state", "--all") == ["parked", "due", "sending", "retrying", "delayed"]
    assert store.listed("created_at") == ["2026-01-02T03:04:05+00:00"]


@on_sqlite
@pytest.mark.parametrize("form", [(), ("--json",)])
def test_a_body_is_shown_only_when_asked_for(store, form):
    store.add()
    assert BODY not in store.run("list", *form).output
    assert BODY in store.run("list", "--bodies", *form).output


@on_sqlite
def test_a_list_and_a_count_that_were_cut_short_say_so(store, monkeypatch):
    monkeypatch.setattr("trioruntime.outbox._admin.MAX_BEHIND", 2)
    monkeypatch.setattr("trioruntime.cli._outbox.MAX_BEHIND", 2)
    for _ in range(4):
        store.add(group="a")
    result = store.run("list", "--limit", "1")
    assert len(result.stdout.splitlines()) == 2
    assert " 2+ " in result.stdout
    assert "more than 1 row" in result.stderr
    assert not store.run("list", "--limit", "4").stderr


def test_retry_makes_only_the_named_parked_rows_due(store):
    store.add(attempts=3, last_error="too long")
    store.add(attempts=3, last_error="too long")
    store.add(due_in=60)
    result = store.run("retry", "1", "3", "9", "--json")
    assert json.loads(result.stdout) == {"retried": [1], "not_parked": [3, 9]}
    assert (result.exit_code, result.stderr) == (1, "Error: no parked row has the ID 3, 9\n")
    assert store.listed("state", "--all") == ["due", "parked", "delayed"]
    assert store.listed("attempts", "--all") == [0, 3, 0]
    assert store.listed("last_error", "--all") == [None, "too long", None]


def test_discard_never_deletes_a_row_that_is_not_parked(store):
    for due_in in (None, -5, None, None):
        store.add(due_in=due_in)
    assert store.run("discard", "1", "2").exit_code == 1
    assert store.listed("id", "--all") == [2, 3, 4]
    assert store.run("discard", "--all").stdout == "Discarded 2 rows.\n"
    assert store.listed("id", "--all") == [2]
    assert store.run("list").stdout == "No row is parked.\n"


@on_sqlite
@pytest.mark.parametrize("arguments", ["discard", "retry 1 --all", f"discard {2**63}"])
def test_a_change_needs_either_ids_or_all(store, arguments):
    store.add()
    assert store.run(*arguments.split()).exit_code == 2
    assert store.listed("id") == [1]


def test_a_table_that_is_missing_or_is_no_outbox_is_refused(store):
    with store.engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE IF EXISTS invoices")
        connection.exec_driver_sql("CREATE TABLE invoices (id int, due_at date)")
        connection.exec_driver_sql("INSERT INTO invoices (id) VALUES (1)")
    assert "no table 'nothing'" in store.run("list", "--table", "nothing").stderr
    result = store.run("discard", "--all", "--table", "invoices")
    assert (result.exit_code, "is not an outbox" in result.stderr) == (2, True)
    with store.engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT id FROM invoices").all() == [(1,)]


@pytest.mark.parametrize("store", ["psycopg"], indirect=True)
def test_a_table_may_be_in_another_schema(store):
    store.add()
    with store.engine.begin() as connection:
        connection.exec_driver_sql('CREATE SCHEMA "My Shop"')
        connection.exec_driver_sql('ALTER TABLE trioruntime_outbox SET SCHEMA "My Shop"')
    assert store.listed("id", "--table", "My Shop.trioruntime_outbox") == [1]


def test_a_mistyped_sqlite_path_makes_no_file(tmp_path):
    result = invoke("list", "--database", f"sqlite:///{tmp_path}/typo.db")
    assert (result.exit_code, "no such SQLite file" in result.stderr) == (2, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "status", "says"),
    [
        ("postgresql://tests:{secret}x@127.0.0.1:{port}/postgres", 1, "password was refused"),
        ("postgresql+asyncpg://tests:{secret}@127.0.0.1:{closed}/postgres", 1, "was refused"),
        ("postgresql://tests:a@{secret}@127.0.0.1:{port}/postgres", 2, "percent-encoded"),
        ("mysql://tests:{secret}@127.0.0.1:{closed}/shop", 2, "PostgreSQL and SQLite"),
        ("{secret}", 2, "must look like"),
    ],
)
def test_a_bad_url_gets_one_line_without_its_password(postgres, url, status, says):
    url = url.format(secret=PASSWORD, port=postgres.port, closed=free_port())
    command = [PROGRAM, "outbox", "list", "--database", url]
    result = subprocess.run(command, capture_output=True, text=True)
    assert PASSWORD not in result.stdout + result.stderr
    [line] = result.stderr.splitlines()
    assert says in line
    assert result.returncode == status
