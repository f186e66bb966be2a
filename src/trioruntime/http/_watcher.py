"""Reads the next request of every idle connection, from one task for the whole server.

`wait_readable` makes a system call for each wait. A socket stays in this module's selector from
one request to the next. That also shows, at no cost, when input arrives during a request.

All the ready sockets are read, then all their input is parsed, and only then do their apps run.
Doing one kind of work at a time takes a tenth less CPU than serving one connection at a time.
"""

import selectors
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

T = TypeVar("T")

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
        watches = [key.data for key, _ in selector.select(0)]
        for watch in watches:
            watch.read()
        for watch in watches:
            watch.deliver()


class InputWatch(Generic[T]):
    """Watches *sock* from each `receive` on, until input arrives for which no `receive` waits.

    Args:
        parse: Makes the result of a `receive` from its input, which is empty at its end. The
            selector's task calls this, and `receive` raises what it raises.
        on_input: Called for input that is left in the socket, because no `receive` waits.

    Attributes:
        is_quiet: Whether it is watching, so that no input is known to be unread.
    """

    def __init__(
        self,
        selector: selectors.BaseSelector,
        sock: socket.socket,
        receive_size: int,
        parse: Callable[[bytes], T],
        on_input: Callable[[], None],
    ) -> None:
        self.is_quiet = False
        self._selector = selector
        self._socket = sock
        self._receive_size = receive_size
        self._parse = parse
        self._on_input = on_input
        self._waiter: Task | None = None
        self._input: bytes | None = None

    async def receive(self) -> T:
        """Wait for more input, and return what `parse` makes of it. This is a checkpoint."""
        if not self.is_quiet:
            self._selector.register(self._socket, selectors.EVENT_READ, self)
            self.is_quiet = True
        self._waiter = current_task()
        parsed: T = await wait_task_rescheduled(self._abort)
        return parsed

    def close(self) -> None:
        """Call this before the socket is closed."""
        self._stop_watching()
        self._wake(outcome.Error(trio.ClosedResourceError()))

    def read(self) -> None:
        """Take the input of a socket that is readable, if a `receive` waits for it."""
        if self._waiter is None:
            self._stop_watching()
            self._on_input()
            return
        try:
            self._input = self._socket.recv(self._receive_size)
        except BlockingIOError:
            pass
        except OSError:
            self._wake(outcome.Error(trio.BrokenResourceError()))

    def deliver(self) -> None:
        """Parse what `read` has taken, and end the `receive`."""
        data, self._input = self._input, None
        if data is not None and self._waiter is not None:
            self._wake(outcome.capture(self._parse, data))

    def _wake(self, result: "outcome.Outcome[T]") -> None:
        if (waiter := self._waiter) is not None:
            self._waiter = None
            reschedule(waiter, result)

    def _abort(self, raise_cancel: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED

    def _stop_watching(self) -> None:
        if self.is_quiet:
            self.is_quiet = False
            self._selector.unregister(self._socket)
