"""An HTTP/2 request or a WebSocket, whose response anycorn encodes."""

from collections.abc import Awaitable, Callable

import trio

from ...lowlevel import Notifier
from .._asgi import HOST, Event, ResponseProgress, Scope
from .._open_requests import OpenRequests
from .._request import AsgiRequest, ClientGone
from .._server_state import ServerState

# Passes an event from the app to the protocol. None says that the app has returned.
SendToProtocol = Callable[[Event | None], Awaitable[None]]

# The WebSocket close code which tells a client that the server is restarting.
SERVICE_RESTART = 1012


class AnycornRequest(AsgiRequest):
    """An `AsgiRequest` that passes the app's events to *send*."""

    def __init__(
        self,
        state: ServerState,
        requests: OpenRequests[AsgiRequest],
        scope: Scope,
        send: SendToProtocol,
    ) -> None:
        self._response = ResponseProgress(scope)
        super().__init__(state, requests, scope, Notifier(), self._response)
        self._send_to_protocol = send
        self._is_open_websocket = False
        self._body_bytes = 0
        self._check_head(scope, state.settings.max_header_bytes)

    async def put(self, event: Event) -> None:
        if "body" in event:
            self._body_bytes += len(event["body"])
            if self._body_bytes > self._state.settings.max_body_bytes and not self._refusal:
                await self.cut_off_upload()
        await super().put(event)

    def _check_head(self, scope: Scope, limit: int) -> None:
        """Refuse what HTTP/1 would. The separators that only HTTP/1 has are not counted."""
        headers = dict(scope["headers"])
        target_bytes = len(scope["raw_path"]) + len(scope["query_string"])
        length = headers.get(b"content-length", b"")
        if target_bytes + sum(len(name) + len(value) for name, value in scope["headers"]) > limit:
            reason = f"its headers are over max_header_bytes, which is {limit:,}"
            self._refuse(414 if target_bytes > limit else 431, reason)
        elif not HOST.fullmatch(headers.get(b"host", b"")):
            self._refuse(400, "its authority is not a host and a port")
        elif length.isdigit() and int(length) > self._state.settings.max_body_bytes:
            self._refuse_body()

    async def close_websocket(self) -> None:
        """Close this if it is an open WebSocket, which would otherwise hold up the whole drain."""
        if self._is_open_websocket and self._disconnect is None:
            # The drain and the app's own send may both call this. The flag is cleared before the
            # wait, so that the second caller does not send another close frame.
            self._is_open_websocket = False
            await self._send_to_protocol({"type": "websocket.close", "code": SERVICE_RESTART})
            self._end({"type": "websocket.disconnect", "code": SERVICE_RESTART})

    async def _send(self, event: Event) -> None:
        if self._scope["type"] == "http":
            if self._disconnect is not None:
                await self._check_send_after_end()
            await self._send_to_protocol(self._response.record(event))
        else:
            await self._send_websocket(event)
        if event.get("more_body") or event["type"] == "websocket.send":
            # A send waits only when a buffer is full. Without this checkpoint, an endless stream
            # could keep other tasks from running, and could not be cancelled.
            await trio.lowlevel.checkpoint()

    async def _send_websocket(self, event: Event) -> None:
        kind = event["type"]
        if self._disconnect is not None:
            if kind == "websocket.send":
                raise ClientGone
            return
        if not self._response.status:
            self._response.record(event)
        self._is_open_websocket = kind in ("websocket.accept", "websocket.send")
        await self._send_to_protocol(event)
        # The drain closes only the WebSockets that are open when it begins. One that the app
        # accepts after that is closed here.
        if self._state.draining.is_set():
            await self.close_websocket()

    async def _end_response(self) -> None:
        await self._send_to_protocol(None)
