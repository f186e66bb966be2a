"""The routes: place an order, and look at it."""

from fastapi import FastAPI

from trioruntime import ServiceError
from trioruntime.db import Database
from trioruntime.http import install_error_handlers
from trioruntime.outbox import Outbox
from trioruntime.sqs import Publisher

from . import store
from .store import Code, Order, StoredOrder


class NoSuchOrder(ServiceError):
    code, status, public_message = "no_such_order", 404, "There is no such order."


class IdTaken(ServiceError):
    code, status, public_message = "id_taken", 409, "A different order has that id."


def create_api(db: Database, outbox: Outbox, publisher: Publisher) -> FastAPI:
    api = FastAPI(title="Orders")
    install_error_handlers(api)

    @api.post("/orders", status_code=202)
    async def place(order: Order) -> StoredOrder:
        async with db.transaction() as tx:
            stored = await store.find(tx, order.id)
            if stored is None:
                # The row and the message commit together, or neither does.
                stored = await store.add(tx, order)
                outbox.add(tx, publisher, order.model_dump())
        if (stored.sku, stored.quantity) != (order.sku, order.quantity):
            raise IdTaken
        return stored

    @api.get("/orders/{order_id}")
    async def show(order_id: Code) -> StoredOrder:
        async with db.transaction() as tx:
            if stored := await store.find(tx, order_id):
                return stored
        raise NoSuchOrder

    return api
