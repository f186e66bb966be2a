"""The ID that stays the same in every copy of an event.

An inbox stores these IDs. So a change to the rules here needs one in outbox/_keys.py, which keeps
a record under the earlier ID in force.
"""

import json
from datetime import datetime
from typing import Any, Literal

import msgspec

from .json import json_decoder
from .wire import Received, Shape

# Publishers and the outbox send the ID in this attribute. An inbox stores its value.
EVENT_ID_ATTRIBUTE = "trioruntime.event_id"


class Notification(Shape):
    """An SNS envelope. A body in which any of these fields is malformed only resembles one."""

    type: Literal["Notification"]
    topic_arn: str
    message: str
    message_id: str | None = None
    subject: str | None = None
    timestamp: datetime | None = None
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


_decode_notification = json_decoder(Notification)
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


def notification_in(body: str) -> Notification | None:
    """Return the SNS envelope that *body* is, or `None` if it is anything else."""
    try:
        notification: Notification = _decode_notification(body)
    except (msgspec.DecodeError, RecursionError):
        return None
    return notification


def _event_bridge_id(body: str) -> str | None:
    if "detail-type" not in body:
        return None
    try:
        header: EventBridgeHeader = _decode_event_bridge_header(body)
    except (msgspec.DecodeError, RecursionError):
        return None
    return header.id
