"""The time limit on HTTP/2 responses that the client gives no room to send."""

from collections.abc import Awaitable, Callable

import trio

from ._writer import STALL_TIMEOUT


class Stalls:
    """Flow control lets a client stop reading one stream while its socket stays writable."""

    def __init__(
        self,
        spawn: Callable[..., None],
        is_stalled: Callable[[int], bool],
        drop: Callable[[int], Awaitable[None]],
    ) -> None:
        self._spawn = spawn
        self._is_stalled = is_stalled
        self._drop = drop
        self._timers: dict[int, trio.CancelScope] = {}

    def review(self, stream_id: int) -> None:
        """Start this stream's timer if it has stalled, and stop those of streams that can go on."""
        for each in [each for each in self._timers if not self._is_stalled(each)]:
            self._timers.pop(each).cancel()
        if stream_id not in self._timers and self._is_stalled(stream_id):
            self._timers[stream_id] = timer = trio.CancelScope()
            self._spawn(self._drop_in_time, stream_id, timer)

    async def _drop_in_time(self, stream_id: int, timer: trio.CancelScope) -> None:
        with timer:
            await trio.sleep(STALL_TIMEOUT)
            self.review(stream_id)  # It may have room by now, and only be waiting for the socket.
        if not timer.cancel_called:
            await self._drop(stream_id)
