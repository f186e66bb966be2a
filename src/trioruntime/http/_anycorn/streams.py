"""anycorn's streams, each of which turns one request or WebSocket into ASGI events."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import trio
import wsproto.events
from anycorn.protocol import events
from anycorn.protocol.http_stream import HTTPStream
from anycorn.protocol.ws_stream import WSStream

STRAY_PERCENT = re.compile(rb"%(?![0-9a-fA-F]{2})")

# How many seconds a peer gets beyond its time to answer a ping. If Trio's thread was blocked, the
# answer may be waiting unread.
PONG_MARGIN = 0.1


def stream_arguments(protocol: Any, stream_id: int) -> dict[str, Any]:
    """Return what both kinds of stream are made from, on either of anycorn's protocols."""
    shared = ("app", "config", "context", "task_group", "client", "server", "tls")
    arguments = {name: getattr(protocol, name) for name in shared}
    return {**arguments, "send": protocol.stream_send, "stream_id": stream_id}


def _escape_stray_percents(request: events.Request) -> tuple[events.Request, bytes]:
    """Return *request* in a form that anycorn accepts, and its path as it was sent.

    anycorn refuses a "%" that begins no escape, as in `/50%off`. Browsers send such paths.
    """
    path, separator, query = request.raw_path.partition(b"?")
    target = STRAY_PERCENT.sub(b"%25", path) + separator + query
    return dataclasses.replace(request, raw_path=target), path


class RequestStream(HTTPStream):
    """An HTTP/2 request. `raw_path` is its path as it was sent."""

    raw_path = b""

    async def handle(self, event: events.Event) -> None:
        if isinstance(event, events.Request):
            event, self.raw_path = _escape_stray_percents(event)
        await super().handle(event)


class WebSocketStream(WSStream):
    """A WebSocket that drops a silent peer, and tells the app the reason for a close.

    It overrides `_send_pings` and `_send_wsproto_event`. `raw_path` is its path as it was sent.

    Args:
        is_input_held: Says whether the server is keeping the peer's input from arriving.
    """

    raw_path = b""

    def __init__(self, *, is_input_held: Callable[[], bool], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._is_input_held = is_input_held
        self._has_heard_peer = False
        self._ping_scope = trio.CancelScope()
        self._close_reason = ""

    async def handle(self, event: events.Event) -> None:
        if isinstance(event, events.Request):
            event, self.raw_path = _escape_stray_percents(event)
        elif isinstance(event, events.StreamClosed):
            self._ping_scope.cancel()
            if self.close_code is not None and self.app_put is not None:
                # anycorn follows this with a disconnect that has no reason. Only the first counts.
                details = {"code": int(self.close_code), "reason": self._close_reason}
                await self.app_put({"type": "websocket.disconnect", **details})
        await super().handle(event)
        # Any input counts as an answer, because a pong may be queued behind a long message.
        self._has_heard_peer = True

    async def _send_wsproto_event(self, event: wsproto.events.Event) -> None:
        if isinstance(event, wsproto.events.CloseConnection) and event.code == self.close_code:
            # This echoes the peer's close frame, of which anycorn keeps only the code.
            self._close_reason = event.reason or ""
        await super()._send_wsproto_event(event)

    async def _send_pings(self) -> None:
        """Ping until the stream closes, and close it if the peer is silent between two pings."""
        interval = self.config.websocket_ping_interval
        assert interval is not None
        with self._ping_scope:
            await trio.sleep(interval)
            while await self._ping(interval):
                pass
        if not self.closed:
            await self.send(events.StreamClosed(stream_id=self.stream_id))

    async def _ping(self, interval: float) -> bool:
        """Send a ping, wait for *interval* seconds, and say whether the peer may still be there."""
        self._has_heard_peer = False
        was_input_held = self._is_input_held()
        # This waits while earlier output is unsent. The timeout for a stalled write bounds that.
        await self._send_wsproto_event(wsproto.events.Ping())
        await trio.sleep(interval)
        if not self._has_heard_peer:
            await trio.sleep(PONG_MARGIN)
        return self._has_heard_peer or was_input_held or self._is_input_held()
