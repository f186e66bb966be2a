"""What the views and the worker share. It imports a model, so Django must have been set up."""

import trio

from shop.models import Order
from trioruntime import App, Component
from trioruntime.django import DjangoDatabase
from trioruntime.outbox import Inbox, Outbox
from trioruntime.process import ProcessPool
from trioruntime.sqs import Consumer, Publisher

db = DjangoDatabase()
shipments = Publisher("shipments")
outbox = Outbox(db, shipments)


def ship(name: str):
    Order.objects.create(name=f"shipped {name}")


def create_worker():
    inbox = Inbox(db)
    consumer = Consumer("shipments", inbox.once(ship), wait_time=1, stop_when_idle=1)
    return App(db, shipments, outbox, inbox, consumer)


class ShipInPool(Component):
    async def work(self, stopping: trio.Event):
        await self.app["pool"].run(ship, "in a pool")
        self.app.request_stop()


def create_pool():
    return App(ProcessPool(workers=1, name="pool"), ShipInPool())
