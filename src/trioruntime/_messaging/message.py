"""A message as a handler sees it, and the verdicts that it can be given."""

import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from .._core.unawaited import raise_if_await_forgotten
from ..lowlevel import Validator, get_logger
from .event_ids import event_id_of
from .pointer import without_size
from .wire import MAX_DELAY, MAX_VISIBILITY, NOTE, Received

logger = get_logger("trioruntime")

T = TypeVar("T", covariant=True)

# How the names of the attributes begin that this package sends for its own use.
RESERVED_PREFIX = "trioruntime."


class Action(enum.StrEnum):
    """What is to become of a message."""

    ACK = "ack"
    RETRY = "retry"
    REJECT = "reject"
    DEFER = "defer"


@dataclass(frozen=True, kw_only=True, slots=True)
class Verdict:
    """An action. A retry with no *delay* waits for the visibility to run out."""

    action: Action
    delay: float | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Postpone(Verdict):
    """The message is not due yet. It is deferred or, on a FIFO queue, held under the heartbeat."""

    action: Action = Action.DEFER


@dataclass(frozen=True, kw_only=True, slots=True)
class GiveUp(Verdict):
    """The message must not run again. It is rejected or, with no dead-letter queue, deleted."""

    action: Action = Action.REJECT


# Delete the message. This is the only verdict whose action is ACK, so it is compared with `is`.
DELETE = Verdict(action=Action.ACK)
# Make the message visible again at once.
RELEASE = Verdict(action=Action.RETRY, delay=0)
# Send nothing to SQS, so that the message reappears when its visibility timeout runs out.
EXPIRE = Verdict(action=Action.RETRY)
# Retry after the delay that the consumer's `retry` option gives. It is compared with `is`.
AS_CONFIGURED = Verdict(action=Action.RETRY)


def standing_verdict(earlier: Verdict | None, later: Verdict) -> Verdict:
    """Return the verdict that counts, for a handler that has just given *later*.

    The first one stands. But an `ack()` gives way to a verdict from an `except` block, because the
    work that it acknowledged has failed since.
    """
    if earlier is None or (earlier is DELETE and sys.exception() is not None):
        return later
    return earlier


def retry_after(delay: float | None, message_id: str) -> Verdict:
    """Return the verdict of a retry. A *delay* past SQS's limit is cut to it, with a warning."""
    if delay is not None and delay > MAX_VISIBILITY:
        text = "message %s returns %d s after its receive, which is SQS's limit, and not in %.0f s"
        logger.warning(text, message_id, MAX_VISIBILITY, delay)
        delay = MAX_VISIBILITY
    return Verdict(action=Action.RETRY, delay=delay)


class Delivery(Protocol):
    """The state that a `Message` reads: a consumer's `Lease`, or a test's `FakeDelivery`."""

    received: Received
    attempt: int
    given: Verdict | None
    saw_stopping: bool

    @property
    def body(self) -> Any: ...

    @property
    def receive_count(self) -> int: ...

    @property
    def is_pointer(self) -> bool: ...

    def read_stopping(self) -> bool: ...

    def submit(self, verdict: Verdict, *, now: bool = False) -> None: ...


class Message(Generic[T]):
    """One delivery of a message, whose body has been decoded as `T`.

    Returning from the handler acknowledges it, and raising fails it. The verdict methods choose
    something else. They take effect once the handler has ended, any thread may call them, and the
    first verdict stands.
    """

    __slots__ = ("_body", "_delivery", "_raw")

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        # A lease drops a large body once it is handled, but the user may keep this object.
        self._body: T = delivery.body
        self._raw = delivery.received.body

    def __repr__(self) -> str:
        return f"<Message {self.id}>"

    @property
    def body(self) -> T:
        """The decoded body."""
        return self._body

    @property
    def raw(self) -> str:
        """The body as SQS holds it. For a payload that was fetched from S3, that is its pointer."""
        return self._raw

    @property
    def id(self) -> str:
        """The ID that SQS gave the message, which is the same on every delivery."""
        return self._delivery.received.first_id

    @property
    def event_id(self) -> str:
        """The ID that every copy of the event shares, which an inbox uses by default.

        It is the first of these that exists: the ID that a publisher or an outbox sent with it,
        an EventBridge event's `id`, an SNS envelope's `MessageId`, and SQS's ID.
        """
        return event_id_of(self._delivery.received)

    @property
    def receive_count(self) -> int:
        """How often the message has been received, this time included.

        A retry for which the consumer kept the message, as on a FIFO queue, counts as a receive.
        """
        return self._delivery.receive_count

    @property
    def attempt(self) -> int:
        """How many tries of its own the message has had, this one included, as far as is known.

        A receive does not count if a stop, an outage or another message kept it from a whole try.
        """
        return self._delivery.attempt

    @property
    def sent_at(self) -> datetime:
        """When SQS accepted the message, in UTC."""
        return datetime.fromtimestamp(self._delivery.received.first_sent_timestamp / 1000, UTC)

    @property
    def group(self) -> str | None:
        """The FIFO group or, on a standard queue, the tenant."""
        return self._delivery.received.attributes.message_group_id

    @property
    def attributes(self) -> Mapping[str, str | bytes]:
        """The sender's attributes: `bytes` for those of type Binary, and otherwise `str`.

        They can be sent on with another body. So they hold no `trioruntime.*` name, and not the
        size of a payload that was fetched from S3.
        """
        values = self._delivery.received.attribute_values()
        attributes = {name: values[name] for name in values if not name.startswith(RESERVED_PREFIX)}
        return without_size(attributes) if self._delivery.is_pointer else attributes

    @property
    def dead_letter(self) -> Mapping[str, Any] | None:
        """The note of the consumer that made this a dead letter, with keys such as `reason`."""
        attribute = (self._delivery.received.message_attributes or {}).get(NOTE)
        if attribute is None:
            return None
        try:
            return msgspec.json.decode(attribute.value, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def trace_header(self) -> str | None:
        """The system attribute `AWSTraceHeader`, in which AWS passes on an X-Ray trace."""
        return self._delivery.received.attributes.aws_trace_header

    @property
    def stopping(self) -> bool:
        """Whether the drain has begun, so that a long handler should wind up.

        A handler that has read this as true counts as interrupted, unless it gives a verdict. So
        one that finishes its work all the same must call `ack`. A later `ack` by middleware does
        not count for that.
        """
        return self._delivery.read_stopping()

    @property
    def verdict(self) -> Verdict | None:
        """The verdict that the handler has given, if there is one yet."""
        return self._delivery.given

    def ack(self, *, now: bool = False) -> None:
        """Delete the message once the handler has returned. If it raises, this is void.

        Args:
            now: Delete it at once, whatever follows. This is for at-most-once work.

        Raises:
            RuntimeError: The handler has called a method such as `send` and not awaited it.
        """
        raise_if_await_forgotten()
        self._delivery.submit(DELETE, now=now)

    def retry(self, delay: float | None = None) -> None:
        """Have it delivered again after *delay* seconds, or as the consumer's `retry` says.

        This is a try of the message's own, so on the last that is allowed it makes a dead letter.
        SQS hides a message for at most 12 hours, so a longer delay is cut, with a warning.
        """
        if delay is None:
            self._delivery.submit(AS_CONFIGURED)
        else:
            Validator("Message.retry").between("delay", delay, 0)
            self._delivery.submit(retry_after(delay, self.id))

    def defer(self, delay: float) -> None:
        """Have a copy delivered after *delay* seconds, up to 900, without using up a receive.

        The original is deleted once SQS has accepted the copy. On a FIFO queue the message fails.
        """
        Validator("Message.defer").between("delay", delay, 0, MAX_DELAY, "seconds (SQS's limit)")
        self._delivery.submit(Verdict(action=Action.DEFER, delay=delay))

    def reject(self, reason: str) -> None:
        """Move it to the `dead_letter` queue, or the redrive target. With neither, it fails."""
        self._delivery.submit(Verdict(action=Action.REJECT, reason=str(reason)))
