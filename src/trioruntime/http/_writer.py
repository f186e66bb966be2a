"""The one task that writes to a connection."""

import trio

from .._core.waiting import Changes

HIGH_WATER = 64 * 2**10
STALL_TIMEOUT = 120  # For each HIGH_WATER of bytes.


class Writer:
    """Because this task does the writing, a request can be cancelled without tearing a frame.

    So no write needs a shield, and a client that has stopped reading cannot outlast the deadline.
    """

    def __init__(self, stream: trio.abc.SendStream) -> None:
        self._stream = stream
        self._unsent: list[bytes] = []
        self._bytes = 0
        self._closed = False
        self._work = Changes()
        self._room = Changes()

    def write(self, data: bytes) -> None:
        """Queue *data*, unless it is too late. Follow this with `wait_for_room`."""
        if data and not self._closed:
            self._unsent.append(data)
            self._bytes += len(data)
            self._work.notify()

    async def wait_for_room(self) -> None:
        await self._room.wait_until(lambda: self._bytes < HIGH_WATER or self._closed)

    def close(self) -> None:
        """Let `run` return once what is queued has been sent."""
        self._closed = True
        self._work.notify()
        self._room.notify()

    async def run(self) -> None:
        """Write until `close`, or until the client has gone or stalls."""
        try:
            while self._unsent or not self._closed:
                await self._work.wait_until(lambda: self._unsent or self._closed)
                data, self._unsent = memoryview(b"".join(self._unsent)), []
                for start in range(0, len(data), HIGH_WATER):
                    with trio.fail_after(STALL_TIMEOUT):
                        await self._stream.send_all(data[start : start + HIGH_WATER])
                self._bytes -= len(data)
                self._room.notify()
        except (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            pass
        finally:
            self.close()
