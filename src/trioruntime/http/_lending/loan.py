"""A socket that Trio has lent to an asyncio loop. Both threads use this module."""

import math
import selectors
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol

import trio

from ...bridge._task import LoopHandle
from ...lowlevel import Notifier
from .._admission import Admission
from .._http1.state import Http1Event, Signal
from .._transport import RECEIVE_SIZE, SocketTransport


class Reader(Protocol):
    def read(self) -> None:
        """Take the input of a socket that is readable."""

    def advance(self) -> None:
        """Act on that input."""

    def abort(self) -> None:
        """Close the connection, because `advance` has raised."""


class Loan:
    """The loop's only way to the socket of *transport*. Once the loan is over, it does nothing.

    `wait` and `recall` are for Trio, and the other methods are for the loop.

    Attributes:
        idle_since: When the latest request ended, by Trio's clock.
    """

    def __init__(
        self,
        loop: LoopHandle,
        selector: selectors.BaseSelector,
        transport: SocketTransport,
        admission: Admission,
    ) -> None:
        self.is_over = False
        self.idle_since = trio.current_time()
        self._loop = loop
        self._selector = selector
        self._socket = transport.socket
        self._writer = transport.writer
        self._admission = admission
        # This keeps the loan from ending while the loop uses the socket. It is never held for
        # longer than a system call that does not block.
        self._lock = threading.Lock()
        self._is_watched = False
        self._is_idle = False
        self._is_recalled = False
        # Only Trio's thread uses these three.
        self._changed = Notifier()
        self._overflow: tuple[bytes, Callable[[bool], None]] | None = None
        self._last_event: Http1Event | None = None

    async def wait(self, recall_at: float) -> Http1Event:
        """Write for the loop until the loan is over, and return the event that ended it."""
        try:
            while self._last_event is None:
                with trio.move_on_at(math.inf if self._is_recalled else recall_at) as timer:
                    await self._changed.wait_until(lambda: self._overflow or self._last_event)
                if timer.cancelled_caught:
                    self.recall()
                if self._overflow is not None:
                    (data, on_sent), self._overflow = self._overflow, None
                    self._loop.call_soon(partial(on_sent, await self._writer.send_all(data)))
            return self._last_event
        finally:
            with self._lock:
                self._end()

    def recall(self) -> None:
        """End the loan now if the connection is idle, or else once it is."""
        # This comes first, so that either this method or `rest` sees what the other has set.
        self._is_recalled = True
        with self._lock:
            if self.is_over or not self._is_idle:
                return
            self._end()
        self._take_back(Signal.NEED_DATA, is_closing=False)

    def watch(self, reader: Reader) -> None:
        if not self._is_watched:
            with self._lock:
                if not self.is_over:
                    self._selector.register(self._socket, selectors.EVENT_READ, reader)
                    self._is_watched = True

    def stop_watching(self) -> None:
        with self._lock:
            self._unregister()

    def receive(self) -> bytes | None:
        """Return more input, or None if there is none yet. This ends the connection's `rest`."""
        with self._lock:
            self._is_idle = False
            try:
                return None if self.is_over else self._socket.recv(RECEIVE_SIZE)
            except BlockingIOError:
                return None

    def send(self, data: bytes) -> int:
        """Return how much of *data* the socket has taken at once."""
        with self._lock:
            try:
                return len(data) if self.is_over else self._socket.send(data)
            except OSError:
                return 0  # The socket is full, or it has failed and Trio will find that out.

    def send_in_trio(self, data: bytes, on_sent: Callable[[bool], None]) -> None:
        """Have Trio write *data*. *on_sent* then learns, on the loop, whether it could."""
        self._loop.call_in_trio(partial(self._take_overflow, data, on_sent))

    def rest(self, idle_since: float) -> None:
        """Let Trio take the connection. The loop must leave it alone until the next `receive`."""
        self.idle_since = idle_since
        self._is_idle = True
        if self._is_recalled:
            self.give_back(Signal.NEED_DATA, idle_since, is_closing=False)

    def give_back(self, event: Http1Event, idle_since: float, *, is_closing: bool) -> None:
        """End the loan, and have Trio act on *event*."""
        with self._lock:
            if self.is_over:
                return
            self._end()
        self.idle_since = idle_since
        self._loop.call_in_trio(partial(self._take_back, event, is_closing=is_closing))

    def _end(self) -> None:
        self.is_over = True
        self._unregister()

    def _unregister(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._selector.unregister(self._socket)

    def _take_overflow(self, data: bytes, on_sent: Callable[[bool], None]) -> None:
        self._overflow = data, on_sent
        self._changed.notify()

    def _take_back(self, event: Http1Event, *, is_closing: bool) -> None:
        if is_closing:
            # The close takes several turns, and the client's next connection may be waiting.
            self._admission.release()
        self._last_event = event
        self._changed.notify()
