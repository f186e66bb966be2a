"""Turns what a user sends into a batch entry, and refuses what AWS would. There is no I/O."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, Self

import msgspec

from .._core.validation import is_number
from .content import (
    AttributeValue,
    InvalidMessage,
    attributes_size,
    checked_size,
    encode_attribute,
    encode_attributes,
    exact_str,
)
from .event_ids import EVENT_ID_ATTRIBUTE, STAMP_BYTES
from .json import encode_json
from .payloads import S3Payloads
from .pointer import SIZE_ATTRIBUTES
from .secrets import find_masked_secret
from .wire import MAX_ATTRIBUTES, MAX_BYTES, MAX_DELAY, Attribute, Entry

# SQS's rule for a group or a deduplication ID: printable ASCII, without spaces.
IDENTIFIER = re.compile(r"[!-~]{1,128}")

# SNS's rule for a subject: under 100 characters, with no control character or line break.
SUBJECT = re.compile("[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]{1,99}")

# The bytes that are kept free for each attribute that the caller of `encode` will add.
RESERVED_ATTRIBUTE_BYTES = 128

# The bytes that a pointer and its attribute take, apart from the bucket and the prefix. This
# allows for a key of 64 characters after the prefix.
POINTER_BYTES = 200

# No queue or topic can have a lower `MaximumMessageSize`.
LOWEST_MAX_BYTES = 1024

# The attributes of a trace that are left out, in this order, until the rest of it fits a message.
OPTIONAL_TRACE_ATTRIBUTES = ("baggage", "tracestate")


@dataclass(slots=True)
class Outgoing:
    """A body with the options that a publisher's `send` takes, for `send_many` or `send`.

    Only a queue takes a *delay*, and only a topic takes a *subject*.
    """

    body: object = field(repr=False)
    _: KW_ONLY
    attributes: Mapping[str, AttributeValue] | None = field(default=None, repr=False)
    group: str | None = None
    dedup_id: str | None = None
    delay: float | None = None
    subject: str | None = field(default=None, repr=False)
    _event_id: str | None = field(default=None, init=False, repr=False, compare=False)

    def _keep_event_id(self, event_id: str | None) -> None:
        """Make every send of this message use *event_id*. Otherwise each draws a new one."""
        self._event_id = event_id


def without_wrapper(message: Outgoing) -> Outgoing:
    """Return the `Outgoing` that was given to `send` as the body of *message*, if it came alone."""
    options = message.attributes, message.group, message.dedup_id, message.delay, message.subject
    if isinstance(message.body, Outgoing) and all(option is None for option in options):
        return message.body
    return message


def as_outgoing(items: Iterable[object]) -> Iterator[Outgoing]:
    """Return the messages for the *items* of a `send_many`."""
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"send_many takes a list of messages, not a {type(items).__name__}")
    return (item if isinstance(item, Outgoing) else Outgoing(item) for item in items)


class Encoded(msgspec.Struct, gc=False):
    """A message that has been checked, with its final text. msgspec can store it and read it back.

    Attributes:
        body: The whole text, also if it will go to S3.
        payload_key: The key after the prefix, if the body goes to S3: up to 64 letters, digits
            and hyphens. `None` draws a new one.
        stamped: Whether the publisher added the event ID, which the message can do without.
    """

    body: str
    attributes: dict[str, Attribute]
    group: str | None = None
    dedup_id: str | None = None
    delay: int | None = None
    subject: str | None = None
    payload_key: str | None = None
    stamped: bool = False

    def __repr__(self) -> str:
        return f"<Encoded message of {len(self.body):,} characters>"

    def size(self) -> int:
        """Return the bytes that AWS counts for the body and the attributes."""
        body_size = len(self.body) if self.body.isascii() else len(self.body.encode())
        return body_size + attributes_size(self.attributes)


def queue_entry(message: Encoded) -> Entry:
    """Return *message* as an entry of `SendMessageBatch`."""
    entry: Entry = {"MessageBody": message.body}
    if message.attributes:
        entry["MessageAttributes"] = message.attributes
    if message.group is not None:
        entry["MessageGroupId"] = message.group
    if message.dedup_id is not None:
        entry["MessageDeduplicationId"] = message.dedup_id
    if message.delay is not None:
        entry["DelaySeconds"] = message.delay
    return entry


@dataclass(frozen=True, kw_only=True)
class SendLimits:
    """What one queue or topic accepts. SQS's rules hold for a topic too, as it feeds queues."""

    fifo: bool
    needs_dedup_id: bool = False
    max_bytes: int = MAX_BYTES
    # Whether `max_bytes` is the destination's own limit, and not the service's default.
    is_confirmed: bool = False
    kind: Literal["queue", "topic"] = "queue"
    payloads: S3Payloads | None = None

    @classmethod
    def of(cls, fifo: bool, attributes: Mapping[str, str]) -> Self:
        """Return the limits of a queue that has *attributes*."""
        return cls(fifo=fifo).updated_from(attributes)

    def updated_from(self, attributes: Mapping[str, str]) -> Self:
        """Return these limits with what the *attributes* of the queue or topic say.

        These are empty if the role may not read them. The limits then stay as they are, and the
        service itself refuses what the destination does not take.
        """
        return replace(
            self,
            needs_dedup_id=self.fifo and attributes.get("ContentBasedDeduplication") == "false",
            max_bytes=int(attributes.get("MaximumMessageSize", self.max_bytes)),
            is_confirmed=bool(attributes),
        )

    def entry(self, message: Outgoing) -> tuple[Entry, int]:
        """Like `encode`, but return an entry for a queue. This is for limits without payloads."""
        encoded, size = self.encode(message)
        return queue_entry(encoded), size

    def encode(
        self,
        message: Outgoing,
        trace: Mapping[str, str] | None = None,
        *,
        event_id: str | None = None,
        reserved: int = 0,
    ) -> tuple[Encoded, int]:
        """Return *message* in its final form, and its size as AWS counts it.

        The attributes in *trace* are added as far as there is room, unless the message has a trace
        of its own. Then *event_id* is added in the same way. Neither makes the body go to S3. Room
        is left for *reserved* more attributes.

        Raises:
            InvalidMessage: AWS would refuse the message.
        """
        body = encode_body(message.body)
        if not isinstance(message.body, (str, bytes, bytearray)):
            _check_json_body(message.body, body)
        if self.payloads is None:
            size = checked_size("the body", body)
        else:
            size = checked_size("the body", body, max(self.payloads.max_bytes, MAX_BYTES))
        attributes: dict[str, Attribute] = {}
        # The pointer's attribute keeps its place whatever the body's size, so that a message which
        # works while it is small does not fail once it has grown.
        places = MAX_ATTRIBUTES - reserved - (self.payloads is not None)
        if message.attributes:
            attributes = encode_attributes(message.attributes, for_topic=self.kind == "topic")
            self._check_attributes(attributes, places)
            size += attributes_size(attributes)
        reserved_bytes = reserved * RESERVED_ATTRIBUTE_BYTES
        bytes_left = self.max_bytes - size - reserved_bytes
        if bytes_left < 0 or self.payloads is not None:
            bytes_left = self.check_size(size, attributes, reserved_bytes)
        if trace and (added := _trace_that_fits(trace, attributes, places, bytes_left)):
            attributes = added | attributes
            trace_size = attributes_size(added)
            size += trace_size
            bytes_left -= trace_size
        has_room = len(attributes) < places and bytes_left >= STAMP_BYTES
        stamped = has_room and event_id is not None and EVENT_ID_ATTRIBUTE not in attributes
        if stamped:
            attributes[EVENT_ID_ATTRIBUTE] = Attribute("String", event_id)
            size += STAMP_BYTES
        group, dedup_id = message.group, message.dedup_id
        delay, subject = message.delay, message.subject
        if (
            not self.fifo
            and group is None
            and dedup_id is None
            and delay is None
            and subject is None
        ):
            return Encoded(body, attributes, stamped=stamped), size
        self._check_options(message)
        encoded = Encoded(
            body,
            attributes,
            None if group is None else _checked_identifier("group", group),
            None if dedup_id is None else _checked_identifier("dedup_id", dedup_id),
            # `_check_options` lets a delay of 0 pass where no delay is taken. It is left out.
            None if delay is None or self.fifo or self.kind == "topic" else math.ceil(delay),
            None if subject is None else exact_str(subject),
            stamped=stamped,
        )
        return encoded, size

    def may_refuse(self, size: int) -> bool:
        """Say whether a message of *size* bytes may be over a limit that could not be read."""
        return not self.is_confirmed and size > LOWEST_MAX_BYTES

    def may_need_s3(self, size: int, attributes: Mapping[str, Attribute]) -> bool:
        """Say whether the body is uploaded after all, if the destination refuses the message."""
        if self.payloads is None or not self.may_refuse(size):
            return False
        return size - attributes_size(attributes) <= self.payloads.max_bytes

    def goes_to_s3(self, size: int, attributes: Mapping[str, Attribute]) -> bool:
        """Say whether the body is uploaded, for a message of *size* bytes with its *attributes*."""
        if self.payloads is None:
            return False
        threshold = self.payloads.threshold
        over_threshold = threshold is not None and size - attributes_size(attributes) > threshold
        return over_threshold or size > self.max_bytes

    def check_size(self, size: int, attributes: Mapping[str, Attribute], reserved: int = 0) -> int:
        """Return the bytes to spare in a message of *size* bytes with its *attributes*.

        Raises:
            InvalidMessage: The message would be too large with *reserved* more bytes.
        """
        payloads = self.payloads
        if payloads is None or not self.goes_to_s3(size + reserved, attributes):
            if size + reserved <= self.max_bytes:
                return self.max_bytes - size - reserved
            raise InvalidMessage(
                f"the message is {size + reserved:,} bytes with its attributes, and the "
                f"{self.kind} allows {self.max_bytes:,}; give the publisher "
                "payloads=S3Payloads(bucket), or store the data elsewhere and send a reference"
            )
        size_of_attributes = attributes_size(attributes)
        if size - size_of_attributes > payloads.max_bytes:
            raise InvalidMessage(
                f"the body is at least {size - size_of_attributes:,} bytes, and the max_bytes of "
                f"S3Payloads allows {payloads.max_bytes:,}"
            )
        pointer_size = POINTER_BYTES + len(json.dumps(payloads.bucket + payloads.prefix))
        room = self.max_bytes - pointer_size - reserved
        if size_of_attributes > room:
            raise InvalidMessage(
                f"the attributes are {size_of_attributes:,} bytes, and the {self.kind} has room "
                f"for {max(room, 0):,} beside the pointer; only the body goes to S3"
            )
        return room - size_of_attributes

    def _check_attributes(self, attributes: Mapping[str, Attribute], places: int) -> None:
        if len(attributes) > places:
            raise InvalidMessage(
                f"a message has room for {places} attributes here, got {len(attributes)}; SQS "
                f"allows {MAX_ATTRIBUTES}, and an S3 pointer and an event's id each take one"
            )
        if self.payloads is not None:
            for name in attributes.keys() & SIZE_ATTRIBUTES:
                raise InvalidMessage(f"the attribute {name!r} is kept for marking an S3 pointer")

    def _check_options(self, message: Outgoing) -> None:
        delay, subject, kind = message.delay, message.subject, self.kind
        if delay is not None and not (is_number(delay) and 0 <= delay <= MAX_DELAY):
            raise InvalidMessage(f"delay must be 0 to {MAX_DELAY} seconds, got {delay!r}")
        if kind == "topic" and delay:
            raise InvalidMessage("a topic takes no delay; set it on the queues that subscribe")
        if self.fifo and delay:
            raise InvalidMessage("a FIFO queue takes no delay per message; set it on the queue")
        if self.fifo and message.group is None:
            raise InvalidMessage(f"a FIFO {kind} needs a group for each message")
        if self.needs_dedup_id and message.dedup_id is None:
            raise InvalidMessage(f"this {kind} needs a dedup_id, or ContentBasedDeduplication")
        if not self.fifo and message.dedup_id is not None:
            raise InvalidMessage(f"only a FIFO {kind} takes a dedup_id")
        if subject is not None and kind == "queue":
            raise InvalidMessage("only a topic takes a subject")
        if subject is not None and not (isinstance(subject, str) and SUBJECT.fullmatch(subject)):
            raise InvalidMessage(
                "subject must be 1 to 99 characters, with no line break or control character"
            )


def _trace_that_fits(
    trace: Mapping[str, str], own: Mapping[str, Attribute], places: int, bytes_left: int
) -> dict[str, Attribute]:
    """Return the attributes of *trace* to add to a message that has the attributes *own*."""
    if "traceparent" in own:
        return {}
    added: dict[str, Attribute] = {}
    for name, value in trace.items():
        if name not in own:
            try:
                added[exact_str(name)] = encode_attribute(name, value)
            except InvalidMessage:
                # A propagator writes HTTP headers, and SQS does not take all of those.
                continue
        elif name not in OPTIONAL_TRACE_ATTRIBUTES:
            # The message has a trace of its own, in the propagator's format.
            return {}

    def fits() -> bool:
        return len(own) + len(added) <= places and attributes_size(added) <= bytes_left

    for name in OPTIONAL_TRACE_ATTRIBUTES:
        if fits():
            return added
        added.pop(name, None)
    return added if fits() else {}


def encode_body(body: object, *, allow_nan: bool = False) -> str:
    """Return text as it is, bytes as UTF-8, and anything else as JSON."""
    if isinstance(body, str):
        return exact_str(body)
    try:
        if isinstance(body, (bytes, bytearray)):
            return body.decode()
        return encode_json(body, allow_nan=allow_nan)
    except UnicodeError:
        problem = "it is not valid UTF-8; encode binary data as base64"
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = str(error)
    # Raising outside `except` keeps the first error, which may hold the body, out of the chain.
    raise InvalidMessage(f"the body cannot be sent as text: {problem}")


def _check_json_body(body: object, text: str) -> None:
    """Raise `InvalidMessage` if *text*, the JSON of *body*, is not what the sender meant."""
    first = body[0] if isinstance(body, (list, tuple)) and body else body
    if isinstance(first, Outgoing):
        raise InvalidMessage(
            "an Outgoing cannot be a body or part of one; give it to send with no other option, "
            "give a list of them to send_many, or give an outbox the body and the options"
        )
    if path := find_masked_secret(body, text):
        raise InvalidMessage(
            f"`{path}` is a secret, of which pydantic would send only a mask; exclude the field, "
            "or give it a serializer that returns get_secret_value()"
        )


def _checked_identifier(option: str, value: str) -> str:
    if not (isinstance(value, str) and IDENTIFIER.fullmatch(value)):
        raise InvalidMessage(
            f"{option} must be 1 to 128 ASCII letters, digits or punctuation marks"
        )
    return exact_str(value)
