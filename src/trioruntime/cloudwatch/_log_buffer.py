"""Log events in memory, and PutLogEvents's rules for a batch. No I/O happens here."""

from collections import deque
from operator import attrgetter

import msgspec

from ._buffer import Batch, Buffer

# The bytes that CloudWatch adds to the size of each event.
EVENT_OVERHEAD = 26

# PutLogEvents's limits for one call: its size, its events, and the time from the earliest event to
# the latest.
MAX_BATCH_BYTES = 2**20
MAX_BATCH_EVENTS = 10_000
MAX_SPAN_MILLISECONDS = 24 * 3600 * 1000

# The longest text of one event. AWS gives the limit as "1 MB", and this fits whether that means
# 10**6 or 2**20 bytes.
MAX_TEXT_BYTES = 1_000_000 - EVENT_OVERHEAD


class LogEvent(msgspec.Struct, gc=False):
    """One log line, in the form that PutLogEvents takes."""

    timestamp: int  # In milliseconds since the epoch.
    message: str


def size_of(text: str) -> int:
    """Return the size of an event with this text, as CloudWatch counts it."""
    text_bytes = len(text) if text.isascii() else len(text.encode())
    return EVENT_OVERHEAD + text_bytes


def _make_sendable(text: str) -> tuple[str, bool]:
    """Return a plain `str` that is valid UTF-8 and fits in an event, and whether it was cut."""
    # Every character takes at least one byte, so this slice is enough to tell whether the text is
    # too long. Lone surrogates, which UTF-8 cannot hold, become escapes.
    encoded = str.encode(text[: MAX_TEXT_BYTES + 1], errors="backslashreplace")
    # The cut may fall inside a character, whose remaining bytes are then left out.
    sendable = encoded[:MAX_TEXT_BYTES].decode(errors="ignore")
    return sendable, len(encoded) > MAX_TEXT_BYTES


class LogBuffer(Buffer[LogEvent]):
    """Holds up to *max_bytes*, as CloudWatch counts them. Past that, it drops the oldest events."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = max_bytes
        # A small buffer counts as having a full batch at half its size, so that sending begins
        # before events are dropped.
        self._full_batch_bytes = min(MAX_BATCH_BYTES, max_bytes // 2)
        self._events: deque[LogEvent] = deque()
        # Invariant: this is the sum of `size_of` over `_events`.
        self._bytes = 0

    def add(self, timestamp: int, text: str) -> bool:
        """Take an event or count it as dropped, and return whether a batch is full."""
        truncated = False
        # Most lines need no change. A subclass of `str` does, because msgspec refuses it.
        if not (type(text) is str and text.isascii() and len(text) <= MAX_TEXT_BYTES):
            text, truncated = _make_sendable(text)
        size = size_of(text)
        with self.lock:
            # CloudWatch refuses a whole batch if one of its events is empty.
            if not text or size > self._max_bytes or self.closed:
                self.dropped += 1
                return False
            self._events.append(LogEvent(timestamp, text))
            self.buffered += 1
            if truncated:
                self.truncated += 1
            self._bytes += size
            if self._bytes > self._max_bytes:
                self._drop_oldest()
            return self.has_full_batch()

    def entries(self) -> int:
        return self.buffered

    def has_full_batch(self) -> bool:
        return self._bytes >= self._full_batch_bytes or self.buffered >= MAX_BATCH_EVENTS

    def _take(self, max_items: int) -> Batch[LogEvent]:
        events = self._events
        taken: list[LogEvent] = []
        bytes_left = MAX_BATCH_BYTES
        earliest = events[0].timestamp
        latest = earliest
        max_items = min(max_items, MAX_BATCH_EVENTS)
        while events and len(taken) < max_items:
            # The event is removed before it is examined. A finalizer that logs can run at any
            # point in this loop, and its `add` may drop the oldest event. If we looked first and
            # removed afterwards, we could remove a different event from the one that we measured.
            event = events.popleft()
            size = size_of(event.message)
            if event.timestamp > latest:
                latest = event.timestamp
            elif event.timestamp < earliest:
                earliest = event.timestamp
            if size > bytes_left or latest - earliest >= MAX_SPAN_MILLISECONDS:
                events.appendleft(event)
                break
            bytes_left -= size
            self._bytes -= size
            taken.append(event)
        self.buffered -= len(taken)
        # PutLogEvents requires the events of a batch to be in order of time.
        taken.sort(key=attrgetter("timestamp"))
        return Batch(taken, events=len(taken), entries=len(taken))

    def _put_back(self, batch: Batch[LogEvent]) -> None:
        self._events.extendleft(reversed(batch.items))
        self.buffered += batch.events
        self._bytes += sum(size_of(event.message) for event in batch.items)
        self._drop_oldest()

    def _drop_oldest(self) -> None:
        """Drop events until the buffer is within its limit."""
        while self._events and self._bytes > self._max_bytes:
            self._bytes -= size_of(self._events.popleft().message)
            self.buffered -= 1
            self.dropped += 1
