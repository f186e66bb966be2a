"""Finds the messages that point to a body in S3, and fetches that just before their handler begins.

The fetch runs in the handler's task, and not in the convert stage. A message that waits in the
backlog therefore holds only its pointer, and a FIFO group is fetched in the order in which it runs.
"""

import json

import msgspec
import trio

from ..._messaging.decoders import DecodeError
from ..._messaging.envelopes import is_pointer_like, open_sns
from ..._messaging.json import BOM
from ..._messaging.payloads import S3Payloads
from ..._messaging.pointer import (
    BUCKET_FIELD,
    Pointer,
    parse_bare_pointer,
    parse_pointer,
    without_size,
)
from ..._messaging.routes import Route, Router
from ..._messaging.transfer import PayloadRefused, fetch
from ..._messaging.wire import Received
from ...aws import AwsClient, AwsError
from .content import Decoded, Deferred, Undecodable, decode
from .redaction import excerpt_of


class PayloadStore:
    """Where the payloads of one consumer are fetched from.

    Attributes:
        decoding: Is held while a payload is decoded. Many fetches can end at once, and other tasks
            must run between their bodies.
    """

    def __init__(self, aws: AwsClient, payloads: S3Payloads, routing: Route | Router) -> None:
        self.routing = routing
        self.decoding = trio.Lock()
        self._aws = aws
        self._payloads = payloads

    def find(self, received: Received) -> "Payload | Undecodable | None":
        """Return the payload that *received* points to, either directly or from an SNS envelope.

        A pointer that names its class does not need the attribute that gives the size, which a
        service that passes a body on may drop. A bare pointer does need it.
        """
        if "S3Pointer" not in received.body and BUCKET_FIELD not in received.body:
            return None
        try:
            sns = open_sns(received.body, received)
        except DecodeError as error:
            return Undecodable(error)
        if pointer := parse_pointer(sns.message) or parse_bare_pointer(sns.message, sns.attributes):
            return Payload(self, pointer, in_envelope=sns.topic_arn is not None)
        if is_pointer_like(sns.message):
            problem = "the body is a malformed pointer, which needs s3BucketName and s3Key"
            return Undecodable(DecodeError(problem))
        return None

    async def fetch_text(self, pointer: Pointer) -> str:
        try:
            text = (await fetch(self._aws, self._payloads, pointer)).decode()
        except PayloadRefused as error:
            problem = str(error)
        except UnicodeDecodeError:
            problem = f"the payload at {pointer} is not UTF-8"
        else:
            if not is_pointer_like(text):
                return text
            problem = f"the payload at {pointer} is another pointer, which is not followed"
        # Raising outside `except` keeps the first error, which holds the payload, out of the chain.
        raise DecodeError(problem)


class Payload(Deferred):
    """The body of one message, which is stored in S3. This object never holds the body itself.

    *in_envelope* says whether the pointer came as the `Message` of an SNS envelope.
    """

    is_pointer = True

    def __init__(self, store: PayloadStore, pointer: Pointer, *, in_envelope: bool) -> None:
        super().__init__(store.routing)
        self._store = store
        self._pointer = pointer
        self._in_envelope = in_envelope
        self._scope = trio.CancelScope()

    async def resolve(self, received: Received) -> Decoded | Undecodable | None:
        try:
            with self._scope:
                text = await self._store.fetch_text(self._pointer)
                self.excerpt = excerpt_of(text)
                async with self._store.decoding:
                    return self._decode(text, received)
        except (AwsError, DecodeError) as error:
            # Without a traceback, the error is logged as one line.
            return Undecodable(error.with_traceback(None), self, saw_body=False)
        finally:
            self._scope = trio.CancelScope()
        return None

    def cancel(self) -> None:
        self._scope.cancel()

    def _decode(self, text: str, received: Received) -> Decoded | Undecodable:
        """Decode what *received* would have been, if *text* had been sent in the message itself."""
        if not self._in_envelope:
            attributes = without_size(received.message_attributes or {})
            whole = msgspec.structs.replace(received, body=text, message_attributes=attributes)
            return decode(self._routing, whole, self)
        try:
            envelope = json.loads(received.body.removeprefix(BOM)) | {"Message": text}
        except (ValueError, RecursionError) as error:
            return Undecodable(error, self)
        if isinstance(envelope.get("MessageAttributes"), dict):
            envelope["MessageAttributes"] = without_size(envelope["MessageAttributes"])
        whole = msgspec.structs.replace(received, body=json.dumps(envelope))
        return decode(self._routing, whole, self)
