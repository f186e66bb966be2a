"""What the views and the worker share."""

from dataclasses import dataclass

from trioruntime.django import DjangoDatabase
from trioruntime.outbox import Outbox
from trioruntime.sqs import Publisher

QUEUE = "shop-orders"


@dataclass
class OrderPlaced:
    order_id: int


def create_outbox() -> tuple[DjangoDatabase, Publisher, Outbox]:
    """Return new components, since each runs only once. They connect to nothing until then."""
    db, orders = DjangoDatabase(), Publisher(QUEUE)
    return db, orders, Outbox(db, orders)
