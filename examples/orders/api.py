"""The routes: place an order, and look at it."""

from fastapi import FastAPI

from trioruntime import ServiceError
from trioruntime.db import BlockingDatabase
from trioruntime.http import install_error_handlers
from trioruntime.sqs import Publisher

from . import store
from .store import Code, Order, StoredOrder


class NoSuchOrder(ServiceError):
    code, status, public_message = "no_such_order", 404, "There is no such order."


class IdTaken(ServiceError):
    code, status, public_message = "id_taken", 409, "A different order has that id."


def create_api(db: BlockingDatabase, publisher: Publisher) -> FastAPI:
    api = FastAPI(title="Orders")
    install_error_handlers(api)

    @api.post("/orders", status_code=202)
    async def place(order: Order) -> StoredOrder:
        stored = await db.run(store.add, order)
        if (stored.sku, stored.quantity) != (order.sku, order.quantity):
            raise IdTaken
        # A repeat is published too: the first request may have failed between these two steps.
        await publisher.send(order.model_dump())
        return stored

    @api.get("/orders/{order_id}")
    async def show(order_id: Code) -> StoredOrder:
        if stored := await db.run(store.find, order_id):
            return stored
        raise NoSuchOrder

    return api
