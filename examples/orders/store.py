"""The orders table. Each function is one transaction, for `BlockingDatabase.run`."""

from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import Boolean, Column, Connection, Integer, MetaData, String, Table

Code = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Order(BaseModel):
    id: Code  # The client chooses it, so that it can safely send the order again.
    sku: Code
    quantity: Annotated[int, Field(ge=1, le=1000)] = 1


class StoredOrder(Order):
    shipped: bool


orders = Table(
    "orders",
    MetaData(),
    Column("id", String(64), primary_key=True),
    Column("sku", String(64), nullable=False),
    Column("quantity", Integer, nullable=False),
    Column("shipped", Boolean, nullable=False, default=False),
)


def create_table(connection: Connection) -> None:
    orders.create(connection, checkfirst=True)


def find(connection: Connection, order_id: str) -> StoredOrder | None:
    row = connection.execute(orders.select().where(orders.c.id == order_id)).first()
    return None if row is None else StoredOrder(**row._asdict())


def add(connection: Connection, order: Order) -> StoredOrder:
    """Store *order* unless its id is taken, and return what is stored under that id."""
    if earlier := find(connection, order.id):
        return earlier
    connection.execute(orders.insert().values(order.model_dump()))
    return StoredOrder(**order.model_dump(), shipped=False)


def mark_shipped(connection: Connection, order_id: str) -> bool:
    """Return whether this call shipped the order. Of any number of calls, only one does."""
    waiting = orders.update().where(orders.c.id == order_id, ~orders.c.shipped)
    if connection.execute(waiting.values(shipped=True)).rowcount:
        return True
    if find(connection, order_id) is None:
        raise LookupError(f"there is no order {order_id}")
    return False
