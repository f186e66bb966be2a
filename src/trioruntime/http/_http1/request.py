"""One HTTP/1 request, whose response is encoded without anycorn."""

from collections.abc import Callable

import trio

from ...lowlevel import Notifier
from .._asgi import Event, Scope
from .._request import AsgiRequest, RequestOwner
from .._server_state import ServerState
from .._writer import Writer
from .response import CONTINUE, InvalidResponse, ResponseEncoder, empty_response


class Http1Request(AsgiRequest):
    """An `AsgiRequest` that encodes its own response.

    Args:
        has_large_body: Whether too much of the body is still to come for it to be discarded.
        expects_continue: Whether the client waits to be asked for its body.
        on_change: Called when there is output to flush, or `needs_reader` may have become true.
    """

    __slots__ = (
        "_encoder",
        "_expects_continue",
        "_has_large_body",
        "_has_received",
        "_on_change",
        "_writer",
    )

    def __init__(
        self,
        state: ServerState,
        owner: RequestOwner,
        scope: Scope,
        changed: Notifier,
        encoder: ResponseEncoder,
        writer: Writer,
        has_large_body: bool,
        expects_continue: bool,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(state, owner, scope, changed, encoder)
        self._encoder = encoder
        self._writer = writer
        self._has_large_body = has_large_body
        self._expects_continue = expects_continue
        self._on_change = on_change
        self._has_received = False

    @property
    def needs_reader(self) -> bool:
        """Whether the rest of the body, a disconnect or the next request would be acted on now."""
        is_watched = self._app_scope is not None or self._has_received
        return self.more_body or is_watched or self._encoder.status != 0

    @property
    def allows_another(self) -> bool:
        """Whether the response was complete, and lets the connection carry another request."""
        return self._encoder.finished and self._encoder.keep_alive

    def make_last(self) -> None:
        """Have the connection closed after this request. Call this before the app runs."""
        self._encoder.forbid_keep_alive()

    def refuse(self, status: int) -> None:
        """End a request whose body is malformed, with *status* if the app has not answered."""
        if not self._encoder.status:
            self._writer.write(empty_response(status))
            self._log_access(status)
        # Whatever the app still sends must not follow the refusal.
        self._writer.close()
        self.disconnect()

    async def _receive(self) -> Event:
        if not self._has_received:
            self._has_received = True
            if self._expects_continue and self.more_body and not self._encoder.status:
                self._expects_continue = False
                self._writer.hold(CONTINUE)
            self._on_change()
        return await super()._receive()

    async def _send(self, event: Event) -> None:
        if self._disconnect is not None:
            await self._check_send_after_end()
        kind, encoder, writer = event["type"], self._encoder, self._writer
        try:
            if kind == "http.response.start":
                is_last = self._state.stopping or (self.more_body and self._cannot_skip_body())
                writer.hold(encoder.start(event["status"], event.get("headers", ()), is_last))
                self._on_change()
                return
            if kind != "http.response.body":
                raise InvalidResponse(f"an HTTP/1 response cannot have an event of type {kind!r}")
            more_body = event.get("more_body", False)
            writer.hold(encoder.body(bytes(event.get("body", b"")), more_body))
        except InvalidResponse:
            # An app may cut its response short once the client has gone. That is not a failure.
            if self._disconnect is None or encoder.ended:
                raise
            return
        self._on_change()
        if encoder.finished:
            self._note_answered()
        if writer.is_full:
            await writer.wait_for_room()
        if more_body:
            # A send waits only when a buffer is full. Without this checkpoint, an endless stream
            # could keep other tasks from running, and could not be cancelled.
            await trio.lowlevel.checkpoint()
        else:
            self.disconnect()

    def _cannot_skip_body(self) -> bool:
        """Say whether the rest of the body is too large to discard, or may never be sent."""
        return self._has_large_body or self._expects_continue or self.refusal != 0

    async def _end_response(self) -> None:
        if not self._encoder.status:
            self._writer.write(empty_response(500))
