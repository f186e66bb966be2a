"""What `Writer` and `Notifier` are to Trio's requests, for those on an asyncio loop."""

import asyncio
from collections.abc import Callable

from .._writer import HIGH_WATER_MARK
from .loan import Loan


class LoopNotifier:
    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait_until(self, holds: Callable[[], object]) -> None:
        while not holds():
            if self._event is None:
                self._event = asyncio.Event()
            await self._event.wait()


class LoopWriter:
    """Writes what the socket takes at once, and passes the rest to Trio.

    Args:
        on_sent: Called when Trio has finished with such a rest, with whether it could write it.

    Attributes:
        pending_bytes: How many bytes are held here, or are with Trio.
    """

    def __init__(self, loan: Loan, on_sent: Callable[[bool], None]) -> None:
        self.pending_bytes = 0
        self._loan = loan
        self._on_sent = on_sent
        self._unsent: list[bytes] = []
        self._bytes_with_trio = 0
        self._closed = False
        self._room_freed = LoopNotifier()

    def write(self, data: bytes) -> None:
        self.hold(data)
        self.flush()

    def hold(self, data: bytes) -> None:
        if data and not self._closed:
            self._unsent.append(data)
            self.pending_bytes += len(data)

    def flush(self) -> None:
        if self._unsent and not self._bytes_with_trio:
            data = b"".join(self._unsent)
            self._unsent = []
            sent = self._loan.send(data)
            self.pending_bytes = self._bytes_with_trio = len(data) - sent
            if self.pending_bytes:
                self._loan.send_in_trio(data[sent:], self._resume)

    def is_full(self) -> bool:
        return self.pending_bytes >= HIGH_WATER_MARK

    async def wait_for_room(self) -> None:
        await self._room_freed.wait_until(lambda: not self.is_full() or self._closed)

    def close(self) -> None:
        """Drop any further output. What is held is still sent."""
        self._closed = True
        self.flush()
        self._room_freed.notify()

    def _resume(self, was_sent: bool) -> None:
        self.pending_bytes -= self._bytes_with_trio
        self._bytes_with_trio = 0
        if not was_sent:
            self._unsent, self.pending_bytes = [], 0
        self.flush()
        self._room_freed.notify()
        self._on_sent(was_sent)
