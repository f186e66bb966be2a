"""The account that a buffer keeps of every event."""

import abc
import threading
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Batch(Generic[T]):
    """As many *items* as one call may carry. They hold *events*, and used up *entries*."""

    items: list[T]
    events: int
    entries: int


class Buffer(abc.ABC, Generic[T]):
    """A bounded store of events. Any thread may use it, while it holds `lock`.

    Attributes:
        held: The events that wait. Every other is `checked_out`, `sent` or `dropped`.
        closed: Whether it is too late for anything to be sent.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # A finalizer or signal handler may log while it is held.
        self.held = self.checked_out = self.sent = self.dropped = self.truncated = 0
        self.closed = False

    def check_out(self) -> Batch[T]:
        with self.lock:
            batch = self._take()
            self.checked_out = batch.events
        return batch

    def check_in(self, batch: Batch[T], rejected: int | None) -> None:
        """Count *batch* as sent but for the *rejected* events, or with `None`, as not sent."""
        with self.lock:
            self.checked_out = 0
            if rejected is None:
                self._put_back(batch)
            else:
                self.dropped += rejected
                self.sent += batch.events - rejected

    @abc.abstractmethod
    def entries(self) -> int:
        """Return the length of the line in which events wait. An entry may hold many."""

    @abc.abstractmethod
    def has_full_batch(self) -> bool: ...

    @abc.abstractmethod
    def _take(self) -> Batch[T]:
        """Remove a batch of the oldest events."""

    @abc.abstractmethod
    def _put_back(self, batch: Batch[T]) -> None:
        """Take back a batch that was not sent, as far as there is room."""
