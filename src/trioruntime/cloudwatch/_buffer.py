"""The base of the log and metric buffers, which counts what becomes of every event."""

import abc
import threading
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Batch(Generic[T]):
    """What one call to CloudWatch carries.

    Attributes:
        items: The log events or metric datums to send.
        events: How many log lines or samples the items hold.
        entries: By how much `Buffer.entries` fell when the batch was taken.
    """

    items: list[T]
    events: int
    entries: int


class Buffer(abc.ABC, Generic[T]):
    """A bounded store of events, which any thread may use.

    Invariant: while nobody holds `lock`, each event that was added is counted in exactly one of
    `buffered`, `checked_out`, `sent` and `dropped`. Only the buffer's own methods change these
    counts. Other code holds `lock` if it needs several of them to agree.

    Attributes:
        buffered: The events that wait to be sent.
        checked_out: The events in the batch that is being sent. There is one batch at a time.
        sent: The events that CloudWatch accepted.
        dropped: The events that will never be sent.
        truncated: The events that were cut to CloudWatch's size limit.
        closed: Whether the last flush has ended. Events that are added afterwards are dropped.
    """

    def __init__(self) -> None:
        # The lock is reentrant because a finalizer or a signal handler can interrupt the thread
        # that holds it, and log.
        self.lock = threading.RLock()
        self.buffered = 0
        self.checked_out = 0
        self.sent = 0
        self.dropped = 0
        self.truncated = 0
        self.closed = False

    def check_out(self, max_items: int) -> Batch[T]:
        """Remove a batch of up to *max_items* of the oldest items, to be passed to `check_in`."""
        with self.lock:
            batch = self._take(max_items)
            self.checked_out = batch.events
        return batch

    def check_in(self, batch: Batch[T], rejected: int | None) -> None:
        """Record what became of *batch*.

        Args:
            rejected: How many of its events were refused for good; the others count as sent.
                `None` means that the batch was not sent, and puts it back for another attempt.
        """
        with self.lock:
            self.checked_out = 0
            if rejected is None:
                self._put_back(batch)
            else:
                self.dropped += rejected
                self.sent += batch.events - rejected

    def close(self) -> None:
        """Count every event that is added from now on as dropped."""
        with self.lock:
            self.closed = True

    @abc.abstractmethod
    def entries(self) -> int:
        """Return how many entries wait to be sent.

        An entry is the unit that is sent oldest first: a log line, or a series with its samples.
        """

    @abc.abstractmethod
    def has_full_batch(self) -> bool:
        """Return whether there is enough to send a batch without waiting for the timer."""

    @abc.abstractmethod
    def _take(self, max_items: int) -> Batch[T]:
        """Remove a batch of the oldest events. The caller holds `lock`."""

    @abc.abstractmethod
    def _put_back(self, batch: Batch[T]) -> None:
        """Take back a batch that was not sent, as far as there is room. The caller holds `lock`."""
