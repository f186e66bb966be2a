"""The migrations and the commands, in real processes."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import django
import httpx
import pytest
import sqlalchemy

from tests.django.projects import options_for, python, settings_for
from tests.outbox.conftest import empty_url  # noqa: F401
from trioruntime.limits._tables import define_tables
from trioruntime.outbox._tables import inbox_table, outbox_table, schedules_table

pytestmark = pytest.mark.slow

RUN = ["-P", "-c", "from trioruntime.cli import main; main()", "run"]
LOCAL = ["--local", "--port", "0"]
ADD_SHIPMENT = """
from django.db import connection, transaction
from shop.service import outbox, shipments
with transaction.atomic():
    outbox.add(connection, shipments, "a")
"""


@pytest.fixture
def engine(empty_url):  # noqa: F811
    return sqlalchemy.create_engine(empty_url, poolclass=sqlalchemy.NullPool)


@pytest.fixture
def database(engine):
    return settings_for(engine.url)


@pytest.fixture
def metadata():
    metadata = sqlalchemy.MetaData()
    schedules_table(metadata, outbox_table(metadata, "trioruntime_outbox").name)
    inbox_table(metadata, "trioruntime_inbox")
    define_tables(metadata)
    return metadata


def column(engine, query):
    with engine.begin() as connection:
        return sorted(connection.scalars(sqlalchemy.text(query)))


def definitions(engine, metadata):
    if engine.name == "sqlite":
        found = column(engine, "SELECT coalesce(sql, name) FROM sqlite_master")
        return [" ".join(each.split()) for each in found if "trioruntime_" in each]
    inspector = sqlalchemy.inspect(engine)
    parts = inspector.get_columns, inspector.get_pk_constraint, inspector.get_indexes
    return [repr(part(name)) for name in metadata.tables for part in parts]


@contextmanager
def running(database, *arguments, **options):
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, **options_for(database), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_migrations_make_the_stored_format(engine, database, metadata):
    metadata.create_all(engine)
    expected = definitions(engine, metadata)
    metadata.drop_all(engine)
    python(database, "manage.py", "migrate")
    assert definitions(engine, metadata) == expected != []
    python(database, "manage.py", "makemigrations", "--check", "--dry-run", "trioruntime")


def test_the_migrations_adopt_tables_and_their_reverse_drops_no_row(engine, database, metadata):
    metadata.create_all(engine)
    time = "0" if engine.name == "sqlite" else "now()"
    column(engine, f"INSERT INTO trioruntime_inbox VALUES ('c', 'k', {time}) RETURNING key")
    python(database, "manage.py", "migrate")
    python(database, "manage.py", "migrate", "trioruntime", "zero")
    assert column(engine, "SELECT key FROM trioruntime_inbox") == ["k"]
    assert not sqlalchemy.inspect(engine).has_table("trioruntime_outbox")


def test_a_missing_migration_fails_the_start_and_says_what_to_run(database):
    output = python(database, *RUN, "shop.service:create_worker", *LOCAL, status=2)
    assert "python manage.py migrate" in output


def test_a_view_under_gunicorn_adds_what_a_worker_handles(engine, database):
    python(database, "manage.py", "migrate")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        application = "django.core.wsgi:get_wsgi_application()"
        gunicorn = ["-m", "gunicorn", "--preload", "--no-control-socket", application]
        gunicorn += ["--bind", f"fd://{descriptor}"]
        with running(database, *gunicorn, pass_fds=[descriptor]):
            for name in ("a", "undone", "b"):
                httpx.get(f"{url}/{name}", timeout=60).raise_for_status()
    python(database, *RUN, "shop.service:create_worker", *LOCAL)
    assert column(engine, "SELECT name FROM shop_order") == ["shipped a", "shipped b"]


@pytest.mark.parametrize("empty_url", ["sqlite"], indirect=True)
def test_a_pool_worker_sets_django_up(engine, database):
    python(database, "manage.py", "migrate")
    python(database, "manage.py", "trioruntime", "shop.service:create_pool")
    assert column(engine, "SELECT name FROM shop_order") == ["shipped in a pool"]


@pytest.mark.parametrize("empty_url", ["sqlite"], indirect=True)
def test_the_command_takes_workers_and_reload(engine, database):
    python(database, "manage.py", "migrate")
    python(database, "manage.py", "shell", "-c", ADD_SHIPMENT)
    flags = [*LOCAL, "--workers", "2", "--reload"]
    output = python(database, "manage.py", "trioruntime", "shop.service:create_worker", *flags)
    assert column(engine, "SELECT name FROM shop_order") == ["shipped a"]
    assert "[worker-1 " in output
    assert "[worker-2 " in output


@pytest.mark.skipif(django.VERSION < (6, 0), reason="django.tasks needs Django 6")
def test_the_command_runs_tasks_without_aws(engine, database):
    python(database, "manage.py", "migrate")
    python(database, "manage.py", "shell", "-c", "from shop.tasks import *; place.enqueue('a')")
    with running(database, "manage.py", "trioruntime", *LOCAL, "--log-format", "json") as worker:
        line = next((line for line in worker.stdout if "state=SUCCESSFUL" in line), "")
        assert line.startswith("{")
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
    assert column(engine, "SELECT name FROM shop_order") == ["a"]


@pytest.mark.skipif(django.VERSION < (6, 0), reason="django.tasks needs Django 6")
@pytest.mark.parametrize("empty_url", ["sqlite"], indirect=True)
def test_tasks_run_under_the_described_policy(database, tmp_path):
    describe = [*RUN[:-1], "describe", "trioruntime.django:create_app", "--format", "iam"]
    policy = tmp_path / "policy.json"
    policy.write_text(python(database, *describe).partition("Note:")[0])
    python(database, "manage.py", "migrate")
    python(database, "manage.py", "shell", "-c", "from shop.tasks import *; fail_once.enqueue()")
    with running(database, "manage.py", "trioruntime", *LOCAL, "--policy", policy) as worker:
        lines = (line for line in worker.stdout if "state=SUCCESSFUL" in line or "denied" in line)
        assert "state=SUCCESSFUL" in next(lines, "")
        worker.send_signal(signal.SIGTERM)
        assert "denied" not in worker.stdout.read()


@pytest.mark.skipif(django.VERSION < (6, 0), reason="django.tasks needs Django 6")
@pytest.mark.parametrize("empty_url", ["sqlite"], indirect=True)
def test_tasks_need_every_action_of_the_described_policy(database):
    python(database, "manage.py", "migrate")
    output = python(database, "least_policy.py", PYTHONPATH=str(Path(__file__).parents[2]))
    assert output.count("is needed") == 6


@pytest.mark.skipif(django.VERSION >= (6, 0), reason="this is about Django 5.2")
def test_the_command_says_that_tasks_need_django_6():
    assert "needs Django 6" in python({}, "manage.py", "trioruntime", status=2)


def test_a_database_in_the_memory_of_one_connection_is_refused():
    assert "the path of a file" in python({}, *RUN, "shop.service:create_worker", *LOCAL, status=2)
