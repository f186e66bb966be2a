"""Finds the pointer in a message, and records how far the fetch of its payload has got."""

import json

import msgspec
import trio

from ...s3._pointer import BUCKET_FIELD, Pointer, parse_bare_pointer, parse_pointer, without_size
from .._handlers.decoders import DecodeError
from .._handlers.envelopes import is_pointer_like, open_sns
from .._json import BOM
from .._wire import Received


class Payload:
    """The body of one message, which is stored in S3. This object never holds the body itself.

    Attributes:
        in_envelope: Whether the pointer came as the `Message` of an SNS envelope.
        pending: Whether the payload has been neither fetched nor found to be unfetchable.
        excerpt: What an error must not quote of the payload. It is `None` until that is fetched.
        fetch_scope: Surrounds the fetch. It may be cancelled before that has begun.
    """

    def __init__(self, pointer: Pointer, *, in_envelope: bool) -> None:
        self.pointer = pointer
        self.in_envelope = in_envelope
        self.pending = True
        self.excerpt: str | None = None
        self.fetch_scope = trio.CancelScope()

    def fetched(self, excerpt: str) -> None:
        self.pending = False
        self.excerpt = excerpt

    def failed(self) -> None:
        self.pending = False

    def inlined(self, text: str, received: Received) -> Received:
        """Return what *received* would have been, if *text* had been sent in the message itself."""
        if not self.in_envelope:
            attributes = without_size(received.message_attributes or {})
            return msgspec.structs.replace(received, body=text, message_attributes=attributes)
        envelope = json.loads(received.body.removeprefix(BOM)) | {"Message": text}
        if isinstance(envelope.get("MessageAttributes"), dict):
            envelope["MessageAttributes"] = without_size(envelope["MessageAttributes"])
        return msgspec.structs.replace(received, body=json.dumps(envelope))


def find_payload(received: Received) -> Payload | None:
    """Return the payload that *received* points to, either directly or from an SNS envelope.

    A pointer that names its class does not need the attribute that gives the size, which a service
    that passes a body on may drop. A bare pointer does need it.

    Raises:
        DecodeError: The body begins like a pointer, but is not one.
    """
    if "S3Pointer" not in received.body and BUCKET_FIELD not in received.body:
        return None
    sns = open_sns(received.body, received)
    if pointer := parse_pointer(sns.message) or parse_bare_pointer(sns.message, sns.attributes):
        return Payload(pointer, in_envelope=sns.topic_arn is not None)
    if is_pointer_like(sns.message):
        raise DecodeError("the body is a malformed pointer, which needs s3BucketName and s3Key")
    return None
