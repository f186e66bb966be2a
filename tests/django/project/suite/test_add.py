import contextlib
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from django.db import IntegrityError, connection, connections, transaction
from looking import bodies, names, until
from shop.models import Order

from trioruntime import App, ConfigError, Stage
from trioruntime.db import TransactionError
from trioruntime.django import DjangoDatabase
from trioruntime.django.models import OutboxRow
from trioruntime.outbox import Outbox, Schedule, _staging
from trioruntime.sqs import Publisher

pytestmark = pytest.mark.django_db(transaction=True, databases=["default", "other"])


class Service:
    def __init__(self, queue, **options):
        self.db, self.publisher = DjangoDatabase(), Publisher(queue, name="out")
        self.outbox = Outbox(self.db, self.publisher, poll_interval=3600, **options)
        self.app = App(self.db, self.publisher, self.outbox)

    def add(self, body, group="g", to=connection):
        self.outbox.add(to, self.publisher, body, group=group)


@pytest.fixture(params=["shipments", "ledger.fifo"])
def queue(request, local_aws):
    return local_aws.create_queue(request.param)


def stored(**where):
    return list(OutboxRow.objects.filter(**where).order_by("id").values_list("body", flat=True))


async def test_only_what_commits_is_sent_by_an_app_that_starts_later(queue):
    service = Service(queue.name)
    service.add("alone")
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        service.add("rolled back")
        raise ZeroDivisionError
    with transaction.atomic():
        service.add("first 100% %s")
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            service.add("in an inner block")
            raise ZeroDivisionError
        with transaction.atomic():
            service.add("second")
        savepoint = connection.savepoint()
        service.add("after a savepoint")
        transaction.savepoint_rollback(savepoint)
    expected = ["alone", "first 100% %s", "second"]
    assert stored() == expected
    async with service.app.running():
        await until(lambda: not stored())
    assert bodies(queue) == expected


def test_a_later_commit_does_not_save_what_was_rolled_back(queue):
    with transaction.atomic():
        Service(queue.name).add("rolled back")
        transaction.set_rollback(True)
    with transaction.atomic():
        Order.objects.create(name="later")
    assert stored() == []


def test_a_transaction_that_is_managed_by_hand_is_followed(queue):
    service = Service(queue.name)
    transaction.set_autocommit(False)
    for body, end in (("undone", transaction.rollback), ("kept", transaction.commit)):
        service.add(body)
        end()
    transaction.set_autocommit(True)
    assert stored() == ["kept"]


async def test_a_commit_in_another_thread_wakes_the_relay(queue, start, observations):
    service = Service(queue.name)
    await start(service.app)
    await until(lambda: observations.total(Stage.POLL))
    await trio.to_thread.run_sync(service.db.wrap(transaction.atomic(service.add)), "now")
    await until(lambda: bodies(queue) == ["now"])


def test_opposite_orders_of_groups_neither_deadlock_nor_disorder(postgres):
    barrier = threading.Barrier(2, timeout=20)

    def add(name, groups):
        with contextlib.closing(connections["default"]), transaction.atomic():
            for group in groups:
                # Each group has a database and an outbox of its own, as separate modules would.
                Service("ledger.fifo").add(f"{name}1", group)
                Service("ledger.fifo").add(f"{name}2", group)
                barrier.wait()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(add, "xy", ["ab", "ba"]))
    assert stored(group_id="a") == stored(group_id="b")
    assert stored(group_id="a") in (["x1", "x2", "y1", "y2"], ["y1", "y2", "x1", "x2"])


def test_a_group_is_stored_in_the_order_of_its_commits(postgres):
    service = Service("ledger.fifo")
    with transaction.atomic(), ThreadPoolExecutor(1) as threads:
        service.add("committed last")
        threads.submit(service.db.wrap(service.add), "committed first").result(20)
    assert stored() == ["committed first", "committed last"]


@pytest.mark.parametrize("how", ["statement", "driver"])
def test_a_commit_that_goes_around_django_saves_nothing_without_its_messages(postgres, how):
    service = Service("ledger.fifo")
    with pytest.raises(Exception, match="leave the commit"), transaction.atomic():
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            service.add("in an inner block")
            raise ZeroDivisionError
        Order.objects.create(name="a")
        service.add("held")
        if how == "driver":
            connection.connection.commit()
        else:
            connection.cursor().execute("COMMIT")
    assert (names(), stored()) == ([], [])
    service.add("next")
    assert stored() == ["next"]


def test_too_many_groups_are_refused(postgres, monkeypatch):
    monkeypatch.setattr(_staging, "MAX_LANES", 2)
    service = Service("ledger.fifo")
    with pytest.raises(TransactionError, match="2 FIFO groups"), transaction.atomic():
        for group in "abc":
            service.add("body", group)


def test_a_failed_add_takes_the_transaction_with_it_and_shows_no_body(queue):
    service, body = Service(queue.name, table="missing"), "secret"
    with pytest.raises(TransactionError, match="py migrate") as caught, transaction.atomic():
        Order.objects.create(name="undone")
        service.add(body)
    assert body not in "".join(traceback.format_exception(caught.value))
    assert names() == []


def test_a_broken_transaction_takes_no_message(queue):
    with transaction.atomic():
        Order.objects.create(name="twice")
        with contextlib.suppress(IntegrityError):
            Order.objects.create(name="twice")
        with pytest.raises(transaction.TransactionManagementError):
            Service(queue.name).add("body")
    assert stored() == []


def test_another_connection_is_refused():
    service = Service("shipments")
    with pytest.raises(TransactionError, match="another database"):
        service.add("body", to=connections["other"])
    with pytest.raises(TypeError, match=r"django\.db\.connection"):
        service.add("body", to="default")
    with ThreadPoolExecutor(1) as threads, pytest.raises(TransactionError, match="another thread"):
        threads.submit(service.add, "body", to=connections["default"]).result()


def test_an_unknown_alias_is_refused():
    with pytest.raises(ConfigError, match=r"\['default', 'other'\] in DATABASES, got 'replica'"):
        DjangoDatabase("replica")


async def test_a_schedule_fires(local_aws):
    ticks, service = local_aws.create_queue("ticks"), Service("ticks")
    service.app.add(Schedule(service.outbox, "* * * * * *", service.publisher, "tick", name="each"))
    async with service.app.running():
        await until(lambda: bodies(ticks))
    assert bodies(ticks)[0] == "tick"
