"""Waits for the next request of every idle connection, from one task for the whole server.

`wait_readable` makes a system call for each wait. A socket stays in this module's selector from
one request to the next. That also shows, at no cost, when input arrives during a request.
"""

import selectors
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import outcome
import trio

# The selector of Windows has no descriptor that a loop could wait for.
CAN_WAIT_FOR_SELECTOR = hasattr(selectors.DefaultSelector, "fileno")


@asynccontextmanager
async def open_selector() -> AsyncIterator[selectors.BaseSelector]:
    """Yield a selector whose `InputWatch`es are served during the block."""
    with selectors.DefaultSelector() as selector:
        async with trio.open_nursery() as nursery:
            if CAN_WAIT_FOR_SELECTOR:
                nursery.start_soon(_dispatch_input, selector)
            yield selector
            nursery.cancel_scope.cancel()


async def _dispatch_input(selector: selectors.DefaultSelector) -> None:
    while True:
        await trio.lowlevel.wait_readable(selector.fileno())
        for key, _ in selector.select(0):
            key.data()


class InputWatch:
    """Watches *sock* from each `receive` on, until input arrives for which no `receive` waits.

    Args:
        on_input: Called for such input, which is left in the socket.

    Attributes:
        is_quiet: Whether it is watching, so that no input is known to be unread.
    """

    def __init__(
        self,
        selector: selectors.BaseSelector,
        sock: socket.socket,
        receive_size: int,
        on_input: Callable[[], None],
    ) -> None:
        self.is_quiet = False
        self._selector = selector
        self._socket = sock
        self._receive_size = receive_size
        self._on_input = on_input
        self._waiter: trio.lowlevel.Task | None = None

    async def receive(self) -> bytes:
        """Return more input, or nothing at its end. This is always a checkpoint."""
        if not self.is_quiet:
            self._selector.register(self._socket, selectors.EVENT_READ, self._on_readable)
            self.is_quiet = True
        self._waiter = trio.lowlevel.current_task()
        data: bytes = await trio.lowlevel.wait_task_rescheduled(self._abort)
        return data

    def close(self) -> None:
        """Call this before the socket is closed."""
        self._stop_watching()
        if self._waiter is not None:
            self._wake(self._waiter, outcome.Error(trio.ClosedResourceError()))

    def _on_readable(self) -> None:
        if self._waiter is None:
            self._stop_watching()
            self._on_input()
            return
        # The input is read here, or the selector might report it again before the waiter has run.
        try:
            self._wake(self._waiter, outcome.Value(self._socket.recv(self._receive_size)))
        except BlockingIOError:
            pass
        except OSError:
            self._wake(self._waiter, outcome.Error(trio.BrokenResourceError()))

    def _wake(self, waiter: trio.lowlevel.Task, result: "outcome.Outcome[bytes]") -> None:
        self._waiter = None
        trio.lowlevel.reschedule(waiter, result)

    def _abort(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self._waiter = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _stop_watching(self) -> None:
        if self.is_quiet:
            self.is_quiet = False
            self._selector.unregister(self._socket)
