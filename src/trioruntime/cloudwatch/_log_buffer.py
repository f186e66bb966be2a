"""Log events in memory, and PutLogEvents's rules for a batch. No I/O happens here."""

from collections import deque
from operator import attrgetter

import msgspec

from ._buffer import Batch, Buffer

OVERHEAD = 26  # What CloudWatch adds to the size of each event.
MAX_BATCH_BYTES = 2**20
MAX_BATCH_EVENTS = 10_000
MAX_SPAN = 24 * 3600 * 1000
MAX_TEXT_BYTES = 1_000_000 - OVERHEAD  # AWS says "1 MB", and this fits either reading of that.


class Event(msgspec.Struct, gc=False):
    timestamp: int  # In milliseconds.
    message: str


def size_of(text: str) -> int:
    return OVERHEAD + (len(text) if text.isascii() else len(text.encode()))


class LogBuffer(Buffer[Event]):
    """Holds up to *max_bytes*, as CloudWatch counts them. The oldest events make room."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = max_bytes
        self._full_at = min(MAX_BATCH_BYTES, max_bytes // 2)
        self._events: deque[Event] = deque()
        self._bytes = 0

    def add(self, timestamp: int, text: str) -> bool:
        """Take an event or count it as dropped, and return whether a batch is full."""
        cut = False
        if not (type(text) is str and text.isascii() and len(text) <= MAX_TEXT_BYTES):
            encoded = str.encode(text[: MAX_TEXT_BYTES + 1], errors="backslashreplace")
            text = encoded[:MAX_TEXT_BYTES].decode(errors="ignore")
            cut = len(encoded) > MAX_TEXT_BYTES
        size = size_of(text)
        with self.lock:
            if not text or size > self._max_bytes or self.closed:
                self.dropped += 1
                return False
            self._events.append(Event(timestamp, text))
            self.held += 1
            self.truncated += cut
            self._bytes += size
            if self._bytes > self._max_bytes:
                self._make_room()
            return self.has_full_batch()

    def entries(self) -> int:
        return self.held

    def has_full_batch(self) -> bool:
        return self._bytes >= self._full_at or self.held >= MAX_BATCH_EVENTS

    def _take(self) -> Batch[Event]:
        events, taken, room = self._events, list[Event](), MAX_BATCH_BYTES
        earliest = latest = events[0].timestamp
        while events and len(taken) < MAX_BATCH_EVENTS:
            event = events.popleft()  # First, since a finalizer that logs may come in between.
            at, size = event.timestamp, size_of(event.message)
            if at > latest:
                latest = at
            elif at < earliest:
                earliest = at
            if size > room or latest - earliest >= MAX_SPAN:
                events.appendleft(event)
                break
            room -= size
            self._bytes -= size
            taken.append(event)
        self.held -= len(taken)
        taken.sort(key=attrgetter("timestamp"))
        return Batch(taken, events=len(taken), entries=len(taken))

    def _put_back(self, batch: Batch[Event]) -> None:
        self._events.extendleft(reversed(batch.items))
        self.held += batch.events
        self._bytes += sum(size_of(event.message) for event in batch.items)
        self._make_room()

    def _make_room(self) -> None:
        while self._events and self._bytes > self._max_bytes:
            self._bytes -= size_of(self._events.popleft().message)
            self.held -= 1
            self.dropped += 1
