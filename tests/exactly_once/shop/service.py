"""The view that takes an order, and the worker. Django must have been set up.

An order publishes a shipment to a FIFO queue, and asks for a receipt. On Django 6 the receipt is a
task of `django.tasks`, and before that it is a second message.
"""

import uuid

import django
from django.conf import settings
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

from trioruntime import App
from trioruntime.django import DjangoDatabase, create_app
from trioruntime.outbox import Inbox, Outbox
from trioruntime.sqs import BlockingPublisher, Consumer, Publisher

from ..replica import RECEIPTS, SHIPMENTS

HAS_TASKS = django.VERSION >= (6, 0)
CUSTOMERS = 50

db = DjangoDatabase()
publishers = {queue: Publisher(queue) for queue in (SHIPMENTS, RECEIPTS)}
outbox = Outbox(db, *publishers.values())
direct = {queue: BlockingPublisher(queue) for queue in publishers}


def execute(sql, *values):
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return cursor.rowcount


def ship(order: int):
    execute("INSERT INTO shipments VALUES (%s)", order)


def file_receipt(order: int):
    execute("INSERT INTO receipts VALUES (%s)", order)


if HAS_TASKS:
    from django.tasks import task

    @task
    def receipt_task(order):
        file_receipt(order)


def publish(order):
    group = str(order % CUSTOMERS)
    if settings.IS_CONTROL:
        direct[SHIPMENTS].send(order, group=group, dedup_id=uuid.uuid4().hex)
        direct[RECEIPTS].send(order)
        return
    outbox.add(connection, publishers[SHIPMENTS], order, group=group)
    if HAS_TASKS:
        receipt_task.enqueue(order)
    else:
        outbox.add(connection, publishers[RECEIPTS], order)


@transaction.atomic
def take_order(request, order, ending):
    # A client that got no answer asks again, perhaps after the commit.
    if execute("INSERT INTO orders VALUES (%s) ON CONFLICT DO NOTHING", order):
        publish(order)
    transaction.set_rollback(ending == "rollback")
    return HttpResponse()


urlpatterns = [path("<int:order>/<ending>", take_order)]


def create_worker():
    if settings.IS_CONTROL:
        return App(
            db, Consumer(SHIPMENTS, db.wrap(ship)), Consumer(RECEIPTS, db.wrap(file_receipt))
        )
    inbox = Inbox(db)
    shipping = Consumer(SHIPMENTS, inbox.once(ship))
    receipts = create_app() if HAS_TASKS else Consumer(RECEIPTS, inbox.once(file_receipt))
    return App(db, *publishers.values(), outbox, inbox, shipping, receipts)
