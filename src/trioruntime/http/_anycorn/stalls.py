"""The time limit on HTTP/2 responses that the client gives no room to send."""

from collections.abc import Awaitable, Callable

import trio

from .._writer import STALL_TIMEOUT


class StallTimers:
    """Calls *on_timeout* for each stream that stays stalled for `STALL_TIMEOUT` seconds.

    Flow control lets a client stop reading one stream while its socket stays writable. The
    writer's own timeout never runs out in that case.
    """

    def __init__(
        self,
        *,
        spawn: Callable[..., None],
        is_stalled: Callable[[int], bool],
        on_timeout: Callable[[int], Awaitable[None]],
    ) -> None:
        self._spawn = spawn
        self._is_stalled = is_stalled
        self._on_timeout = on_timeout
        # A stream has at most one timer. A timer is cancelled exactly when it is removed from here.
        self._timers: dict[int, trio.CancelScope] = {}

    def update(self, stream_id: int) -> None:
        """Start this stream's timer if it has stalled, and stop those of streams that can go on."""
        # Every timer is checked, because one update of the connection's window frees all streams.
        resumed_ids = [timed_id for timed_id in self._timers if not self._is_stalled(timed_id)]
        for resumed_id in resumed_ids:
            self._timers.pop(resumed_id).cancel()
        if stream_id not in self._timers and self._is_stalled(stream_id):
            timer = trio.CancelScope()
            self._timers[stream_id] = timer
            self._spawn(self._run_timer, stream_id, timer)

    async def _run_timer(self, stream_id: int, timer: trio.CancelScope) -> None:
        with timer:
            await trio.sleep(STALL_TIMEOUT)
            # The stream may have been given a window while the sending task was waiting for the
            # socket, and so could not call `update`. This call then cancels the timer.
            self.update(stream_id)
        if not timer.cancel_called:
            await self._on_timeout(stream_id)
