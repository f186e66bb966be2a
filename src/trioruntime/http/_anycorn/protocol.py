"""An HTTP/2 or WebSocket connection, and the objects that anycorn expects a server to supply."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

import trio
from anycorn import events
from anycorn.config import Config
from anycorn.protocol.ws_stream import WSStream
from anycorn.worker_context import WorkerContext

from .._asgi import Event, Scope
from .._server_state import ServerState
from .._transport import SocketTransport
from .http2 import Http2Protocol
from .request import AnycornRequest, SendToProtocol
from .upgrade import UpgradeProtocol


def protocol_settings(state: ServerState) -> dict[str, Any]:
    """Return the arguments of anycorn's protocols that all of a server's connections share."""
    context = WorkerContext(max_requests=None)
    # anycorn's protocols learn of the drain from this event, and only ever call `is_set`.
    context.terminated = cast(Any, state.draining)
    config = Config()
    config.errorlog = None
    # Past this, h2 closes the whole connection. A request that is only over `max_header_bytes`
    # gets its own 431.
    config.h2_max_header_list_size = 2 * max(state.settings.max_header_bytes, 2**16)
    config.include_server_header = False
    config.websocket_ping_interval = state.settings.ws_ping_interval
    stored = state.lifespan_state
    return {"app": state.app, "config": config, "context": context, "connection_state": stored}


class HttpProtocol:
    """Turns one connection's input into requests, and their responses into its output.

    Its input must begin with HTTP/2's preface, or with the request that asks for a WebSocket.

    Args:
        start_request: Called when the headers of a request have arrived.
        on_closed: Called when the protocol wants the connection closed, perhaps more than once.
    """

    def __init__(
        self,
        settings: dict[str, Any],
        transport: SocketTransport,
        *,
        is_http2: bool,
        nursery: trio.Nursery,
        start_request: Callable[[Scope, SendToProtocol], AnycornRequest],
        on_closed: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._on_closed = on_closed
        # This object is also anycorn's task group, for which it needs `spawn` and `spawn_app`.
        self.spawn = nursery.start_soon
        self._start_request = start_request
        # Whether input is being handled. That can wait for an app, and nothing is read meanwhile.
        self._is_feeding = False
        self.is_http2 = is_http2
        self._protocol = (Http2Protocol if is_http2 else UpgradeProtocol)(
            **settings,
            task_group=self,
            client=transport.ends.client,
            server=transport.ends.server,
            send=self._handle_output,
            tls=transport.ends.tls,
            is_input_held=lambda: self._is_feeding,
        )

    async def run(self, unread: bytes) -> None:
        """Handle *unread* and all later input. If this raises, the connection must be closed.

        It waits while a request's buffer is full, which is how a fast client is slowed down.
        """
        await self._protocol.initiate()
        data = unread or await self._transport.receive()
        while data:
            self._is_feeding = True
            await self._protocol.handle(events.RawData(data))
            self._is_feeding = False
            self._check_websocket_buffers()
            data = await self._transport.receive()

    async def spawn_app(
        self, app: object, config: object, scope: Scope, send: SendToProtocol
    ) -> Callable[[Event], Awaitable[None]]:
        """Start a request, and return the function by which anycorn passes it input."""
        # This extension makes anycorn emit `SendFile` events, which `HttpProtocol` does not write.
        scope["extensions"].pop("http.response.pathsend", None)
        # anycorn was given the path in another spelling. *send* is a method of the stream.
        scope["raw_path"] = cast(Any, send).__self__.raw_path
        request = self._start_request(scope, send)
        # This must be a bound method, because `Http2Protocol` finds the request by its `__self__`.
        return request.put

    async def close(self) -> None:
        """Give each open request its disconnect. On HTTP/2, also queue a GOAWAY frame."""
        await self._protocol.handle(events.Closed())
        if isinstance(self._protocol, Http2Protocol):
            self._protocol.connection.close_connection()
            self._transport.writer.write(self._protocol.connection.data_to_send())

    def _check_websocket_buffers(self) -> None:
        """Raise if a WebSocket message is too large.

        anycorn has sent close code 1009 by now, but it would go on adding to the buffer.
        """
        protocol: Any = self._protocol
        streams = protocol.streams.values() if self.is_http2 else [protocol.stream]
        for stream in streams:
            if isinstance(stream, WSStream) and stream.buffer.length > stream.buffer.max_length:
                raise OverflowError

    async def _handle_output(self, event: events.Event) -> None:
        # anycorn also reports when it is idle. That is ignored, as the connection tracks it.
        if isinstance(event, events.RawData):
            self._transport.writer.write(event.data)
            await self._transport.writer.wait_for_room()
        elif isinstance(event, events.Closed):
            self._on_closed()
