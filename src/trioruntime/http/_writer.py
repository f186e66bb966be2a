"""A connection's output, and the one task that waits until it can be written."""

import socket

import trio

from ..lowlevel import Notifier

# How many bytes may be unsent before `wait_for_room` waits. It is also the most in one write.
HIGH_WATER_MARK = 64 * 2**10

# How many seconds one write may take before the client is considered to have stopped reading.
STALL_TIMEOUT = 120


class Writer:
    """Queues a connection's output, which `run` writes in a task of its own.

    A request only queues whole frames, so cancelling it cannot leave half of one on the socket.
    No write therefore needs a shield, and a client that has stopped reading cannot outlast the
    shutdown's deadline.

    Args:
        plain_socket: The non-blocking socket under *stream*, unless the stream is encrypted.
    """

    def __init__(self, stream: trio.abc.SendStream, plain_socket: socket.socket | None) -> None:
        self._stream = stream
        self._plain_socket = plain_socket
        self._unsent: list[bytes] = []
        # This counts the bytes in `_unsent`, and also those that `run` has taken and is writing.
        self._pending_bytes = 0
        self._is_writing = False
        self._closed = False
        self._data_queued = Notifier()
        self._room_freed = Notifier()

    def write(self, data: bytes) -> None:
        """Queue *data*, or drop it if the writer is closed. Follow this with `wait_for_room`."""
        self.hold(data)
        self._data_queued.notify()

    def hold(self, data: bytes) -> None:
        """Queue *data* like `write`, but leave it for a later `flush`."""
        if data and not self._closed:
            self._unsent.append(data)
            self._pending_bytes += len(data)

    def is_full(self) -> bool:
        return self._pending_bytes >= HIGH_WATER_MARK

    def is_empty(self) -> bool:
        return not self._pending_bytes

    def flush(self) -> None:
        """Send what the socket takes at once, and leave the rest to `run`."""
        if self._unsent and self._plain_socket is not None and not self._is_writing:
            data = b"".join(self._unsent)
            try:
                sent = self._plain_socket.send(data)
            except OSError:
                sent = 0  # The socket is full, or it has failed and `run` will find that out.
            self._pending_bytes -= sent
            self._unsent = [data[sent:]] if self._pending_bytes else []
            self._room_freed.notify()
        if self._pending_bytes:
            self._data_queued.notify()

    async def wait_for_room(self) -> None:
        """Wait until more may be queued. If that is so already, this is no checkpoint."""
        await self._room_freed.wait_until(lambda: not self.is_full() or self._closed)

    def close(self) -> None:
        """Let `run` return once what is queued has been sent."""
        self._closed = True
        self._data_queued.notify()
        self._room_freed.notify()

    async def run(self) -> None:
        """Write until `close`, or until the client has gone or stalls."""
        try:
            while self._unsent or not self._closed:
                await self._data_queued.wait_until(lambda: self._unsent or self._closed)
                # There is no checkpoint between these two lines, so no write can be lost.
                data = b"".join(self._unsent)
                self._unsent, self._is_writing = [], True
                if not await self.send_all(data):
                    break
                self._pending_bytes -= len(data)
                self._is_writing = False
                self._room_freed.notify()
        finally:
            # Nothing will be written from now on, so no task may be left waiting for room.
            self.close()

    async def send_all(self, data: bytes) -> bool:
        """Write *data* ahead of the queue. Return false if the client has gone or stalls."""
        view = memoryview(data)
        try:
            for start in range(0, len(view), HIGH_WATER_MARK):
                with trio.fail_after(STALL_TIMEOUT):
                    await self._stream.send_all(view[start : start + HIGH_WATER_MARK])
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            return False
        return True
