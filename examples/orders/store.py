"""The service's tables and queries. Each function runs in its caller's transaction."""

from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import Column, Integer, MetaData, String, Table, exists, func, select

from trioruntime.db import Transaction

Code = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Order(BaseModel):
    id: Code  # The client chooses it, so that it can safely send the order again.
    sku: Code
    quantity: Annotated[int, Field(ge=1, le=1000)] = 1


class StoredOrder(Order):
    shipped: bool


metadata = MetaData()
orders = Table(
    "orders",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("sku", String(64), nullable=False),
    Column("quantity", Integer, nullable=False),
)
parcels = Table(
    "parcels",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("order_id", String(64), nullable=False, index=True),
)


async def find(tx: Transaction, order_id: str) -> StoredOrder | None:
    shipped = exists().where(parcels.c.order_id == orders.c.id).label("shipped")
    row = (await tx.execute(select(orders, shipped).where(orders.c.id == order_id))).first()
    return None if row is None else StoredOrder(**row._asdict())


async def add(tx: Transaction, order: Order) -> StoredOrder:
    await tx.execute(orders.insert().values(order.model_dump()))
    return StoredOrder(**order.model_dump(), shipped=False)


async def add_parcel(tx: Transaction, order_id: str) -> None:
    """Add a parcel for the order. A second call would add a second one."""
    if await find(tx, order_id) is None:
        raise LookupError(f"there is no order {order_id}")
    await tx.execute(parcels.insert().values(order_id=order_id))


async def count_parcels(tx: Transaction) -> int:
    return await tx.scalar(select(func.count()).select_from(parcels))
