import threading

import pytest
from looking import names, until
from shop.models import Order

from trioruntime import App
from trioruntime.django import DjangoDatabase
from trioruntime.django.models import LimitMessageRow, LimitRow
from trioruntime.limits import Concurrency, Rate
from trioruntime.sqs import Consumer

pytestmark = pytest.mark.django_db(transaction=True)


async def test_a_busy_key_is_parked_in_the_migrated_tables(local_aws):
    def place(name: str):
        started.append(name)
        may_end.wait(30)
        Order.objects.create(name=name)

    started, may_end = [], threading.Event()
    orders, db = local_aws.create_queue("orders"), DjangoDatabase()
    for name in ("a1", "a2", "a3", "b1"):
        orders.send(name)
    limits = [
        Concurrency(1, key=lambda message: message.body[0], db=db, name="letter"),
        Rate(1000, burst=10, db=db, name="crm"),
    ]
    consumer = Consumer("orders", db.wrap(place), limits=limits, finish_polls=False)
    async with App(db, consumer).running():
        await until(lambda: len(started) == 2 and consumer.statistics().parked_messages >= 2)
        assert sorted(name[0] for name in started) == ["a", "b"]
        may_end.set()
        await until(lambda: len(started) == 4)
    assert names() == ["a1", "a2", "a3", "b1"]
    assert sorted(LimitRow.objects.values_list("name", "number")) == [("crm", 1000), ("letter", 1)]
    assert not LimitMessageRow.objects.exists()
