"""The publisher for a topic."""

from collections.abc import Coroutine, Mapping
from typing import Any, Unpack

from .. import ComponentOptions
from .._core.unawaited import call_watched, mark_async
from .._messaging.content import AttributeValue
from .._messaging.outgoing import Outgoing, SendLimits
from .._messaging.publisher import BasePublisher
from ..aws import AwsClient
from ..s3 import S3Payloads
from ._topic import DEFAULT_MAX_BYTES, TopicAddress, topic_entry


class TopicPublisher(BasePublisher):
    """Publishes to *topic*: an ARN, or a name in the caller's own account and region.

    Concurrent sends share batches. It can send from its start until its close, so list it before
    whatever uses it. Sends that it has accepted are flushed when it closes.

    Args:
        aws: A client to borrow. Without one, the publisher makes and closes its own.
        payloads: Where to store large bodies. The message then carries a pointer.
        strict_order: Whether a call holds only one message of each FIFO group. With `False` it
            holds up to ten, and SNS may fail one of them and accept a later one.
    """

    backend = "sns"

    def __init__(
        self,
        topic: str,
        *,
        aws: AwsClient | None = None,
        payloads: S3Payloads | None = None,
        strict_order: bool = True,
        **options: Unpack[ComponentOptions],
    ) -> None:
        address = TopicAddress.parse(type(self).__name__, topic)
        limits = SendLimits(
            kind="topic", fifo=address.fifo, max_bytes=DEFAULT_MAX_BYTES, payloads=payloads
        )
        super().__init__(
            address, limits, topic_entry, aws=aws, strict_order=strict_order, **options
        )

    @mark_async
    def send(
        self,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        subject: str | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
    ) -> Coroutine[Any, Any, str]:
        """Publish *body* and return the ID that SNS gave it.

        Text goes as it is, bytes as UTF-8, and anything else as JSON. An attribute that is a
        list goes as a `String.Array`. If this call is cancelled the message may still arrive. Trio
        code and asyncio code can both await it.

        Raises:
            InvalidMessage: SNS or a queue would refuse the message, or it holds NaN or infinity.
            AwsError: SNS or S3 did refuse it, or didn't answer.
            LifecycleError: The publisher is not open.
        """
        message = Outgoing(
            body, attributes=attributes, subject=subject, group=group, dedup_id=dedup_id
        )
        return call_watched(self, "send", self._send_one, message)

    def send_sync(
        self,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        subject: str | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
    ) -> str:
        """Like `send`, for a `def` handler or any other thread. It blocks until AWS has answered.

        Raises:
            trio.Cancelled: The handler was cancelled. The message may still arrive.
            RuntimeError: This thread runs Trio or an asyncio loop, which must not block.
        """
        message = Outgoing(
            body, attributes=attributes, subject=subject, group=group, dedup_id=dedup_id
        )
        return self._send_one_sync(message)
