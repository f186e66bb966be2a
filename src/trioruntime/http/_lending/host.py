"""What one server's requests share on the asyncio loop."""

import asyncio
import contextvars
import selectors
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ... import Outcome, Stage
from ...bridge._task import LoopHandle
from .._asgi import AsgiApp, Scope
from .._server_state import ServerState
from .loan import Reader

# Observers run on Trio's thread, which is woken for them at most once in this many seconds.
REPORT_INTERVAL = 0.01

# While this many observations wait for Trio, the loop leaves new requests to Trio too.
MAX_UNREPORTED = 10_000


class HostedRequest(Protocol):
    @property
    def is_event_stream(self) -> bool: ...

    async def end_event_stream(self) -> None: ...

    async def serve(self) -> None: ...

    def cancel(self) -> None: ...


class LoopHost:
    """Watches the lent sockets, and holds their requests' tasks. Use it on the loop.

    The sockets are in a *selector* of their own, because Trio's thread may not touch the loop's.

    Args:
        is_probe: Says whether Trio answers a request, or is None if it answers none.
    """

    # `begin` sets this before any request starts.
    thread_id: int

    def __init__(
        self,
        state: ServerState,
        loop: LoopHandle,
        selector: selectors.BaseSelector,
        app: AsgiApp,
        is_probe: Callable[[Scope], bool] | None,
    ) -> None:
        self.state = state
        self.loop = loop
        self.app = app
        self._asyncio_loop = loop.asyncio_loop
        self._selector = selector
        self._is_probe = is_probe
        self._is_stopped = False
        self._finished = asyncio.Event()
        # asyncio holds its tasks only weakly.
        self._requests: dict[HostedRequest, asyncio.Task[None]] = {}
        self._helpers: set[asyncio.Task[None]] = set()
        self._due: dict[Callable[[], None], None] = {}
        self._unreported: deque[tuple[Outcome, float, str]] = deque()
        self._report_timer: asyncio.TimerHandle | None = None
        # A callback that serves many requests runs in the context of none of them.
        self._context = contextvars.Context()

    def begin(self) -> None:
        self.thread_id = threading.get_ident()

    async def run(self, selector_descriptor: int) -> None:
        """Serve until `finish`, and wait for the requests. A cancellation cancels them first."""
        self._asyncio_loop.add_reader(selector_descriptor, self.poll)
        try:
            await self._finished.wait()
            await self._wait_for_requests()
        finally:
            self._asyncio_loop.remove_reader(selector_descriptor)
            self.stop()
            await self._wait_for_requests()  # noqa: ASYNC102 - a bridge cancels only once

    def finish(self) -> None:
        self._finished.set()

    def stop(self) -> None:
        self._is_stopped = True
        for request in self._requests:
            request.cancel()
        for helper in self._helpers:
            helper.cancel()

    def poll(self) -> None:
        """Read each socket that has input, and then act on it. Mixing the two takes more CPU."""
        if not self._is_stopped:
            readers: list[Reader] = [key.data for key, _ in self._selector.select(0)]
            for reader in readers:
                reader.read()
            for reader in readers:
                try:
                    reader.advance()
                except Exception as error:
                    # The others have had their input taken, so no later poll would report them.
                    report = {"message": "a connection failed", "exception": error}
                    self._asyncio_loop.call_exception_handler(report)
                    reader.abort()

    def takes(self, scope: Scope) -> bool:
        """Say whether the loop is to serve this request. Trio's thread may ask too."""
        if self._is_stopped or len(self._unreported) >= MAX_UNREPORTED:
            return False
        return self._is_probe is None or not self._is_probe(scope)

    def start_request(self, request: HostedRequest, context: contextvars.Context) -> None:
        task = self.loop.start_task(request.serve(), context)
        if not task.done():  # An eager task factory may have run it to its end.
            self._requests[request] = task

    def request_returned(self, request: HostedRequest) -> None:
        self._requests.pop(request, None)

    def start_helper(
        self, coroutine: Coroutine[Any, Any, None], context: contextvars.Context
    ) -> None:
        task = self.loop.start_task(coroutine, context)
        self._helpers.add(task)
        task.add_done_callback(self._helpers.discard)

    def end_event_streams(self) -> None:
        for request in list(self._requests):
            if request.is_event_stream:
                self.start_helper(request.end_event_stream(), self._context.copy())

    def call_next_turn(self, fn: Callable[[], None]) -> None:
        """Have *fn* called once, however often this is asked before then."""
        if not self._due:
            self._asyncio_loop.call_soon(self._call_due, context=self._context)
        self._due[fn] = None

    def observe(self, outcome: Outcome, seconds: float, route: str) -> None:
        self._unreported.append((outcome, seconds, route))
        if self._report_timer is None:
            self._report()

    def tell_observers(self) -> None:
        """Pass on the observations that have been made. This runs on Trio's thread."""
        for _ in range(len(self._unreported)):
            outcome, seconds, route = self._unreported.popleft()
            self.state.server.observe(Stage.REQUEST, outcome, seconds=seconds, route=route)

    def _report(self) -> None:
        self._report_timer = None
        if self._unreported and not self._is_stopped:
            self.loop.call_in_trio(self.tell_observers)
            self._report_timer = self._asyncio_loop.call_later(
                REPORT_INTERVAL, self._report, context=self._context
            )

    def _call_due(self) -> None:
        due, self._due = self._due, {}
        for fn in due:
            fn()

    async def _wait_for_requests(self) -> None:
        if self._requests:
            await asyncio.wait(self._requests.values())
