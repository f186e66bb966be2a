"""From a body to its envelopes, as AWS spells them. No I/O happens here."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, get_args, get_origin
from urllib.parse import unquote_plus

import msgspec

from ._bodies import BOM, DecodeError, Decoder, decoder_for
from ._envelopes import EventBridge, S3Event, S3Record, Sns
from ._wire import Received, Shape

Unwrapper = Callable[[str, Received], Any]

POINTERS = (".payloadoffloading.PayloadS3Pointer", ".javamessaging.MessageS3Pointer")
SNS_TYPES = ("Notification", "SubscriptionConfirmation", "UnsubscribeConfirmation")


class NothingToHandle(Exception):
    """The message is only a test of the wiring, so it is acknowledged without the handler."""


class SnsAttribute(Shape):
    type: str
    value: str

    def read(self) -> str | bytes:
        try:
            return msgspec.convert(self.value, bytes) if self.type == "Binary" else self.value
        except (msgspec.ValidationError, UnicodeError):
            raise DecodeError("the SNS envelope has a Binary attribute that isn't base64") from None


class SnsMarks(Shape):
    type: str
    topic_arn: str


class SnsEnvelope(SnsMarks):
    message: str
    message_id: str | None = None
    subject: str | None = None
    timestamp: datetime | None = None
    message_attributes: dict[str, SnsAttribute] | None = None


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
    records: list[S3Change] | None = None
    event: str | None = None


class EventBridgeEvent(msgspec.Struct, rename="kebab"):
    detail: msgspec.Raw
    detail_type: str
    source: str
    id: str = ""
    account: str = ""
    region: str = ""
    time: datetime | None = None
    resources: tuple[str, ...] = ()


_decode_marks = msgspec.json.Decoder(SnsMarks).decode
_decode_sns = decoder_for(SnsEnvelope)
_decode_s3 = decoder_for(S3Notification)
_decode_event = decoder_for(EventBridgeEvent)


def unwrap(annotation: Any) -> Unwrapper:
    """Return the way from a body to *annotation*, which may be envelopes within envelopes."""
    kind, inner = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Sns:
        return _sns(unwrap(*inner or [str]))
    if kind is EventBridge:
        return _event_bridge(unwrap(*inner or [dict]))
    return _unless_pointer(_s3_event if kind is S3Event else decoder_for(annotation))


def open_sns(body: str, received: Received) -> Sns[str]:
    """Return what *body* holds if it is an SNS envelope, or else *body*, as raw delivery."""
    try:
        kind = _decode_marks(body.removeprefix(BOM)).type
    except (msgspec.DecodeError, RecursionError):
        kind = None
    if kind not in SNS_TYPES:
        return Sns(message=body, attributes=received.attribute_values())
    if kind != "Notification":
        raise DecodeError(f"the body is SNS's {kind}, which its recipient must act on")
    envelope: SnsEnvelope = _decode_sns(body)
    attributes = envelope.message_attributes or {}
    return Sns(
        message=envelope.message,
        attributes={name: each.read() for name, each in attributes.items()},
        id=envelope.message_id,
        topic_arn=envelope.topic_arn,
        subject=envelope.subject,
        timestamp=envelope.timestamp,
    )


def refuse_pointer(body: str) -> None:
    if body.startswith("[") and any(pointer in body[:80] for pointer in POINTERS):
        raise DecodeError(
            "the body is an extended client's pointer to S3, and such payloads are not fetched; "
            "to get the pointer itself, pass decode=json.loads"
        )


def _unless_pointer(decode: Decoder) -> Unwrapper:
    def unwrapper(body: str, received: Received) -> Any:
        if body[:1] == "[":
            refuse_pointer(body)
        return decode(body)

    return unwrapper


def _sns(inner: Unwrapper) -> Unwrapper:
    def unwrapper(body: str, received: Received) -> Sns[Any]:
        sns = open_sns(body, received)
        return replace(sns, message=inner(sns.message, received))

    return unwrapper


def _event_bridge(inner: Unwrapper) -> Unwrapper:
    def unwrapper(body: str, received: Received) -> EventBridge[Any]:
        refuse_pointer(body)
        fields = msgspec.structs.asdict(_decode_event(body))
        detail = inner(bytes(fields.pop("detail")).decode(), received)
        return EventBridge(detail=detail, **fields)

    return unwrapper


def _s3_event(body: str) -> S3Event:
    notification: S3Notification = _decode_s3(body)
    if notification.event == "s3:TestEvent":
        raise NothingToHandle
    if notification.records is None:
        raise DecodeError("the body is not an S3 event, as it has no `Records`; try Sns[S3Event]")
    return S3Event(records=[_s3_record(change) for change in notification.records])


def _s3_record(change: S3Change) -> S3Record:
    changed = change.s3.object
    return S3Record(
        bucket=change.s3.bucket.name,
        key=unquote_plus(changed.key),
        event_name=change.event_name,
        event_time=change.event_time,
        size=changed.size,
        etag=changed.e_tag,
        version_id=changed.version_id,
        sequencer=changed.sequencer,
    )
