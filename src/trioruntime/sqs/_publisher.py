"""The publisher for a queue."""

from collections.abc import Coroutine, Mapping
from typing import Any, Unpack

from .. import ComponentOptions
from .._core.unawaited import call_watched, mark_async
from .._messaging.content import AttributeValue
from .._messaging.outgoing import Outgoing, SendLimits, queue_entry
from .._messaging.payloads import S3Payloads
from .._messaging.publisher import BasePublisher
from ..aws import AwsClient
from ._queue import Address


class Publisher(BasePublisher):
    """Sends to *queue*: a name, URL or ARN. Concurrent sends share batches.

    It can send from its start until its close, so list it before whatever uses it. Sends that it
    has accepted are flushed when it closes.

    Args:
        aws: A client to borrow. Without one, the publisher makes and closes its own.
        payloads: Where to store large bodies. The message then carries a pointer.
        strict_order: Whether a call holds only one message of each FIFO group. With `False` it
            holds up to ten, and SQS may fail one of them and accept a later one.
    """

    backend = "sqs"

    def __init__(
        self,
        queue: str,
        *,
        aws: AwsClient | None = None,
        payloads: S3Payloads | None = None,
        strict_order: bool = True,
        **options: Unpack[ComponentOptions],
    ) -> None:
        address = Address.parse(type(self).__name__, queue)
        limits = SendLimits(fifo=address.fifo, payloads=payloads)
        super().__init__(
            address, limits, queue_entry, aws=aws, strict_order=strict_order, **options
        )

    @mark_async
    def send(
        self,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
        delay: float | None = None,
    ) -> Coroutine[Any, Any, str]:
        """Send *body* and return the ID that SQS gave it.

        Text goes as it is, bytes as UTF-8, and anything else as JSON. If this call is cancelled
        the message may still arrive. Trio code and asyncio code can both await it.

        Raises:
            InvalidMessage: SQS would refuse the message, or it holds NaN or infinity.
            AwsError: SQS or S3 did refuse it, or didn't answer.
            LifecycleError: The publisher is not open.
        """
        message = Outgoing(body, attributes=attributes, group=group, dedup_id=dedup_id, delay=delay)
        return call_watched(self, "send", self._send_one, message)

    def send_sync(
        self,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
        delay: float | None = None,
    ) -> str:
        """Like `send`, for a `def` handler or any other thread. It blocks until AWS has answered.

        Raises:
            trio.Cancelled: The handler was cancelled. The message may still arrive.
            RuntimeError: This thread runs Trio or an asyncio loop, which must not block.
        """
        message = Outgoing(body, attributes=attributes, group=group, dedup_id=dedup_id, delay=delay)
        return self._send_one_sync(message)
