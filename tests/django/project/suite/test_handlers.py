import contextlib
import os
import threading
import traceback

import pytest
import trio
from django.db import DatabaseError, IntegrityError, close_old_connections, connection, transaction
from looking import bodies, names, until
from shop.models import Order

from trioruntime import App, ConfigError, Stage, Status
from trioruntime.django import DjangoDatabase
from trioruntime.django.models import InboxRow
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer, DeadLetter

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def orders(local_aws):
    return local_aws.create_queue("orders")


@pytest.fixture
def dead(local_aws):
    return local_aws.create_queue("dead")


@pytest.fixture(params=["wrap", "once"])
def kind(request):
    return request.param


def create_app(handler, kind, **options):
    """Return an App in which a message has one try."""
    db = DjangoDatabase()
    inbox = Inbox(db)
    adapted = {"wrap": db.wrap, "once": inbox.once, "as it is": lambda fn: fn}[kind](handler)
    options = {"dead_letter": DeadLetter("dead", max_receives=1), "finish_polls": False, **options}
    return App(db, inbox, Consumer("orders", adapted, **options))


async def handle(orders, handler, kind, **options):
    orders.send("a")
    async with create_app(handler, kind, **options).running():
        await until(lambda: not bodies(orders))


def place(name: str):
    Order.objects.create(name=name)


async def test_each_event_takes_effect_once(orders, dead, start, observations):
    for number in range(20):
        for _ in range(2):
            orders.send(f"{number:02}", attributes={"trioruntime.event_id": str(number)})
    await start(create_app(place, "once"))
    await until(lambda: not bodies(orders))
    assert names() == [f"{number:02}" for number in range(20)]
    assert (observations.total(Stage.DUPLICATE), bodies(dead)) == (20, [])


async def test_an_error_rolls_back_the_record_and_shows_no_row(orders, dead):
    errors = []

    def twice(_):
        for _ in range(2):
            place("SECRET".lower())

    async def catch(message, call_next):
        try:
            await call_next(message)
        except IntegrityError as error:
            errors.append("".join(traceback.format_exception(error)))
            raise

    await handle(orders, twice, "once", middleware=[catch])
    assert (names(), InboxRow.objects.count(), bodies(dead)) == ([], 0, ["a"])
    assert "shop_order" in errors[0] and "secret" not in errors[0]


@transaction.atomic
def catches_inside(name: str):
    place(name)
    with contextlib.suppress(IntegrityError):
        place(name)


@transaction.atomic
def catches_in_an_inner_block(name: str):
    catches_inside(name)


@transaction.atomic
def catches_a_bad_value(name: str):
    place(name)
    with contextlib.suppress(ValueError):
        Order(id="no number", name="b").save()


def catches_while_it_handles_another_error(name: str):
    try:
        raise KeyError
    except KeyError:
        catches_inside(name)


@pytest.mark.parametrize(
    "fn",
    [
        catches_inside,
        catches_while_it_handles_another_error,
        catches_in_an_inner_block,
        catches_a_bad_value,
    ],
)
async def test_a_silent_rollback_fails_the_message(orders, dead, kind, fn, caplog):
    await handle(orders, fn, kind)
    assert (names(), InboxRow.objects.count(), bodies(dead)) == ([], 0, ["a"])
    assert "though the handler raised nothing" in caplog.text


async def test_a_silent_rollback_of_the_inbox_own_block_fails_the_message(orders, dead):
    await handle(orders, catches_inside.__wrapped__, "once")
    assert (names(), InboxRow.objects.count(), bodies(dead)) == ([], 0, ["a"])


async def test_a_caught_error_of_raw_sql_fails_the_message(postgres, orders, dead, kind):
    def catches(name: str):
        place(name)
        with connection.cursor() as cursor, contextlib.suppress(DatabaseError):
            cursor.execute("SELECT 1 / 0")

    await handle(orders, transaction.atomic(catches) if kind == "wrap" else catches, kind)
    assert (names(), bodies(dead)) == ([], ["a"])


async def test_a_connection_that_is_closed_in_a_block_fails_the_message(
    postgres, orders, dead, kind
):
    @transaction.atomic
    def closes(name: str):
        place(name)
        close_old_connections()

    await handle(orders, closes, kind)
    assert (names(), bodies(dead)) == ([], ["a"])


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
async def test_a_silent_rollback_on_another_database_fails_the_message(orders, dead, kind, caplog):
    def catches(name: str):
        with transaction.atomic("other"), contextlib.suppress(IntegrityError):
            for _ in range(2):
                Order.objects.using("other").create(name=name)

    await handle(orders, catches, kind)
    assert bodies(dead) == ["a"]
    assert "'other' was rolled back" in caplog.text


async def test_a_rollback_that_is_raised_or_asked_for_is_no_failure(orders, dead, kind):
    @transaction.atomic
    def careful(name: str):
        place(name)
        with contextlib.suppress(IntegrityError), transaction.atomic():
            place(name)
        with transaction.atomic():
            place("a dry run")
            transaction.set_rollback(True)
        savepoint = connection.savepoint()
        place("undone by hand")
        transaction.savepoint_rollback(savepoint)

    await handle(orders, careful, kind)
    assert (names(), bodies(dead)) == (["a"], [])


async def test_a_failed_commit_that_the_handler_catches_is_no_failure(postgres, orders, dead):
    def survives(name: str):
        with pytest.raises(IntegrityError), transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("CREATE TABLE late (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
            cursor.execute("INSERT INTO late VALUES (1), (1)")
        place(name)

    await handle(orders, survives, "wrap")
    assert (names(), bodies(dead)) == (["a"], [])


async def test_a_timeout_stops_the_statement_and_rolls_back(postgres, orders, dead):
    ended = threading.Event()

    def slow(name: str):
        place(name)
        try:
            connection.cursor().execute("SELECT pg_sleep(600)")
        finally:
            ended.set()

    await handle(orders, slow, "once", handler_timeout=0.5)
    await until(ended.is_set)
    assert (names(), bodies(dead)) == ([], ["a"])


async def test_an_outage_pauses_the_consumer_and_costs_no_try(
    postgres, orders, dead, kind, start, caplog
):
    app = await start(create_app(place, kind))
    orders.send("before")
    await until(lambda: not bodies(orders))
    connection.close()
    await trio.to_thread.run_sync(postgres.stop)
    try:
        orders.send("during")
        await until(lambda: "has stopped polling, because db is not UP" in caplog.text)
        assert (await app["db"].health()).status is not Status.UP
    finally:
        await trio.to_thread.run_sync(postgres.start)
    await until(lambda: not bodies(orders))
    assert (names(), bodies(dead)) == (["before", "during"], [])


async def test_a_writer_that_has_turned_read_only_is_an_outage(
    postgres, orders, dead, kind, start, caplog
):
    app = await start(create_app(place, kind))
    connection.close()
    await trio.to_thread.run_sync(lambda: postgres.restart_as(standby=True))
    try:
        # This replaces the health check's connection, so that only the refused write is news.
        while (await app["db"].health()).status is not Status.UP:
            await trio.sleep(0.01)
        orders.send("during")
        await until(lambda: "has stopped polling, because db is not UP" in caplog.text)
    finally:
        await trio.to_thread.run_sync(lambda: postgres.restart_as(standby=False))
    await until(lambda: not bodies(orders))
    assert (names(), bodies(dead)) == (["during"], [])


def others(what):
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT {what} FROM pg_stat_activity "
            "WHERE pid <> pg_backend_pid() AND datname = current_database()"
        )
        return cursor.fetchall()


@pytest.fixture
def pool(postgres):
    if not os.environ.get("NEEDS_DJANGO_6"):
        pytest.importorskip("psycopg_pool")
    connection.close()
    connection.settings_dict["OPTIONS"]["pool"] = {"min_size": 4}
    connection.pool.open(wait=True)
    yield
    connection.close()
    connection.close_pool()
    del connection.settings_dict["OPTIONS"]["pool"]


async def test_closed_connections_in_the_pool_cost_no_try(pool, orders, dead, kind):
    assert len(others("pg_terminate_backend(pid, 10000)")) >= 3
    await handle(orders, place, kind)
    assert (names(), bodies(dead)) == (["a"], [])


async def test_kept_connections_are_tested_and_are_closed_at_the_stop(
    postgres, orders, dead, kind, monkeypatch
):
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", 600)
    async with create_app(place, kind).running():
        for name in "abcdef":
            orders.send(name)
            await until(lambda: not bodies(orders))
            assert name == "f" or others("pg_terminate_backend(pid, 10000)")
    assert (names(), bodies(dead)) == (list("abcdef"), [])
    await until(lambda: not others("pid"))


async def test_a_query_in_an_async_handler_is_an_error(orders, dead, caplog):
    async def blocks(name: str):
        place(name)

    await handle(orders, blocks, "as it is")
    assert (names(), bodies(dead)) == ([], ["a"])
    assert "would block the whole service" in caplog.text


def test_an_async_handler_is_refused(kind):
    async def blocks(name: str): ...

    with pytest.raises(ConfigError, match="a plain"):
        create_app(blocks, kind)
