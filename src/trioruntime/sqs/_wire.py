"""SQS's limits, and the shapes of its replies."""

from typing import Any

import msgspec

MAX_BATCH = 10
MAX_BYTES = 2**20
MAX_ATTRIBUTES = 10
MAX_WAIT = 20
MAX_DELAY = 900
MAX_VISIBILITY = 43_200

Entry = dict[str, Any]


class Shape(msgspec.Struct, rename="pascal", omit_defaults=True, gc=False):
    """Fields are spelt as in Python, and travel as SQS spells them."""


class Attribute(Shape):
    data_type: str
    string_value: str | None = None
    binary_value: bytes | None = None

    @property
    def value(self) -> str | bytes:
        return self.binary_value or self.string_value or ""


class SystemAttributes(Shape):
    approximate_receive_count: str = "1"
    sent_timestamp: str = "0"
    message_group_id: str | None = None

    @property
    def receive_count(self) -> int:
        """As with a count that is missing, one that makes no sense is taken for the first."""
        count = self.approximate_receive_count
        return int(count) if count.isdecimal() and len(count) < 10 else 1


class Received(Shape):
    message_id: str
    receipt_handle: str
    body: str
    attributes: SystemAttributes = msgspec.field(default_factory=SystemAttributes)
    message_attributes: dict[str, Attribute] | None = None

    def attribute_values(self) -> dict[str, str | bytes]:
        return {name: each.value for name, each in (self.message_attributes or {}).items()}


class ReceiveReply(Shape):
    messages: list[Received] | None = None


class QueueUrlReply(Shape):
    queue_url: str


class QueueAttributesReply(Shape):
    attributes: dict[str, str]


class Accepted(Shape):
    id: str
    message_id: str = ""


class Refused(Shape):
    id: str
    code: str
    sender_fault: bool = False


class BatchReply(Shape):
    successful: list[Accepted] | None = None
    failed: list[Refused] | None = None
