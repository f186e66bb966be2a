"""An HTTP/1 request whose app runs in an asyncio task."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from functools import partial

from ... import Outcome
from ...bridge._loop_call import LoopCall
from .._asgi import AsgiApp, Event
from .._http1.protocol import Http1Driver, Http1Request
from .._http1.state import Exchange
from .._request import Changes, Requests
from .host import LoopHost


class CallScope(contextlib.nullcontext[None]):
    """The `TaskScope` of *call*, which absorbs its own cancellation."""

    _timer: asyncio.TimerHandle | None = None

    def __init__(self, call: LoopCall) -> None:
        self.enter_result = None
        self._call = call

    def cancel(self) -> None:
        self._call.cancel()

    @property
    def relative_deadline(self) -> float:
        loop = self._call.loop.asyncio_loop
        return math.inf if self._timer is None else self._timer.when() - loop.time()

    @relative_deadline.setter
    def relative_deadline(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        loop = self._call.loop.asyncio_loop
        self._timer = None if seconds == math.inf else loop.call_later(seconds, self.cancel)


class LoopRequest(Http1Request):
    """Replaces each use of Trio in an `Http1Request`."""

    def __init__(
        self,
        host: LoopHost,
        requests: Requests,
        changed: Changes,
        protocol: Http1Driver,
        close_writer: Callable[[], None],
        exchange: Exchange,
    ) -> None:
        self._host = host
        self._close_writer = close_writer
        self._call = LoopCall(host.loop, host.thread_id)
        super().__init__(host.state, requests, changed, protocol, exchange)

    async def serve(self) -> None:
        try:
            await self.run(self._host.app, CallScope(self._call))
        finally:
            self._host.request_returned(self)

    def cancel(self) -> None:
        """End the request for the stop. Trio writes no more, so no send may wait for room."""
        self._call.cancel()
        self._close_writer()

    def put_if_room(self, event: Event) -> bool:
        """Do as `put` does with a part of the body, unless that would wait."""
        if self._buffer.full:
            return False
        self.more_body = event["more_body"]
        self._buffer.put(event)
        self._changed.notify()
        return True

    def _guard(self, app: AsgiApp) -> AsgiApp:
        # No commit gate is needed. Asyncio code reaches a `Database` only through `call_trio`,
        # which returns after the transaction has ended.
        return partial(self._call.run, app)

    async def _checkpoint(self) -> None:
        await asyncio.sleep(0)

    def _outcome_on_return(self) -> Outcome:
        return Outcome.CANCELLED if self._call.was_cancelled else self._outcome_of_response()

    def _observe(self, outcome: Outcome, seconds: float, route: str) -> None:
        self._host.observe(outcome, seconds, route)

    async def _end_response(self) -> None:
        if not self._call.was_cancelled:
            await super()._end_response()
