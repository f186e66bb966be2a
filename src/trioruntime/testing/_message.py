"""A message for calling a handler directly."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from .._messaging.wire import Received
    from ..sqs import Message, Verdict

T = TypeVar("T")


@dataclass
class FakeDelivery:
    """A `Delivery` with no consumer. It records the verdict, and sends nothing."""

    received: Received
    body: Any
    stopping: bool
    attempt: int
    receive_count: int
    given: Verdict | None = None
    saw_stopping: bool = False
    is_pointer: bool = False

    def read_stopping(self) -> bool:
        self.saw_stopping = self.stopping
        return self.stopping

    def submit(self, verdict: Verdict, *, now: bool = False) -> None:
        from .._messaging.message import standing_verdict

        self.given = standing_verdict(self.given, verdict)


def message(
    body: T,
    *,
    raw: str | None = None,
    attributes: Mapping[str, str | bytes] | None = None,
    receive_count: int = 1,
    attempt: int | None = None,
    group: str | None = None,
    id: str | None = None,
    stopping: bool = False,
) -> Message[T]:
    """Return a `Message` with this decoded *body*. Its `verdict` says what the handler asked.

    *raw* is needed only for a body that has no JSON form. *attempt* defaults to *receive_count*.
    """
    # Every run of pytest loads this module, so it imports nothing heavy until it is used.
    from .._messaging.content import encode_attributes
    from .._messaging.outgoing import encode_body
    from .._messaging.wire import Received, SystemAttributes
    from ..sqs import Message

    system = SystemAttributes(
        approximate_receive_count=str(receive_count),
        sent_timestamp=str(time.time_ns() // 10**6),
        message_group_id=group,
    )
    encoded = encode_attributes(attributes or {})
    received = Received(
        message_id=id or str(uuid.uuid4()),
        receipt_handle="",
        body=raw or encode_body(body, allow_nan=True),
        attributes=system,
        message_attributes=encoded,
    )
    return Message(FakeDelivery(received, body, stopping, attempt or receive_count, receive_count))
