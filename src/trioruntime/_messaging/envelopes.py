"""The envelopes in which SNS, S3 and EventBridge deliver to a queue, and how each is opened.

A handler asks for an envelope by its annotation, such as `Sns[S3Event]`. `unwrapper_for` turns that
annotation into one function, which opens each envelope in turn and decodes what is innermost.

The public types come first. After `unwrapper_for`, each service has a section with the JSON that it
sends and the code that reads it. The names of those structs appear in the texts of `DecodeError`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Generic, TypeVar, get_origin
from urllib.parse import unquote_plus

import msgspec

from .decoders import DecodeError, Decoder, decoder_and_schema_for, decoder_for
from .event_ids import SnsEnvelope
from .json import json_decoder, member_text
from .message import RESERVED_PREFIX
from .pointer import BUCKET_FIELD, MAX_POINTER_LENGTH, parse_bare_pointer
from .signature import first_type_argument
from .unopened import SNS_TYPES, refusing_envelopes
from .wire import Received, Shape

T = TypeVar("T", covariant=True)

# Turns a body, or the text inside an envelope, into a handler's argument. It is also given the
# message, because with raw delivery SNS puts its attributes on that.
Unwrapper = Callable[[str, Received], Any]

# AWS's extended clients keep a large payload in S3, and send a JSON array in its place. The array
# begins with one of these Java class names, which lies within the body's first characters.
S3_POINTER_CLASSES = (".payloadoffloading.PayloadS3Pointer", ".javamessaging.MessageS3Pointer")
S3_POINTER_PREFIX_LENGTH = 80

UNFETCHED_POINTER = (
    "the body is an extended client's pointer to S3; to fetch its payload, give the consumer "
    "payloads=S3Payloads(bucket), or to get the pointer itself, decode=json.loads"
)


@dataclass(frozen=True, kw_only=True)
class Sns(Generic[T]):
    """A message from an SNS topic. Raw delivery leaves only `message` and `attributes`.

    Its signature is not checked: let the queue's policy say which topics may send. Its
    *attributes* hold no `trioruntime.*` name, so they can be sent on with another body.
    """

    message: T = field(repr=False)
    attributes: Mapping[str, str | bytes] = field(default_factory=dict, repr=False)
    id: str | None = None
    topic_arn: str | None = None
    subject: str | None = None
    timestamp: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class S3Record:
    """One change to one object. *key* is decoded, and *bucket* is the bucket's name."""

    bucket: str
    key: str
    event_name: str = ""
    event_time: datetime | None = None
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None


@dataclass(frozen=True, kw_only=True)
class S3Event:
    """An S3 notification. S3's test event is acknowledged, and never reaches the handler."""

    records: Sequence[S3Record]


@dataclass(frozen=True, kw_only=True)
class EventBridge(Generic[T]):
    """An event from an EventBridge rule, or from EventBridge Scheduler."""

    detail: T = field(repr=False)
    detail_type: str = ""
    source: str = ""
    id: str = ""
    account: str = ""
    region: str = ""
    time: datetime | None = None
    resources: Sequence[str] = ()


class NothingToHandle(Exception):
    """The message is AWS's test event, so it is acknowledged without a call of the handler."""


def unwrapper_for(annotation: Any) -> Unwrapper:
    """Return the function that turns a body into *annotation*, which may nest envelopes."""
    kind = get_origin(annotation) or annotation
    if kind is Sns:
        return _sns_unwrapper(unwrapper_for(first_type_argument(annotation, default=str)))
    if kind is EventBridge:
        return _event_bridge_unwrapper(unwrapper_for(first_type_argument(annotation, default=dict)))
    if kind is S3Event:
        return _innermost_unwrapper(_decode_s3_event)
    decode, schema = decoder_and_schema_for(annotation)
    return _innermost_unwrapper(refusing_envelopes(decode, annotation, schema))


def is_pointer_like(body: str) -> bool:
    """Say whether *body* begins as a pointer to a payload in S3 does."""
    prefix = body[:S3_POINTER_PREFIX_LENGTH]
    return prefix.startswith("[") and any(name in prefix for name in S3_POINTER_CLASSES)


def refuse_pointer(body: str) -> None:
    """Raise `DecodeError` if *body* is an extended client's pointer to a payload in S3."""
    if is_pointer_like(body):
        raise DecodeError(UNFETCHED_POINTER)


def refuse_bare_pointer(body: str, received: Received) -> None:
    """Raise `DecodeError` if *body* is a bare pointer, by the attributes of *received*."""
    if parse_bare_pointer(body, open_sns(received.body, received).attributes):
        raise DecodeError(UNFETCHED_POINTER)


def _innermost_unwrapper(decode: Decoder) -> Unwrapper:
    def unwrap(body: str, received: Received) -> Any:
        # This runs for every message, and the checks save a call for almost all of them.
        if body[:1] == "[":
            refuse_pointer(body)
        elif len(body) <= MAX_POINTER_LENGTH and BUCKET_FIELD in body:
            refuse_bare_pointer(body, received)
        return decode(body)

    return unwrap


# SNS


class SnsHeader(Shape):
    """The fields by which an envelope is told from a raw delivery."""

    type: str
    topic_arn: str


_decode_sns_header = json_decoder(SnsHeader)
_decode_sns_envelope = decoder_for(SnsEnvelope)


def open_sns(body: str, received: Received) -> Sns[str]:
    """Return what *body* holds if it is an SNS envelope. Otherwise take it as a raw delivery."""
    # The header is read by itself first. A body without one is a raw delivery, whereas a body
    # with one and with a malformed field is an error.
    header = _decode_sns_header(body)
    if header is None or header.type not in SNS_TYPES:
        return Sns(message=body, attributes=received.attribute_values())
    if header.type != "Notification":
        raise DecodeError(f"the body is SNS's {header.type}, which its recipient must act on")
    envelope: SnsEnvelope = _decode_sns_envelope(body)
    return Sns(
        message=envelope.message,
        attributes=_sns_attributes(envelope.message_attributes),
        id=envelope.message_id,
        topic_arn=envelope.topic_arn,
        subject=envelope.subject,
        timestamp=envelope.timestamp,
    )


def _sns_attributes(attributes: Any) -> dict[str, str | bytes]:
    """Return the value of each of an envelope's *attributes* that has one."""
    values: dict[str, str | bytes] = {}
    if not isinstance(attributes, dict):
        return values
    for name, attribute in attributes.items():
        if not isinstance(attribute, dict):
            attribute = {"Value": attribute}
        value = attribute.get("Value")
        if isinstance(value, str):
            values[name] = _from_base64(value) if attribute.get("Type") == "Binary" else value
        elif value is not None:
            values[name] = json.dumps(value)
    return values


def _from_base64(text: str) -> str | bytes:
    """Return the bytes that *text* encodes, or *text* itself if it is not base64."""
    try:
        return msgspec.convert(text, bytes)
    except msgspec.ValidationError:
        return text


def _sns_unwrapper(unwrap_message: Unwrapper) -> Unwrapper:
    def unwrap(body: str, received: Received) -> Sns[Any]:
        sns = open_sns(body, received)
        attributes = {
            name: value
            for name, value in sns.attributes.items()
            if not name.startswith(RESERVED_PREFIX)
        }
        return replace(sns, message=unwrap_message(sns.message, received), attributes=attributes)

    return unwrap


# S3


class S3Bucket(msgspec.Struct):
    name: str


class S3Object(msgspec.Struct, rename="camel"):
    key: str
    size: int | None = None
    e_tag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None


class S3Entity(msgspec.Struct):
    bucket: S3Bucket
    object: S3Object


class S3Change(msgspec.Struct, rename="camel"):
    s3: S3Entity
    event_name: str = ""
    event_time: datetime | None = None


class S3Notification(Shape):
    """A real notification has `records`. The test event that S3 sends on setup has `event`."""

    records: list[S3Change] | None = None
    event: str | None = None


_decode_s3_notification = decoder_for(S3Notification)


def _decode_s3_event(body: str) -> S3Event:
    notification: S3Notification = _decode_s3_notification(body)
    if notification.event == "s3:TestEvent":
        raise NothingToHandle
    if notification.records is None:
        raise DecodeError("the body is not an S3 event, as it has no `Records`; try Sns[S3Event]")
    return S3Event(records=[_s3_record(change) for change in notification.records])


def _s3_record(change: S3Change) -> S3Record:
    s3_object = change.s3.object
    return S3Record(
        bucket=change.s3.bucket.name,
        key=unquote_plus(s3_object.key),  # S3 encodes a key as a form does, with "+" for a space.
        event_name=change.event_name,
        event_time=change.event_time,
        size=s3_object.size,
        etag=s3_object.e_tag,
        version_id=s3_object.version_id,
        sequencer=s3_object.sequencer,
    )


# EventBridge


class EventBridgeEvent(msgspec.Struct, rename="kebab"):
    """The same fields as `EventBridge`, with `detail` left as JSON for the inner decoder."""

    detail: msgspec.Raw
    detail_type: str
    source: str
    id: str = ""
    account: str = ""
    region: str = ""
    time: datetime | None = None
    resources: tuple[str, ...] = ()


class ParsedEventBridgeEvent(EventBridgeEvent):
    """The form for an event that holds NaN or infinity, which `msgspec.Raw` cannot hold."""

    detail: Any


_decode_event_bridge_event = decoder_for(EventBridgeEvent)
_decode_parsed_event_bridge_event = decoder_for(ParsedEventBridgeEvent)
_decode_any = json_decoder(Any)


def _event_bridge_unwrapper(unwrap_detail: Unwrapper) -> Unwrapper:
    def unwrap(body: str, received: Received) -> EventBridge[Any]:
        refuse_pointer(body)
        fields = _event_bridge_fields(body)
        detail_json = fields.pop("detail")
        if detail_json[0] == '"':
            detail_json = _unquote_detail(detail_json)
        return EventBridge(detail=unwrap_detail(detail_json, received), **fields)

    return unwrap


def _event_bridge_fields(body: str) -> dict[str, Any]:
    """Return the fields of the event in *body*, with its `detail` as JSON."""
    try:
        fields = msgspec.structs.asdict(_decode_event_bridge_event(body))
        fields["detail"] = bytes(fields["detail"]).decode()
    except DecodeError:
        if "NaN" not in body and "Infinity" not in body:
            raise
        fields = msgspec.structs.asdict(_decode_parsed_event_bridge_event(body))
        fields["detail"] = member_text(body, "detail")
    return fields


def _unquote_detail(quoted: str) -> str:
    """Return the JSON object or array inside the JSON string *quoted*, or else *quoted* itself.

    EventBridge Scheduler sends its detail in this way, where a rule sends the object itself.
    """
    text: str = _decode_any(quoted)
    return text if isinstance(_decode_any(text), dict | list) else quoted
