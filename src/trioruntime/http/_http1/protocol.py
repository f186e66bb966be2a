"""Runs an `Http1State` on Trio."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ...lowlevel import Notifier
from .._access_log import AccessRecord
from .._asgi import Event
from .._open_requests import OpenRequests
from .._request import AsgiRequest, Changes, Requests
from .._server_state import ServerState
from .._transport import SocketTransport
from .parser import BadRequest, Upgrade
from .response import InvalidResponse, empty_response
from .state import NEED_DATA, Exchange, Http1Event, Http1State, Signal

# Lets another loop serve the open request and those after it. It returns the first event left.
Lend = Callable[[Http1State], Awaitable[Http1Event]]


class Output(Protocol):
    """The methods of `Writer` that a request uses."""

    def write(self, data: bytes) -> None: ...

    def hold(self, data: bytes) -> None: ...

    def is_full(self) -> bool: ...

    async def wait_for_room(self) -> None: ...


class Http1Driver(Protocol):
    """What a request needs of the code that runs its `Http1State`."""

    @property
    def writer(self) -> Output: ...

    def on_change(self) -> None:
        """Note that the request has held a head for the writer, or has begun to receive."""

    def on_body(self) -> None:
        """Note that the request has held a part of its response's body."""

    def request_ended(self) -> None: ...


class Http1Protocol:
    """Reads one connection's requests. One task at a time may call `next_request`.

    Args:
        on_change: Called when there is output to flush, or `needs_reader` may have become true.
        on_closed: Called when the protocol wants the connection closed, perhaps more than once.
    """

    def __init__(
        self,
        server: ServerState,
        transport: SocketTransport,
        requests: OpenRequests[AsgiRequest],
        *,
        on_change: Callable[[], None],
        on_closed: Callable[[], None],
        lend: Lend | None,
    ) -> None:
        self.state = Http1State(server.settings, transport.ends, server.lifespan_state)
        # This is None between the end of one request and the head of the next.
        self.request: Http1Request | None = None
        self.writer = transport.writer
        self.on_change = self.on_body = on_change
        self.lend = lend
        self._on_closed = on_closed
        self._server = server
        self._transport = transport
        self._requests = requests
        # The requests notify this, among other times when they end.
        self._changed = Notifier()

    async def next_request(self) -> "Http1Request | Upgrade | None":
        """Pass on the rest of the latest request's body, and return the next request to run.

        None means that there will be no more. A request is returned only after a checkpoint.
        """
        state = self.state
        if state.has_next_request():
            await trio.lowlevel.checkpoint()
        while True:
            event = state.next_event()
            if self.lend is not None and isinstance(event, Exchange):
                del event  # The loan can last long, and must not keep its first request alive.
                event = await self.lend(state)
            if event is NEED_DATA:
                state.feed(await self._transport.receive())
            elif self.request is not None and isinstance(event, dict):
                await self.request.put(event)
            elif self.request is not None and event is Signal.BODY_TOO_LARGE:
                await self.request.cut_off_upload()
            elif event is Signal.PAUSED:
                await self._changed.wait_until(lambda: self.request is None)
            else:
                return self.act_on(event)

    def act_on(self, event: Http1Event) -> "Http1Request | Upgrade | None":
        """Handle an event that needs no wait. If it gives no request, `next_request` must go on."""
        if isinstance(event, Exchange):
            self.request = Http1Request(self._server, self._requests, self._changed, self, event)
            return self.request
        if isinstance(event, BadRequest):
            self._refuse(event)
        elif event is Signal.CLOSE:
            self._on_closed()
        return event if isinstance(event, Upgrade) else None

    def request_ended(self) -> None:
        self.request = None
        if self.state.end_request():
            self._on_closed()

    def _refuse(self, error: BadRequest) -> None:
        self.writer.write(error.reply)
        self._server.log_refusal(error.status, str(error))
        self._on_closed()
        if self.request is not None:
            self.request.log_access(error.status)
            # Whatever the app still sends must not follow the refusal.
            self.writer.close()
            self.request.disconnect()
        elif error.reply and self._server.settings.access_log:
            scope = {"client": self._transport.ends.client}
            AccessRecord(scope, self._server.now).log(error.status)


class Http1Request(AsgiRequest):
    """An `AsgiRequest` whose response *exchange* encodes."""

    def __init__(
        self,
        server: ServerState,
        requests: Requests,
        changed: Changes,
        protocol: Http1Driver,
        exchange: Exchange,
    ) -> None:
        super().__init__(server, requests, exchange.scope, changed, exchange.response)
        self.exchange = exchange
        self.more_body = exchange.more_body
        self._protocol = protocol
        self._on_end = protocol.request_ended
        self._has_received = False
        if exchange.is_too_large:
            self._refuse_body()

    def needs_reader(self) -> bool:
        """Say whether the rest of the body, a disconnect or the next request would be acted on."""
        is_watched = self._disconnect_scope is not None or self._has_received
        return self.more_body or is_watched or self._progress.status != 0

    async def _receive(self) -> Event:
        if not self._has_received:
            self._has_received = True
            if self.exchange.first_event is not None:
                self._buffer.put(self.exchange.first_event)
                self._buffer.rotate()  # It goes before the parts that have arrived since.
            self._protocol.writer.hold(self.exchange.ask_for_body())
            self._protocol.on_change()
        return await super()._receive()

    async def _send(self, event: Event) -> None:
        if self._disconnect is not None:
            await self._check_send_after_end()
        protocol, response = self._protocol, self.exchange.response
        is_start = not response.status
        is_last = is_start and self._state.is_stopping()
        try:
            protocol.writer.hold(self.exchange.encode(event, is_last))
        except InvalidResponse:
            # An app may cut its response short once the client has gone. That is not a failure.
            if self._disconnect is None or response.ended:
                raise
            return
        if is_start:
            protocol.on_change()
            return
        protocol.on_body()
        if response.finished:
            self._note_answered()
        if protocol.writer.is_full():
            await protocol.writer.wait_for_room()
        if response.ended:
            self.disconnect()
        else:
            # A send waits only when a buffer is full. Without this checkpoint, an endless stream
            # could keep other tasks from running, and could not be cancelled.
            await self._checkpoint()

    async def _end_response(self) -> None:
        if not self._progress.status:
            self._protocol.writer.write(empty_response(500))
