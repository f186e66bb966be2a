"""Where messages go: the protocol that an outbox uses, and its form for a queue or a topic."""

import hashlib
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

import msgspec
import trio

from .. import LifecycleError, Outcome, Stage
from ..aws import AwsClient, AwsError
from ..aws._errors import Code
from ..lowlevel import Observe, RepeatedFault, describe_error, get_logger
from .batching import MESSAGE_FAULTS, BatchSender
from .calls import TargetAddress
from .content import InvalidMessage, encode_attributes
from .event_ids import new_event_id, remove_stamp
from .outgoing import Encoded, Outgoing, SendLimits
from .payloads import S3Payloads
from .pending import PendingMessage, SendRequest
from .pointer import SIZE_ATTRIBUTE
from .send_results import Results, id_or_raise
from .transfer import upload
from .wire import MAX_BYTES, Entry

logger = get_logger("trioruntime")

# A message in its final form with its size, or the reason why it cannot be sent.
Checked = tuple[Encoded, int] | InvalidMessage


class Destination(Protocol):
    """Takes a message that is encoded now and sent later, perhaps by another process.

    Only `send` needs Trio and an open publisher. Any thread may use the rest at any time.

    Attributes:
        kind: A word such as "queue". An outbox stores it with the publisher's default name.
        region: Where it is, or `None` while that is not known. An outbox stores this too.
        account: The same for the ID of its owner.
        fifo: Whether it keeps each group in order.
    """

    kind: str
    region: str | None
    account: str | None
    fifo: bool

    def encode(self, message: Outgoing, *, reserved: int = 0) -> Encoded:
        """Return *message* in its final form with the caller's trace, or raise `InvalidMessage`.

        Room is left for *reserved* more attributes of up to `RESERVED_ATTRIBUTE_BYTES` each. An
        outbox stores only the body, attributes, group and subject. If `fifo`, require a group.
        """

    def needs_upload(self, message: Encoded) -> bool:
        """Say whether the body of *message* must be stored before it can be sent."""

    async def send(self, messages: Iterable[Encoded]) -> Results:
        """Send *messages* with nothing added, and return the ID or the error of each, in order.

        Return errors, and do not raise them. An outbox parks a row for an error that passes
        `is_message_fault`, such as `InvalidMessage`, and retries any other for ever. It makes
        several calls at once, each of up to ten messages, and sets no deadline on them.

        A message that is too large gets an `InvalidMessage`, and does not hold back its group.

        Raises:
            LifecycleError: The publisher is not open.
        """


def destination_of(publisher: object) -> Destination | None:
    """Return the destination of *publisher*. Any component with this attribute is a publisher."""
    return getattr(publisher, "_destination", None)


def is_message_fault(error: Exception) -> bool:
    """Say whether *error*, the result of a send, would recur for this message but not for others.

    An outage, throttling, a missing permission, queue or bucket, and a closed publisher are not
    the message's fault. Nor is the failure of an earlier message of its group.
    """
    if isinstance(error, AwsError):
        return error.matches(*MESSAGE_FAULTS)
    return isinstance(error, InvalidMessage)


class AwsDestination:
    """The `Destination` of a queue or a topic. It sends in shared batches within `open`.

    Args:
        name: Returns the publisher's name, which its App may change.
        limits: What it is taken to accept until it has been found. So `send` checks sizes again.
        entry: Returns a message as the service's batch call takes it.
    """

    # `open` sets these two.
    _client: AwsClient
    _observe: Observe

    def __init__(
        self,
        name: Callable[[], str],
        address: TargetAddress,
        limits: SendLimits,
        entry: Callable[[Encoded], Entry],
    ) -> None:
        self.kind: str = limits.kind
        self.region, self.account = address.region, address.account
        self.fifo = limits.fifo
        self.sender: BatchSender | None = None
        self._name = name
        self._address = address
        # `open` replaces this. Other threads may read it, as it is immutable.
        self._limits = limits
        self._entry = entry
        self._trace_fault = RepeatedFault(logger, clock=time.monotonic)

    @asynccontextmanager
    async def open(
        self, aws: AwsClient, observe: Observe, *, service: str, strict_order: bool
    ) -> AsyncIterator[None]:
        """Find the queue or topic, and send to it within the block. Its end flushes the sends."""
        target = await self._address.resolve(aws)
        limits = self._limits.updated_from(await target.attributes_if_allowed())
        if limits.payloads is not None:
            await aws.prepare("s3")
        self.region = self.region or await aws._region_for(service.lower())
        self.account = self.account or target.account
        self._limits, self._client, self._observe = limits, aws, observe
        self.sender = BatchSender(
            self._name(),
            target.send,
            service=service,
            # A topic's limit on one message is also its limit on the sum of a batch.
            max_bytes=limits.max_bytes if self.kind == "topic" else MAX_BYTES,
            strict_order=strict_order,
            observe=observe,
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.sender.run, name=f"{self._name()} batch sender")
            yield
            await self.sender.close()
            nursery.cancel_scope.cancel()

    def require_sender(self) -> BatchSender:
        sender = self.sender
        if sender is None or sender.closed:
            raise LifecycleError(f"{self._name()} is not open; list it before whatever uses it")
        return sender

    def encode(self, message: Outgoing, *, reserved: int = 0) -> Encoded:
        encoded, _ = self._limits.encode(message, self._trace_attributes(), reserved=reserved)
        return encoded

    def encode_each(self, messages: Iterable[Outgoing], event_ids: list[str]) -> Iterator[Checked]:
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

    def needs_upload(self, message: Encoded) -> bool:
        limits = self._limits
        return limits.payloads is not None and limits.goes_to_s3(message.size(), message.attributes)

    async def send(self, messages: Iterable[Encoded]) -> Results:
        return await self.publish(map(self._check_again, messages))

    async def send_one(self, message: Outgoing) -> str:
        """Encode and `publish` one message. This is the common case, which a loop would slow."""
        sender = self.require_sender()
        await trio.lowlevel.checkpoint_if_cancelled()
        event_id = message._event_id or new_event_id()
        try:
            encoded, size = self._limits.encode(
                message, self._trace_attributes(), event_id=event_id
            )
        except InvalidMessage:
            self._observe(Stage.SEND, Outcome.FAILURE)
            raise
        request = SendRequest()
        pending = self._make_pending(encoded, size, request, 0)
        await sender.put(pending)
        await request.wait()
        return id_or_raise(pending.result)

    async def publish(self, messages: Iterable[Checked]) -> Results:
        """Send *messages*, and return the ID or the error of each, in order."""
        submitted: list[PendingMessage] = []
        await self._submit_and_wait(messages, submitted)
        return [pending.result for pending in submitted]

    async def publish_within(self, seconds: float, messages: list[Checked]) -> Results:
        """Like `publish`, but a message with no result after *seconds* gets an error."""
        submitted: list[PendingMessage] = []
        with trio.move_on_after(seconds):
            await self._submit_and_wait(messages, submitted)
        text = f"{self._name()}: AWS did not answer within the timeout; the message may yet arrive"
        late = AwsError(text, code=Code.TIMEOUT, retryable=True)
        results = [pending.result or late for pending in submitted]
        rest = messages[len(submitted) :]
        return results + [each if isinstance(each, InvalidMessage) else late for each in rest]

    async def _submit_and_wait(
        self, messages: Iterable[Checked], submitted: list[PendingMessage]
    ) -> None:
        sender = self.require_sender()
        # `put` is usually no checkpoint. Without this, a task that is already cancelled would
        # still send its messages.
        await trio.lowlevel.checkpoint_if_cancelled()
        request = SendRequest()
        for position, checked in enumerate(messages):
            if isinstance(checked, InvalidMessage):
                # An invalid message never reaches the sender, and does not stop the others.
                self._observe(Stage.SEND, Outcome.FAILURE)
                pending = PendingMessage({}, size=0, group=None, request=request, result=checked)
            else:
                pending = self._make_pending(*checked, request, position)
                await sender.put(pending)
            submitted.append(pending)
        await request.wait()

    def _check_again(self, message: Encoded) -> Checked:
        size = message.size()
        try:
            self._limits.check_size(size, message.attributes)
        except InvalidMessage as error:
            return error
        return message, size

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
        payload = message.body.encode()
        dedup_id = message.dedup_id
        if self.fifo and dedup_id is None:
            # AWS would hash the pointer, which is new each time. This is the ID that it would
            # have made from the body.
            dedup_id = hashlib.sha256(payload).hexdigest()
        pointer = await upload(self._client, payloads, payload, key=message.payload_key)
        pointing = msgspec.structs.replace(
            message,
            body=pointer,
            attributes=message.attributes | encode_attributes({SIZE_ATTRIBUTE: len(payload)}),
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
            text = "%s: sending without a trace, because OpenTelemetry's propagator raised %s"
            self._trace_fault.warning(text, self._name(), describe_error(error))
            return {}
        return attributes
