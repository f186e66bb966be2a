"""The ID that stays the same in every copy of an event.

An inbox stores these IDs. So a change to the rules here needs one in outbox/_keys.py, which keeps
a record under the earlier ID in force.
"""

import itertools
import json
import os
import uuid
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from .json import json_decoder
from .wire import Entry, Received, Shape

# Publishers and the outbox send the ID in this attribute. An inbox stores its value.
EVENT_ID_ATTRIBUTE = "trioruntime.event_id"

# The bytes that AWS counts for the attribute: its name, its type, and an ID in the form of a UUID.
STAMP_BYTES = len(EVENT_ID_ATTRIBUTE) + len("String") + 36


class SnsEnvelope(Shape):
    """An SNS envelope. A body in which any of these fields is malformed only resembles one."""

    type: str
    topic_arn: str
    message: str
    message_id: str | None = None
    subject: str | None = None
    timestamp: datetime | None = None
    # This is not checked, so that an odd attribute cannot fail its message.
    message_attributes: Any = None

    @property
    def sender_id(self) -> str | None:
        """The event ID among the envelope's attributes, if there is one that is not binary."""
        attributes = self.message_attributes
        value = attributes.get(EVENT_ID_ATTRIBUTE) if isinstance(attributes, dict) else None
        if isinstance(value, dict):
            value = None if value.get("Type") == "Binary" else value.get("Value")
        return value if value is None or isinstance(value, str) else json.dumps(value)


class EventBridgeHeader(msgspec.Struct, rename="kebab"):
    """The fields by which an EventBridge event is told from any other body with an `id`."""

    id: str
    detail_type: str
    source: str
    detail: Any


_decode_notification = json_decoder(SnsEnvelope)
_decode_event_bridge_header = json_decoder(EventBridgeHeader)


def event_id_of(received: Received) -> str:
    """Return the ID that the sender gave the event, or else the one that most copies share."""
    if sender_id := sender_id_of(received):
        return sender_id
    if (sns := notification_in(received.body)) is None:
        return _event_bridge_id(received.body) or received.first_id
    return sns.sender_id or _event_bridge_id(sns.message) or sns.message_id or received.first_id


def sender_id_of(received: Received) -> str | None:
    """Return the event ID among the message's own attributes, if it has one that is not binary."""
    attribute = (received.message_attributes or {}).get(EVENT_ID_ATTRIBUTE)
    return attribute.value if attribute and isinstance(attribute.value, str) else None


def notification_in(body: str) -> SnsEnvelope | None:
    """Return the SNS envelope that *body* is, or `None` if it is anything else."""
    envelope: SnsEnvelope | None = _decode_notification(body)
    return envelope if envelope and envelope.type == "Notification" else None


def _event_bridge_id(body: str) -> str | None:
    header = _decode_event_bridge_header(body) if "detail-type" in body else None
    return header.id if header else None


class EventIds:
    """A source of IDs that any thread may use. Each is a random prefix and a count.

    `uuid4` is many times slower, and gives up the GIL for its system call. A child process draws
    its own prefix, and `random.seed` has no effect on it.
    """

    _prefix: str
    _counts: Iterator[int]

    def __init__(self) -> None:
        self._restart()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _restart(self) -> None:
        start = uuid.uuid4()
        self._prefix = str(start)[:24]
        # The last field has 48 bits. A random start in its lower half leaves room to count.
        self._counts = itertools.count(start.node >> 1)

    def draw(self) -> str:
        return f"{self._prefix}{next(self._counts):012x}"


new_event_id = EventIds().draw


def remove_stamp(entry: Entry) -> None:
    """Take the event ID out of *entry*, which is for a queue or for a topic."""
    del entry["MessageAttributes"][EVENT_ID_ATTRIBUTE]
    if not entry["MessageAttributes"]:
        del entry["MessageAttributes"]
