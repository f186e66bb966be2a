"""The worker sends the outbox's messages to SQS, and ships each order once."""

from trioruntime import App
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer, DeadLetter

from .events import QUEUE, OrderPlaced, create_outbox
from .models import Shipment


def ship(event: OrderPlaced) -> None:
    Shipment.objects.create(order_id=event.order_id)


def create_app() -> App:
    db, orders, outbox = create_outbox()
    inbox = Inbox(db)
    # A stop waits for the poll in progress, so a short one makes Ctrl-C quick.
    shipping = Consumer(QUEUE, inbox.once(ship), dead_letter=DeadLetter("shop-dead"), wait_time=2)
    return App(db, orders, outbox, inbox, shipping, name="shop")
