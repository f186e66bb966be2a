"""The list that a batch handler gets from a FIFO queue. There is no I/O here.

Once the handler has retried or rejected a message, the later messages of its group will run again
after it. A handler that went on to them now would use them out of order.
"""

from collections.abc import Iterator
from typing import Any

from .._message import DELETE, Message
from .lease import Lease


class FifoMessage(Message[Any]):
    """A message of a batch, and the message of its group that comes just *before* it there."""

    __slots__ = ("_before", "_was_read")

    def __init__(self, lease: Lease, before: "FifoMessage | None") -> None:
        super().__init__(lease)
        self._before = before
        self._was_read = False

    @property
    def body(self) -> Any:
        if not self._was_read and self._is_held_back():
            raise RuntimeError(
                f"message {self.id} must wait, because an earlier message of its FIFO group has "
                "been retried or rejected; loop once over the list that the handler was given, "
                "which leaves such messages out"
            )
        self._was_read = True
        return self._body

    def _is_held_back(self) -> bool:
        before = self._before
        while before is not None and before.verdict in (None, DELETE):
            before = before._before
        return before is not None


def fifo_messages(batch: list[Lease]) -> list[Message[Any]]:
    messages: list[Message[Any]] = []
    latest: dict[str | None, FifoMessage] = {}
    for lease in batch:
        message = latest[lease.group] = FifoMessage(lease, latest.get(lease.group))
        messages.append(message)
    return messages


class FifoBatch(list[Message[Any]]):
    """A list from which the first loop removes each message that is held back, as it gets there.

    Any later loop leaves the list alone, because the handler may be pairing it with results.
    """

    def __init__(self, messages: list[Message[Any]]) -> None:
        # Middleware may have retried or rejected a message already.
        super().__init__(message for message in messages if not _is_held_back(message))
        self._was_read = False

    def __getitem__(self, index: Any) -> Any:
        self._was_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Message[Any]]:
        was_read, self._was_read = self._was_read, True
        return super().__iter__() if was_read else self._first_loop()

    def _first_loop(self) -> Iterator[Message[Any]]:
        position = 0
        while position < len(self):
            if _is_held_back(self[position]):
                del self[position]
            else:
                yield self[position]
                position += 1


def _is_held_back(message: object) -> bool:
    return isinstance(message, FifoMessage) and message._is_held_back()
