"""The publisher for a program that runs no App, such as a Django site under gunicorn."""

import time
import weakref
from collections.abc import Iterable, Mapping
from functools import partial

from .._core.threads import is_on_event_loop
from .._messaging.background import background
from .._messaging.content import AttributeValue
from .._messaging.outgoing import Outgoing, as_outgoing, without_wrapper
from .._messaging.payloads import S3Payloads
from .._messaging.send_results import Results, id_or_raise, ids_or_raise
from ..lowlevel import Validator
from ._publisher import Publisher
from ._queue import Address


class BlockingPublisher:
    """Sends to *queue* as `Publisher` does, from code that blocks. It needs no App and no close.

    Make it once, at import. Any thread may use it, and so may a forked child. The first send of
    each process finds the queue, and starts a daemon thread that all such publishers share.

    Args:
        payloads: Where to store large bodies. The message then carries a pointer.
        timeout: The seconds that one `send` or `send_many` may take in all. The default leaves a
            view time to answer before gunicorn kills its worker. A message that has timed out may
            still arrive.
    """

    def __init__(
        self, queue: str, *, payloads: S3Payloads | None = None, timeout: float = 20
    ) -> None:
        subject = type(self).__name__
        self._name = f"{Address.parse(subject, queue).name}-publisher"
        if payloads is not None:
            Validator(subject).instance("payloads", payloads, S3Payloads)
        self._timeout = Validator(subject).positive("timeout", timeout)
        self._make_publisher = partial(Publisher, queue, payloads=payloads)
        finalizer = weakref.finalize(self, background.forget, self._make_publisher)
        # Threads and exit handlers may still send while the process exits.
        finalizer.atexit = False

    def send(
        self,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
        delay: float | None = None,
    ) -> str:
        """Send *body* as `Publisher.send` does, and return the ID that SQS gave it.

        Raises:
            InvalidMessage: SQS would refuse the message, or it holds NaN or infinity.
            AwsError: The queue was not found, or SQS or S3 refused the message or didn't answer.
            RuntimeError: This thread runs Trio or an asyncio loop, which must not block.
            trio.Cancelled: The caller is a `def` handler, which was cancelled.
        """
        message = Outgoing(body, attributes=attributes, group=group, dedup_id=dedup_id, delay=delay)
        [result] = self._publish([without_wrapper(message)], [])
        return id_or_raise(result)

    def send_many(self, items: Iterable[object]) -> list[str]:
        """Send each body or `Outgoing` as `Publisher.send_many` does, and return the IDs in order.

        Raises:
            PublishError: Some were not sent; its `results` say which, and `failed` returns them.
            AwsError: The queue was not found, so none was sent.
            RuntimeError: This thread runs Trio or an asyncio loop, which must not block.
            trio.Cancelled: The caller is a `def` handler, which was cancelled.
        """
        event_ids: list[str] = []
        results = self._publish(as_outgoing(items), event_ids)
        return ids_or_raise(self._name, results, event_ids)

    def _publish(self, messages: Iterable[Outgoing], event_ids: list[str]) -> Results:
        if is_on_event_loop():
            raise RuntimeError(
                f"{self._name}: a BlockingPublisher would block this thread's event loop; list a "
                "Publisher in the App and await its send(), or call this one through "
                "trio.to_thread.run_sync or asyncio.to_thread"
            )
        # The items may come from a slow query, which must not use up the timeout.
        messages = list(messages)
        deadline = time.monotonic() + self._timeout
        with background.using(self._make_publisher) as publisher:
            return publisher.publish(messages, event_ids, deadline)
