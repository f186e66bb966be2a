"""One replica of the trial's service: it takes payment for orders, and consumes its own events.

An order writes a payment and publishes two events. The shipment goes to a FIFO queue, which shows
order. The receipt goes to a standard queue, which, unlike a FIFO queue, drops no second send.
"""

import logging
import os
import signal
import uuid
from dataclasses import dataclass

import trio
from sqlalchemy import text

from trioruntime import App
from trioruntime.db import BlockingDatabase, Database
from trioruntime.outbox import Inbox, Outbox, _relay, _sending, _statements
from trioruntime.sqs import Consumer, Publisher

ORDERS, SHIPMENTS, RECEIPTS = "orders", "shipments.fifo", "receipts"

# On this signal a replica kills itself between its next commit and that message's deletion.
DIE_AFTER_COMMIT = signal.SIGUSR2

# No table has a unique key on the order, so nothing but the inbox keeps out a second row.
SCHEMA = """
CREATE TABLE customers (id int PRIMARY KEY, payments int NOT NULL);
CREATE TABLE payments (order_id int);
CREATE TABLE receipts (order_id int);
CREATE TABLE shipments (arrival serial, order_id int, customer int, position int);
"""
COUNT_PAYMENT = text(
    "INSERT INTO customers VALUES (:customer, 1) "
    "ON CONFLICT (id) DO UPDATE SET payments = customers.payments + 1 RETURNING payments"
)
ADD_PAYMENT = text("INSERT INTO payments VALUES (:id)")
ADD_RECEIPT = text("INSERT INTO receipts VALUES (:id)")
ADD_SHIPMENT = text("INSERT INTO shipments VALUES (DEFAULT, :id, :customer, :position)")


@dataclass
class Order:
    id: int
    customer: int


@dataclass
class Paid(Order):
    position: int  # Among this customer's payments, in the order of their commits.


def pay(order, connection):
    connection.execute(ADD_PAYMENT, {"id": order.id})
    position = connection.scalar(COUNT_PAYMENT, {"customer": order.customer})
    return Paid(order.id, order.customer, position)


def ship(event: Paid, connection):
    connection.execute(ADD_SHIPMENT, vars(event))


def file_receipt(event: Paid, connection):
    connection.execute(ADD_RECEIPT, {"id": event.id})


def with_outbox(db, shipments, receipts):
    """Return the further members of the App, and a handler for each queue."""
    outbox = Outbox(db, shipments, receipts, create=True)
    inbox = Inbox(db, create=True)

    def pay_and_publish(order: Order, connection):
        event = pay(order, connection)
        outbox.add(connection, shipments, event, group=str(order.customer))
        outbox.add(connection, receipts, event)

    def once(fn, body_type):
        async def in_transaction(body: body_type, tx):
            await tx.run_sync(lambda connection: fn(body, connection))

        return inbox.once(fn if isinstance(db, BlockingDatabase) else in_transaction)

    return [outbox, inbox], {
        ORDERS: once(pay_and_publish, Order),
        SHIPMENTS: once(ship, Paid),
        RECEIPTS: once(file_receipt, Paid),
    }


def without_outbox(db, shipments, receipts):
    """The control: each handler commits, and the first one then publishes."""

    async def transact(fn, body):
        if isinstance(db, BlockingDatabase):
            return await db.run(lambda connection: fn(body, connection))
        async with db.transaction() as tx:
            return await tx.run_sync(lambda connection: fn(body, connection))

    async def on_order(order: Order):
        event = await transact(pay, order)
        await shipments.send(event, group=str(order.customer), dedup_id=uuid.uuid4().hex)
        await receipts.send(event)

    async def on_shipment(event: Paid):
        await transact(ship, event)

    async def on_receipt(event: Paid):
        await transact(file_receipt, event)

    return [], {ORDERS: on_order, SHIPMENTS: on_shipment, RECEIPTS: on_receipt}


async def serve(url, is_control, started):
    doomed = []
    signal.signal(DIE_AFTER_COMMIT, lambda *_: doomed.append(True))

    async def die_if_doomed(message, call_next):
        await call_next(message)
        if doomed:
            os.kill(os.getpid(), signal.SIGKILL)

    db = Database(url) if "asyncpg" in url else BlockingDatabase(url)
    publishers = Publisher(SHIPMENTS), Publisher(RECEIPTS)
    members, handlers = (without_outbox if is_control else with_outbox)(db, *publishers)
    consumers = [
        Consumer(queue, handler, requires=[db], middleware=[die_if_doomed])
        for queue, handler in handlers.items()
    ]
    async with App(db, *publishers, *members, *consumers).running():
        started.send(None)
        await trio.sleep_forever()


def shorten_leases():
    """Have a killed relay's rows return after 3 s, not 30, so that later kills fall among them."""
    for module, name, seconds in [
        (_sending, "SEND_WINDOW", 1.0),
        (_relay, "RENEW_INTERVAL", 1.0),
        (_statements, "LEASE", 3.0),
    ]:
        assert getattr(module, name) > seconds
        setattr(module, name, seconds)


def prepare_process(environment, log):
    os.environ.clear()
    os.environ.update(environment)
    logging.basicConfig(filename=log, format="%(asctime)s %(process)d %(levelname)s %(message)s")
    shorten_leases()


def main(environment, log, url, is_control, started):
    prepare_process(environment, log)
    trio.run(serve, url, is_control, started)
