"""Refuses an envelope that reaches a type which was written for its content.

The decoders ignore unknown fields. So a type with a default for each field would take an envelope
for an empty body, and the message would be deleted with its content unread. A type that reads the
envelope itself, such as `dict` or a class with a `Message` field, is left alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .decoders import DecodeError, Decoder, type_name
from .json import json_decoder
from .schemas import Schema

# The values of `Type` that mark a body as an SNS envelope.
SNS_TYPES = ("Notification", "SubscriptionConfirmation", "UnsubscribeConfirmation")


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """How one service wraps what it delivers.

    Attributes:
        annotation: What opens it, with `{}` for the type of the content.
        marker: A text that each such body holds. It spares other bodies a second parse.
        content: The field that holds the content.
        other_fields: The names of its other fields.
        matches: Says whether a JSON object that has *content* is such an envelope.
    """

    name: str
    annotation: str
    marker: str
    content: str
    other_fields: frozenset[str] = frozenset()
    matches: Callable[[dict[str, Any]], bool]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _is_s3_event(fields: dict[str, Any]) -> bool:
    match fields:
        case {"Records": [{"s3": {"bucket": _, "object": _}}, *_]}:
            return True
    return False


ENVELOPES = (
    Envelope(
        name="an SNS envelope",
        annotation="Sns[{}]",
        marker="TopicArn",
        content="Message",
        other_fields=_names(
            "Type MessageId TopicArn Subject Timestamp SequenceNumber MessageAttributes "
            "Signature SignatureVersion SigningCertURL UnsubscribeURL SubscribeURL Token"
        ),
        matches=lambda fields: fields.get("Type") in SNS_TYPES and "TopicArn" in fields,
    ),
    Envelope(
        name="an EventBridge event",
        annotation="EventBridge[{}]",
        marker="detail-type",
        content="detail",
        other_fields=_names(
            "version id detail-type source account time region resources replay-name"
        ),
        matches=lambda fields: "detail-type" in fields and "source" in fields,
    ),
    Envelope(
        name="an S3 event",
        annotation="S3Event",
        marker="Records",
        content="Records",
        matches=_is_s3_event,
    ),
)

_decode_any = json_decoder(Any)


def refusing_envelopes(decode: Decoder, annotation: Any, schema: Schema) -> Decoder:
    """Return *decode*, made to raise a `DecodeError` for an envelope that it would misread."""
    objects = schema.objects()
    # An alternative without named fields takes the whole of any object, or wants nothing of it.
    if not (objects and all(node.get("properties") for node in objects)):
        return decode
    wanted = {name for node in objects for name in node["properties"]}
    unread = [envelope for envelope in ENVELOPES if envelope.content not in wanted]
    # A type that requires a field which an envelope lacks fails by itself. Most types do, so their
    # bodies are searched only after an error, to explain it.
    accepted = [
        envelope
        for envelope in unread
        if any(set(node.get("required", ())) <= envelope.other_fields for node in objects)
    ]

    def refuse(envelope: Envelope, body: str, value: Any) -> None:
        if _is_misread(envelope, body, wanted, value):
            name = type_name(annotation)
            raise DecodeError(
                f"the body is {envelope.name}, and not a {name}; to open it, annotate the handler "
                f"with {envelope.annotation.format(name)}"
            )

    def checked(body: str) -> Any:
        try:
            value = decode(body)
        except DecodeError:
            for envelope in unread:
                if envelope.marker in body:
                    refuse(envelope, body, None)
            raise
        for envelope in accepted:
            if envelope.marker in body:
                refuse(envelope, body, value)
        return value

    return checked


def _is_misread(envelope: Envelope, body: str, wanted: set[str], value: Any) -> bool:
    """Say whether *body* is *envelope*, with content that *value* should have had and has not."""
    fields = _decode_any(body)
    if not (isinstance(fields, dict) and envelope.content in fields and envelope.matches(fields)):
        return False
    shared = wanted & fields.keys()
    if not shared <= envelope.other_fields:
        # The body has a field of the type's own, so it only resembles an envelope.
        return False
    if _count_fields_set(value) > len(shared):
        # A pydantic model has opened the envelope itself, with a validator or an alias.
        return False
    content = fields[envelope.content]
    if isinstance(content, str):
        content = _decode_any(content)
    if not shared:
        return bool(content != {})
    # A type that takes something from the envelope may be meant for it, unless the content has
    # another of its fields.
    return isinstance(content, dict) and not (wanted - shared).isdisjoint(content)


def _count_fields_set(value: Any) -> int:
    """Return how many fields of a pydantic model got a value from the body. Others have none."""
    declared = getattr(type(value), "model_fields", ())
    return sum(name in declared for name in getattr(value, "model_fields_set", ()))
