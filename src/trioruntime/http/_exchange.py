"""One request or WebSocket: the task that runs the app, and the events that pass."""

from collections.abc import Awaitable, Callable

import h11
import trio

from .._core.errors import leaves, split_failure
from .._core.logs import logger
from .._core.observations import Outcome, Stage
from .._core.waiting import Changes
from ._asgi import CLIENT_CLOSED, Event, Progress, Scope, Unread
from ._site import Site

SERVICE_RESTART = 1012
MOST_UNHEARD = 100  # Parts of a stream. A short one ends normally, and an endless one is stopped.
CLIENT_LEFT = ("ClientGone", "ClientDisconnect", "WebSocketDisconnect")  # Ours, and Starlette's.


class ClientGone(OSError):
    """What a send raises, as ASGI allows, to stop an app that keeps talking to nobody."""


class Exchange:
    """Stands between the protocol, which calls `put`, and the app.

    Attributes:
        end: The disconnect event, once the response is over or the client has gone.
        more_body: Whether the client has more of its request to send.
    """

    def __init__(
        self,
        site: Site,
        scope: Scope,
        send: Callable[[Event | None], Awaitable[None]],
        on_end: Callable[["Exchange"], None],
        is_listening: Callable[[], bool],
    ) -> None:
        self.end: Event | None = None
        self.more_body = scope["type"] == "http"
        self._is_open_websocket = False
        self._site = site
        self._scope = scope
        self._send = send
        self._on_end = on_end
        self._is_listening = is_listening
        self._unheard = 0
        self._progress = Progress(scope)
        self._unread = Unread()
        self._changes = Changes()

    async def run(self) -> None:
        site, began, outcome = self._site, trio.current_time(), Outcome.CANCELLED
        site.active += 1
        try:
            await site.app(self._scope, self._receive, self._send_for_app)
            outcome = self._judge()
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is in what passes
            passing, failure = split_failure(raised)
            if failure and any(type(each).__name__ not in CLIENT_LEFT for each in leaves(failure)):
                outcome = Outcome.FAILURE
                logger.error("%s: a request failed", site.server.name, exc_info=failure)
            if passing is not None:
                raise passing from passing.__cause__  # noqa: ASYNC104
        finally:
            site.active -= 1
            site.server.observe(Stage.REQUEST, outcome, seconds=trio.current_time() - began)
        await self._send(None)  # If there has been no response, this is a 500.
        self._end_with({"type": f"{self._scope['type']}.disconnect"})

    async def put(self, event: Event) -> None:
        """Queue *event* for the app. A disconnect never waits, and ends the wait of any other."""
        if event["type"].endswith(".disconnect"):
            self._end_with(event)
            return
        self.more_body = event.get("more_body", False)
        await self._changes.wait_until(lambda: self.end or not self._unread.full)
        if self.end is None:
            self._unread.put(event)
            self._changes.notify()

    async def wait_until_read(self) -> None:
        await self._changes.wait_until(lambda: self.end or not self._unread)

    async def send_away(self) -> None:
        """Close a WebSocket, which would otherwise hold up the whole drain."""
        if self._is_open_websocket and self.end is None:
            self._is_open_websocket = False
            await self._send({"type": "websocket.close", "code": SERVICE_RESTART})
            self._end_with({"type": "websocket.disconnect", "code": SERVICE_RESTART})

    def _end_with(self, event: Event) -> None:
        if self.end is None:
            self.end = event
            self._changes.notify()
            self._on_end(self)

    def _judge(self) -> Outcome:
        progress = self._progress
        if self._scope["type"] != "http":
            return Outcome.SUCCESS
        if progress.status == CLIENT_CLOSED or (self.end and not progress.finished):
            return Outcome.CANCELLED
        return Outcome.SUCCESS if progress.finished and progress.status < 500 else Outcome.FAILURE

    async def _receive(self) -> Event:
        # Starlette's `is_disconnected` asks under a cancelled scope, so this must not check first.
        await self._changes.wait_until(lambda: self._unread or self.end)
        self._changes.notify()
        return self._unread.take() if self._unread else dict(self.end or {})

    async def _send_for_app(self, event: Event) -> None:
        kind = event["type"]
        self._progress.note(event)
        if kind == "http.response.start" and self._site.stopping:
            self._ask_to_reconnect(event)
        if self._scope["type"] == "http":
            await self._send_response(event)
        elif self.end is None:
            self._is_open_websocket = kind in ("websocket.accept", "websocket.send")
            await self._send(event)
            if self._site.draining:
                await self.send_away()
        elif kind == "websocket.send":
            raise ClientGone
        if event.get("more_body") or kind == "websocket.send":
            await trio.lowlevel.checkpoint()  # Or an endless stream could keep the loop to itself.

    async def _send_response(self, event: Event) -> None:
        if self.end and not self._is_listening():
            self._unheard += 1
            if self._unheard > MOST_UNHEARD:
                raise ClientGone
        try:
            await self._send(event)
        except h11.LocalProtocolError:
            if self.end is None:  # Or else it was only cut short because the client has gone.
                raise

    def _ask_to_reconnect(self, start: Event) -> None:
        if self._scope["http_version"] == "1.1":
            start["headers"].append((b"connection", b"close"))
