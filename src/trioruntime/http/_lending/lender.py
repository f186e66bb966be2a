"""Trio's side: which connections are lent to the loop, and when they are recalled."""

import contextvars
import os
import selectors
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import sniffio
import trio

from ...bridge import AsyncioBridge
from .._admission import Admission
from .._asgi import AsgiApp, Scope
from .._http1.state import Http1Event, Http1State
from .._open_requests import OpenRequests
from .._request import AsgiRequest
from .._server_state import ServerState
from .._transport import SocketTransport
from .host import LoopHost
from .loan import Loan
from .protocol import LoopProtocol

# Trio takes the loop to be blocked once it has left input unread for this many seconds.
BLOCKED_AFTER = 0.1


@asynccontextmanager
async def open_lender(
    state: ServerState,
    bridge: AsyncioBridge,
    app: AsgiApp,
    is_probe: Callable[[Scope], bool] | None,
) -> AsyncIterator["Lender"]:
    """Serve *app* on *bridge*'s loop. The exit waits for the requests, or cancels them."""
    loop = bridge._require_loop()
    with selectors.DefaultSelector() as selector, ExitStack() as cleanup:
        host = LoopHost(state, loop, selector, app, is_probe)
        loop.call_soon(host.begin)
        cleanup.callback(host.tell_observers)
        # `host.run` does this too, unless a blocked loop has kept it from starting.
        cleanup.callback(loop.call_soon, host.stop)
        # With `loop="trio"` the loop waits through Trio, which allows one waiter for a descriptor.
        descriptor = os.dup(selector.fileno())
        cleanup.callback(os.close, descriptor)
        lender = Lender(host, selector)
        async with trio.open_nursery() as hosting, trio.open_nursery() as watching:
            hosting.start_soon(bridge.run, host.run, descriptor)
            if is_probe is not None:
                watching.start_soon(lender.recall_when_blocked, selector.fileno())
            yield lender
            watching.cancel_scope.cancel()
            loop.call_soon(host.finish)


class Lender:
    def __init__(self, host: LoopHost, selector: selectors.BaseSelector) -> None:
        self._host = host
        self._selector = selector
        self._loans: set[Loan] = set()
        # The loop's answer to `_let_loop_read`, while one is awaited.
        self._has_read: trio.Event | None = None

    async def lend(
        self,
        transport: SocketTransport,
        requests: OpenRequests[AsgiRequest],
        admission: Admission,
        http1: Http1State,
    ) -> Http1Event:
        """Have the loop serve the open request and those after it. Return Trio's next event."""
        host, state = self._host, self._host.state
        if not host.takes(http1.exchange.scope):
            return http1.exchange
        if not admission.try_again():
            # The client may have closed another connection, which only the loop can see.
            await self._let_loop_read()
        transport.writer.flush()
        if state.draining.is_set() or not (admission.try_again() and transport.writer.is_empty()):
            return http1.exchange
        # A request that reached the loop after the host's cancellation would be left running.
        await trio.lowlevel.checkpoint_if_cancelled()
        context = contextvars.copy_context()
        # `anyio.run` sets this, and libraries would then take the request's task to be Trio's.
        context.run(sniffio.current_async_library_cvar.set, None)
        loan = Loan(host.loop, self._selector, transport, admission)
        host.loop.call_soon(LoopProtocol(host, loan, http1, context).begin)
        self._loans.add(loan)
        requests.stop_timer()
        try:
            # The connection cannot have been idle for too long before this time.
            return await loan.wait(recall_at=state.now() + state.settings.keep_alive_timeout)
        finally:
            self._loans.remove(loan)
            requests.resume_timer(loan.idle_since)

    def recall_all(self) -> None:
        for loan in self._loans:
            loan.recall()

    def end_event_streams(self) -> None:
        self._host.loop.call_soon(self._host.end_event_streams)

    async def recall_when_blocked(self, selector_descriptor: int) -> None:
        """Recall the connections whenever the loop does not read them. One may hold a probe."""
        while True:
            await trio.lowlevel.wait_readable(selector_descriptor)
            if not await self._let_loop_read():
                self.recall_all()
            await trio.sleep(BLOCKED_AFTER)

    async def _let_loop_read(self) -> bool:
        """Wait until the loop has read the input so far. Return false if it is blocked."""
        loop = self._host.loop
        with trio.move_on_after(BLOCKED_AFTER) as timer:
            # One question at a time waits for the loop. An earlier one may miss the latest input.
            if self._has_read is not None:
                await self._has_read.wait()
            if self._has_read is None:
                self._has_read = trio.Event()
                loop.call_soon(self._host.poll)
                loop.call_soon(partial(loop.call_in_trio, self._note_read))
            await self._has_read.wait()
        return not timer.cancelled_caught

    def _note_read(self) -> None:
        assert self._has_read is not None
        self._has_read.set()
        self._has_read = None
