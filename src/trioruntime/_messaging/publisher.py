"""What `Publisher` and `TopicPublisher` share: each message is checked and put in a `BatchSender`.

`_fifo`, `_encode`, `_send_encoded` and `is_message_fault` are for code of this distribution that
stores a message now and sends it later.
"""

import abc
import dataclasses
import hashlib
import os
import sys
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Unpack

import msgspec
import sniffio
import trio

from .. import ComponentOptions, LifecycleError, Outcome, Stage, Statistics
from .._core.portal import PortalCall
from .._core.threads import is_on_event_loop
from .._core.unawaited import call_watched, mark_async
from ..aws import AwsClient, AwsComponent, AwsError
from ..lowlevel import Validator, describe_error, get_logger, should_log
from .batching import MESSAGE_FAULTS, BatchSender, SendBatch
from .content import InvalidMessage, encode_attributes
from .outgoing import Encoded, Outgoing, SendLimits, as_outgoing, without_wrapper
from .payloads import S3Payloads
from .pending import PendingMessage, SendRequest
from .send_results import Results, id_or_raise, ids_or_raise
from .stamps import new_event_id, remove_stamp
from .transfer import upload
from .wire import MAX_BATCH, Entry

logger = get_logger("trioruntime")

# A message in its final form with its size, or the reason why it cannot be sent.
Checked = tuple[Encoded, int] | InvalidMessage


def is_message_fault(error: Exception) -> bool:
    """Say whether *error*, the result of a send, would recur for this message but not for others.

    An outage, throttling, a missing permission, queue or bucket, and a closed publisher are not
    the message's fault. Nor is the failure of an earlier message of its group.
    """
    if isinstance(error, AwsError):
        return error.matches(*MESSAGE_FAULTS)
    return isinstance(error, InvalidMessage)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Destination:
    """A queue or topic that has been found.

    Attributes:
        limits: What it accepts in one message.
        max_batch_bytes: How many bytes it accepts in one call.
    """

    send_batch: SendBatch
    limits: SendLimits
    max_batch_bytes: int


class BasePublisher(AwsComponent, abc.ABC):
    """Sends messages in shared batches, from its start until its close.

    Args:
        limits: What the destination is taken to accept until it has been found.
        region: The destination's region, if its address gives one.
    """

    backend: str

    def __init__(
        self,
        limits: SendLimits,
        *,
        region: str | None,
        aws: AwsClient | None,
        strict_order: bool,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(aws=aws, **options)
        if limits.payloads is not None:
            Validator(self).instance("payloads", limits.payloads, S3Payloads)
        self._region = region
        self._strict_order = Validator(self).instance("strict_order", strict_order, bool)
        # `open` replaces these five. Other threads may read `_limits`, which is immutable.
        self._limits = limits
        self._client: AwsClient | None = None
        self._sender: BatchSender | None = None
        self._trio_token: trio.lowlevel.TrioToken | None = None
        self._pid: int | None = None
        self._trace_failures = 0

    @abc.abstractmethod
    async def _find_destination(self, aws: AwsClient) -> Destination:
        """Find the queue or topic, or raise an `AwsError` that says what to check."""

    @staticmethod
    @abc.abstractmethod
    def _entry(message: Encoded) -> Entry:
        """Return *message* as the destination's batch call takes it."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with self.open_client(region=self._region) as aws:
            destination = await self._find_destination(aws)
            if destination.limits.payloads is not None:
                await aws.prepare("s3")
            self._limits = destination.limits
            self._client = aws
            # These are set before the sender, because other threads read them once they see that.
            self._trio_token = trio.lowlevel.current_trio_token()
            self._pid = os.getpid()
            self._sender = BatchSender(
                self.name,
                destination.send_batch,
                service=self.backend.upper(),
                max_entries=MAX_BATCH,
                max_bytes=destination.max_batch_bytes,
                strict_order=self._strict_order,
                observe=self.observe,
            )
            # The sender runs in `open` and not in `work`, because other components still send
            # while they drain, and `work` is stopped by then.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._sender.run, name=f"{self.name} batch sender")
                yield
                await self._sender.close()
                nursery.cancel_scope.cancel()

    @mark_async
    def send_many(self, items: Iterable[object]) -> Coroutine[Any, Any, list[str]]:
        """Send each body or `Outgoing`, and return the IDs in order.

        Once a message of a FIFO group has failed at AWS, the later messages of that group fail
        too, so that sending the failed ones again keeps the order.

        Raises:
            PublishError: Some were not sent; its `results` say which, and `failed` returns them.
            LifecycleError: The publisher is not open.
        """
        return call_watched(self, "send_many", self._send_many, items)

    def send_many_sync(self, items: Iterable[object]) -> list[str]:
        """Like `send_many`, for a `def` handler or any other thread. It blocks as `send_sync` does.

        All of *items* are read and encoded in the calling thread before the first is sent.
        """
        self._require_plain_thread("send_many")
        event_ids: list[str] = []
        checked = self._encode_each(as_outgoing(items), event_ids)
        results = self._call_from_outside(checked).wait_in_thread()
        return ids_or_raise(self.name, results, event_ids)

    async def _send_many(self, items: Iterable[object]) -> list[str]:
        event_ids: list[str] = []
        checked = self._encode_each(as_outgoing(items), event_ids)
        if self._is_in_own_run():
            results = await self._publish(checked)
        else:
            results = await self._call_from_outside(checked).wait_in_loop()
        return ids_or_raise(self.name, results, event_ids)

    def statistics(self) -> Statistics:
        """`buffered_events` counts the sends that AWS has not answered yet."""
        pending = self._sender.pending_count if self._sender else 0
        return dataclasses.replace(super().statistics(), buffered_events=pending)

    @property
    def _fifo(self) -> bool:
        """Whether the destination keeps each group in order. This is known before the start."""
        return self._limits.fifo

    def _encode(self, message: Outgoing, *, reserved: int = 0) -> Encoded:
        """Check *message*, and return its final form with the caller's trace context.

        Room is left for *reserved* more attributes of up to `RESERVED_ATTRIBUTE_BYTES` each. This
        does no I/O, and any thread may call it at any time. Before the start it applies the
        service's default limits, so `_send_encoded` checks the size again.

        Raises:
            InvalidMessage: AWS would refuse the message.
        """
        encoded, _ = self._limits.encode(message, self._trace_attributes(), reserved=reserved)
        return encoded

    async def _send_encoded(self, messages: Iterable[Encoded]) -> list[str | Exception]:
        """Send *messages* with nothing added, and return the ID or the error of each, in order.

        A message that is too large gets an `InvalidMessage`, and does not hold back its group.

        Raises:
            LifecycleError: The publisher is not open.
        """
        return await self._publish(map(self._check_again, messages))

    def _check_again(self, message: Encoded) -> Checked:
        size = message.size()
        try:
            self._limits.check_size(size, message.attributes)
        except InvalidMessage as error:
            return error
        return message, size

    def _encode_each(self, messages: Iterable[Outgoing], event_ids: list[str]) -> Iterator[Checked]:
        """Encode each of *messages* when it is asked for, and append its ID to *event_ids*."""
        limits, trace = self._limits, self._trace_attributes()
        for message in messages:
            event_ids.append(message._event_id or new_event_id())
            checked: Checked
            try:
                checked = limits.encode(message, trace, event_id=event_ids[-1])
            except InvalidMessage as error:
                checked = error
            yield checked

    async def _send_one(self, message: Outgoing) -> str:
        message = without_wrapper(message)
        if not self._is_in_own_run():
            call = self._call_from_outside(self._encode_each([message], []))
            [result] = await call.wait_in_loop()
            return id_or_raise(result)
        # This is `_publish` for one message. It is the common case, and the loop would slow it.
        sender = self._require_sender()
        await trio.lowlevel.checkpoint_if_cancelled()
        event_id = message._event_id or new_event_id()
        try:
            encoded, size = self._limits.encode(
                message, self._trace_attributes(), event_id=event_id
            )
        except InvalidMessage:
            self.observe(Stage.SEND, Outcome.FAILURE)
            raise
        request = SendRequest()
        pending = self._make_pending(encoded, size, request, 0)
        await sender.put(pending)
        await request.wait()
        return id_or_raise(pending.result)

    def _send_one_sync(self, message: Outgoing) -> str:
        self._require_plain_thread("send")
        call = self._call_from_outside(self._encode_each([without_wrapper(message)], []))
        [result] = call.wait_in_thread()
        return id_or_raise(result)

    def _is_in_own_run(self) -> bool:
        """Say whether the caller is a task of the Trio run that opened this publisher."""
        return (
            sniffio.current_async_library() == "trio"
            and trio.lowlevel.current_trio_token() is self._trio_token
        )

    def _require_plain_thread(self, method: str) -> None:
        # A child of Trio's thread may seem to be on its loop, so the fork is named first.
        self._require_own_process()
        if is_on_event_loop():
            raise RuntimeError(
                f"{self.name}: {method}_sync() would block this thread's event loop; "
                f"in async code, await {method}()"
            )

    def _require_own_process(self) -> None:
        """Refuse a forked child, which has no Trio thread to send for it."""
        if self._pid not in (None, os.getpid()):
            raise LifecycleError(
                f"{self.name} cannot send from a process made by a fork; send from the parent, "
                "or open a new publisher in the child"
            )

    def _require_sender(self) -> BatchSender:
        sender = self._sender
        if sender is None or sender.closed:
            raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")
        return sender

    def _call_from_outside(self, messages: Iterator[Checked]) -> PortalCall[Results]:
        """Return the call that sends *messages* for a thread or another event loop.

        They are all read, and so encoded, here. The trace context is then the caller's, and the
        caller's objects, such as a query that runs when it is iterated, stay off Trio's thread.
        """
        self._require_own_process()
        self._require_sender()
        assert self._trio_token is not None, "`open` sets the token before the sender"
        return PortalCall(self.name, self._trio_token, partial(self._publish, list(messages)))

    async def _publish(self, messages: Iterable[Checked]) -> Results:
        """Send *messages*, and return the ID or the error of each, in order."""
        sender = self._require_sender()
        # `put` is usually no checkpoint. Without this, a task that is already cancelled would
        # still send its messages.
        await trio.lowlevel.checkpoint_if_cancelled()
        request = SendRequest()
        submitted: list[PendingMessage] = []
        for position, checked in enumerate(messages):
            if isinstance(checked, InvalidMessage):
                # An invalid message never reaches the sender, and does not stop the others.
                self.observe(Stage.SEND, Outcome.FAILURE)
                pending = PendingMessage({}, size=0, group=None, request=request, result=checked)
            else:
                pending = self._make_pending(*checked, request, position)
                await sender.put(pending)
            submitted.append(pending)
        await request.wait()
        return [pending.result for pending in submitted]

    def _make_pending(
        self, message: Encoded, size: int, request: SendRequest, position: int
    ) -> PendingMessage:
        limits = self._limits
        # A standard queue or topic takes a group too, but does not keep it in order.
        group = message.group if limits.fifo else None
        store = fallback = None
        if limits.payloads is not None and limits.goes_to_s3(size, message.attributes):
            entry, store = {}, partial(self._upload, limits.payloads, message)
        else:
            entry = self._entry(message)
            if limits.payloads is not None and limits.may_need_s3(size, message.attributes):
                # The entry shares the attributes, from which `remove_stamp` takes the event ID.
                whole = msgspec.structs.replace(message, attributes=dict(message.attributes))
                fallback = partial(self._upload, limits.payloads, whole)
        # The event ID must not be what takes the message over the limit.
        remove_optional = remove_stamp if message.stamped and limits.may_refuse(size) else None
        return PendingMessage(
            entry,
            size,
            group,
            request,
            position,
            upload=store,
            remove_optional=remove_optional,
            fallback=fallback,
        )

    async def _upload(self, payloads: S3Payloads, message: Encoded) -> tuple[Entry, int]:
        """Store the body of *message*, and return the entry that points to it, with its size."""
        assert self._client is not None, "`open` sets the client before it starts the sender"
        payload = message.body.encode()
        dedup_id = message.dedup_id
        if self._fifo and dedup_id is None:
            # AWS would hash the pointer, which is new each time. This is the ID that it would
            # have made from the body.
            dedup_id = hashlib.sha256(payload).hexdigest()
        stored = await upload(self._client, payloads, payload, key=message.payload_key)
        pointing = msgspec.structs.replace(
            message,
            body=stored.body,
            attributes=message.attributes | encode_attributes(stored.attributes),
            dedup_id=dedup_id,
        )
        return self._entry(pointing), pointing.size()

    def _trace_attributes(self) -> dict[str, str]:
        """Return what OpenTelemetry's global propagator writes for the current span and baggage."""
        # OpenTelemetry is optional. If the program has not imported it, there is neither.
        context = sys.modules.get("opentelemetry.context")
        attributes: dict[str, str] = {}
        if not (context and context.get_current()):
            return attributes
        try:
            # The import raises if OTEL_PROPAGATORS names a propagator that is not installed.
            from opentelemetry import propagate

            propagate.inject(attributes)
        except Exception as error:
            self._trace_failures += 1
            if should_log(self._trace_failures):
                logger.warning(
                    "%s: sending without a trace, because OpenTelemetry's propagator raised %s",
                    self.name,
                    describe_error(error),
                )
            return {}
        return attributes
