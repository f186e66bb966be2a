"""A message for calling a handler directly."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from ..sqs import Message, Verdict
    from ..sqs._wire import Received

T = TypeVar("T")


@dataclass
class FakeDelivery:
    """A `Delivery` with no consumer. It records the first verdict, and sends nothing."""

    received: Received
    body: Any
    stopping: bool
    verdict: Verdict | None = None

    def submit(self, verdict: Verdict) -> None:
        if self.verdict is None:
            self.verdict = verdict


def message(
    body: T,
    *,
    raw: str | None = None,
    attributes: Mapping[str, str | bytes] | None = None,
    receive_count: int = 1,
    group: str | None = None,
    id: str | None = None,
    stopping: bool = False,
) -> Message[T]:
    """Return a `Message` with this decoded *body*. Its `verdict` says what the handler asked.

    *raw* is needed only for a body that has no JSON form.
    """
    # Every run of pytest loads this module, so it imports nothing heavy until it is used.
    from ..sqs import Message
    from ..sqs._content import encode_attributes
    from ..sqs._outgoing import encode_body
    from ..sqs._wire import Received, SystemAttributes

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
    return Message(FakeDelivery(received, body, stopping))
