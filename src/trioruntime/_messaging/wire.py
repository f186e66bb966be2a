"""SQS's limits, and the shapes of its replies."""

from typing import Annotated, Any, TypeVar

import msgspec

T = TypeVar("T")

MAX_BATCH = 10  # Entries in one batch call, and messages in one receive.
MAX_BYTES = 2**20  # Bytes in one message with its attributes, and also in one whole batch.
MAX_ATTRIBUTES = 10  # Attributes on one message.
MAX_WAIT = 20  # Seconds for which a receive can wait for messages.
MAX_DELAY = 900  # Seconds by which the delivery of a new message can be delayed.
MAX_VISIBILITY = 43_200  # Seconds for which a message can stay hidden, counted from its receive.

# The attribute in which a dead letter says where it came from and why, as JSON. Dead letters
# stay in queues across releases, so the name and the keys are a stored format.
NOTE = "trioruntime.dead_letter"

# The attribute that holds a `CopyMark`.
COPY_ATTRIBUTE = "trioruntime.copy"

# One entry of a batch call, with its keys spelt as SQS spells them.
Entry = dict[str, Any]


class Shape(msgspec.Struct, rename="pascal", omit_defaults=True, gc=False):
    """A JSON object whose keys are in PascalCase, so that `message_id` is read from `MessageId`.

    The garbage collector does not track these, so one must never be part of a reference cycle.
    """


class Attribute(Shape):
    """A message attribute, which has either a string value or a binary one."""

    data_type: str
    string_value: str | None = None
    binary_value: bytes | None = None

    @property
    def value(self) -> str | bytes:
        return self.binary_value or self.string_value or ""


class SystemAttributes(Shape):
    """What SQS itself records about a message. It sends the numbers as strings."""

    approximate_receive_count: str = "1"
    sent_timestamp: str = "0"
    message_group_id: str | None = None
    sequence_number: str | None = None  # It rises within a group. Only a FIFO queue gives one.
    dead_letter_queue_source_arn: str | None = None  # The queue that SQS moved the message from.
    aws_trace_header: str | None = msgspec.field(default=None, name="AWSTraceHeader")

    @property
    def receive_count(self) -> int:
        """The number of this receive. A count that is missing or malformed is read as 1."""
        count = self.approximate_receive_count
        # The length is checked because `int` raises for a string of thousands of digits.
        if count.isdecimal() and len(count) < 10:
            return int(count)
        return 1

    @property
    def sent_milliseconds(self) -> int:
        """`sent_timestamp` as a number. One that is malformed is read as 0."""
        text = self.sent_timestamp
        return int(text) if text.isdecimal() and len(text) < 15 else 0


class CopyMark(msgspec.Struct, gc=False):
    """What a copy that a consumer sent to its own queue keeps of the original, as JSON.

    Copies stay in queues across releases, so the keys are a stored format.

    Attributes:
        tries: How many tries of its own the message had before the copy was made.
    """

    message_id: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    sent_timestamp: Annotated[int, msgspec.Meta(ge=0, le=10**14)]
    tries: Annotated[int, msgspec.Meta(ge=0, le=10**9)]


_decode_copy_mark = msgspec.json.Decoder(CopyMark).decode


class Received(Shape):
    """One message in the reply to a receive."""

    message_id: str
    receipt_handle: str
    body: str
    attributes: SystemAttributes = msgspec.field(default_factory=SystemAttributes)
    message_attributes: dict[str, Attribute] | None = None

    @property
    def copy_mark(self) -> CopyMark | None:
        """The mark of a consumer's copy. One that is malformed counts as none."""
        attributes = self.message_attributes
        if not attributes or COPY_ATTRIBUTE not in attributes:
            return None
        try:
            return _decode_copy_mark(attributes[COPY_ATTRIBUTE].value)
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def first_id(self) -> str:
        """The ID that SQS gave the message when it was first sent."""
        mark = self.copy_mark if COPY_ATTRIBUTE in (self.message_attributes or ()) else None
        return self.message_id if mark is None else mark.message_id

    @property
    def first_sent_timestamp(self) -> int:
        """When SQS first accepted the message, in milliseconds since 1970."""
        mark = self.copy_mark
        return self.attributes.sent_milliseconds if mark is None else mark.sent_timestamp

    @property
    def earlier_tries(self) -> int:
        """The tries that the message had under other IDs."""
        mark = self.copy_mark
        return 0 if mark is None else mark.tries

    def attribute_values(self) -> dict[str, str | bytes]:
        return {name: each.value for name, each in (self.message_attributes or {}).items()}


class ReceiveReply(Shape):
    messages: list[Received] | None = None


class QueueUrlReply(Shape):
    queue_url: str


class QueueAttributesReply(Shape):
    attributes: dict[str, str]


class Accepted(Shape):
    """An entry of a batch call that succeeded. Only that of a send has a `message_id`."""

    id: str = ""
    message_id: str = ""


class Refused(Shape):
    """An entry of a batch call that failed."""

    id: str = ""
    code: str = "NoCode"
    sender_fault: bool = False


class BatchReply(Shape):
    successful: list[Accepted] | None = None
    failed: list[Refused] | None = None


def in_batches(items: list[T]) -> list[list[T]]:
    """Split *items* into lists that each fit in one batch call."""
    return [items[start : start + MAX_BATCH] for start in range(0, len(items), MAX_BATCH)]
