"""A message as a handler sees it, and the verdicts that it can be given."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, Protocol, TypeVar, cast

from .._core.settings import Settings
from ._wire import Received

T = TypeVar("T", covariant=True)


class Action(enum.StrEnum):
    """What is to become of a message."""

    ACK = "ack"
    RETRY = "retry"
    REJECT = "reject"


@dataclass(frozen=True, kw_only=True, slots=True)
class Verdict:
    """An action. A retry with no *delay* waits for the visibility to run out."""

    action: Action
    delay: float | None = None
    reason: str | None = None


DELETE = Verdict(action=Action.ACK)
RELEASE = Verdict(action=Action.RETRY, delay=0)
EXPIRE = Verdict(action=Action.RETRY)


class Delivery(Protocol):
    """What stands behind a `Message`."""

    received: Received
    body: Any
    verdict: Verdict | None

    @property
    def stopping(self) -> bool: ...

    def submit(self, verdict: Verdict) -> None: ...


class Message(Generic[T]):
    """One delivery of a message, whose body has been decoded as `T`.

    Returning from the handler acknowledges it, and raising fails it. The verdict methods decide
    sooner: they act at once, from any thread, and the first verdict stands.
    """

    __slots__ = ("_delivery",)

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery

    def __repr__(self) -> str:
        return f"<Message {self.id}>"

    @property
    def body(self) -> T:
        """The decoded body."""
        return cast(T, self._delivery.body)

    @property
    def raw(self) -> str:
        """The body as SQS holds it."""
        return self._delivery.received.body

    @property
    def id(self) -> str:
        """SQS's ID, which is the same on every delivery."""
        return self._delivery.received.message_id

    @property
    def receive_count(self) -> int:
        """How often the message has been received, this time included."""
        return self._delivery.received.attributes.receive_count

    @property
    def sent_at(self) -> datetime:
        """When SQS accepted the message, in UTC."""
        milliseconds = int(self._delivery.received.attributes.sent_timestamp)
        return datetime.fromtimestamp(milliseconds / 1000, UTC)

    @property
    def group(self) -> str | None:
        """The FIFO group or, on a standard queue, the tenant."""
        return self._delivery.received.attributes.message_group_id

    @property
    def attributes(self) -> Mapping[str, str | bytes]:
        """The sender's attributes: `bytes` for those of type Binary, and otherwise `str`."""
        return self._delivery.received.attribute_values()

    @property
    def stopping(self) -> bool:
        """Whether the drain has begun, so that a long handler should wind up."""
        return self._delivery.stopping

    @property
    def verdict(self) -> Verdict | None:
        """The verdict that stands, if there is one yet."""
        return self._delivery.verdict

    def ack(self) -> None:
        """Delete the message."""
        self._delivery.submit(DELETE)

    def retry(self, delay: float | None = None) -> None:
        """Have it delivered again after *delay* seconds, or as the consumer's `retry` says."""
        if delay is not None:
            Settings("Message.retry").between("delay", delay, 0)
        self._delivery.submit(Verdict(action=Action.RETRY, delay=delay))

    def reject(self, reason: str) -> None:
        """Move it to the `dead_letter` queue, or the redrive target. With neither, it fails."""
        self._delivery.submit(Verdict(action=Action.REJECT, reason=str(reason)))
