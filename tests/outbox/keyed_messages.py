"""A message for each kind of key that an inbox stores. The inbox's dumps hold their records."""

import json
from contextlib import asynccontextmanager

from trioruntime import App
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox
from trioruntime.testing import message

EVENT_ID = "trioruntime.event_id"
CENTURY = 36_500 * 24 * 60 * 60


def event(event_id):
    return {"id": event_id, "detail-type": "Paid", "source": "shop", "detail": {"order": 7}}


def sns(body, sns_id, stamp=None, **fields):
    if stamp:
        fields["MessageAttributes"] = {EVENT_ID: stamp}
    envelope = {"Type": "Notification", "TopicArn": "arn", "MessageId": sns_id}
    return envelope | {"Message": json.dumps(body)} | fields


# The body, the attributes and the options of `once`. SQS's ID is the name of the kind.
KINDS = {
    "plain": ("text", {}, {}),
    "attribute": ("text", {EVENT_ID: "sender-1"}, {}),
    "long attribute": ("text", {EVENT_ID: "é" * 300}, {}),
    "binary attribute": ("text", {EVENT_ID: b"sender-2"}, {}),
    "sns": (sns("text", "sns-1"), {}, {}),
    "sns with no id": (sns("text", None), {}, {}),
    "sns attribute": (sns("text", "sns-2", {"Type": "String", "Value": "sender-3"}), {}, {}),
    "sns number": (sns("text", "sns-3", {"Type": "Number", "Value": 4}), {}, {}),
    "sns binary": (sns("text", "sns-4", {"Type": "Binary", "Value": "YQ=="}), {}, {}),
    "malformed sns": (sns("text", "sns-5", Timestamp="soon"), {}, {}),
    "sns with an attribute outside": (sns("text", "sns-6"), {EVENT_ID: "sender-5"}, {}),
    "eventbridge": (event("bridge-1"), {}, {}),
    "eventbridge in sns": (sns(event("bridge-2"), "sns-7"), {}, {}),
    "eventbridge with an attribute": (event("bridge-3"), {EVENT_ID: "sender-6"}, {}),
    "own key": (event("bridge-4"), {}, {"key": lambda message: "order 7"}),
}


@asynccontextmanager
async def inbox_at(url):
    db = BlockingDatabase(url)
    inbox = Inbox(db, create=True, keep=CENTURY)
    async with App(db, inbox).running():
        yield inbox, db


async def deliver(inbox, kind, sqs_id=None, added=None):
    """Give *inbox* that *kind* of message with *added* attributes, and say if it was handled."""
    (body, attributes, options), calls = KINDS[kind], []
    handler = inbox.once(lambda message, _: calls.append(message), name="orders", **options)
    await handler(message(body, attributes=attributes | (added or {}), id=sqs_id or kind))
    return bool(calls)
