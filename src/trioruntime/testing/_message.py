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
class Pretence:
    received: Received
    body: Any
    stopping: bool
    verdict: Verdict | None = None

    def submit(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict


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
    from ..sqs._outgoing import encode_attributes, encode_body
    from ..sqs._wire import Received, SystemAttributes

    system = SystemAttributes(str(receive_count), str(time.time_ns() // 10**6), group)
    encoded = encode_attributes(attributes or {})
    received = Received(id or str(uuid.uuid4()), "", raw or encode_body(body), system, encoded)
    return Message(Pretence(received, body, stopping))
