"""One client's connection: its socket, its tasks and how it closes.

A connection has one task that times its idleness, one that writes and one that reads. An HTTP/2
request or a WebSocket gets a task of its own.

Starting a task costs about as much as the rest of a small request, so an HTTP/1 request runs in the
task that read it. Another reading task is started only if the app waits while input matters.
"""

import contextvars
import math
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from ..lowlevel import Notifier, describe_error, get_logger
from ._admission import MAX_EXCESS_TIME, ConnectionLimit
from ._anycorn import AnycornRequest, HttpProtocol, ProtocolSettings, SendToProtocol
from ._asgi import HOST, AsgiApp, Scope
from ._http1 import Http1Protocol, Http1Request, Upgrade
from ._idle import IdleTimer
from ._request import AsgiRequest
from ._server_state import ServerState
from ._transport import (
    CONNECTION_ERRORS,
    HTTP2_QUIET_TIME,
    UPLOAD_QUIET_TIME,
    linger,
    send_close_notify,
)
from ._writer import Writer

logger = get_logger("trioruntime")

# The most bytes that are read from a socket at once.
RECEIVE_SIZE = 64 * 2**10


class Connection:
    """Serves one accepted socket, and closes it."""

    # `serve` sets these before any other method can be called.
    _nursery: trio.Nursery
    _context: contextvars.Context

    def __init__(
        self,
        state: ServerState,
        protocol_settings: ProtocolSettings,
        accepted: trio.SocketStream,
        limit: ConnectionLimit,
    ) -> None:
        self._state = state
        self._protocol_settings = protocol_settings
        self._limit = limit
        self._is_admitted = limit.try_admit(self)
        # This scope ends a connection that stays past the limit.
        self._excess_scope = trio.CancelScope(
            relative_deadline=math.inf if self._is_admitted else MAX_EXCESS_TIME
        )
        # Trio's own reads and writes each add a checkpoint, which the plain socket avoids.
        self._socket = socket.socket(fileno=accepted.socket.detach())
        self._tcp = trio.SocketStream(trio.socket.from_stdlib_socket(self._socket))
        self._tls: trio.SSLStream[trio.abc.Stream] | None = None
        if state.ssl_context:
            self._tls = trio.SSLStream(
                self._tcp, state.ssl_context, server_side=True, https_compatible=True
            )
        self._writer = Writer(self._tls or self._tcp, None if self._tls else self._socket)
        self._catch_up_soon = partial(state.next_turn.call, self._catch_up)
        self._idle_timer = IdleTimer(state)
        # Both are None until the TLS handshake has succeeded. An upgrade replaces one by the other.
        self._http1: Http1Protocol | None = None
        self._anycorn: HttpProtocol | None = None
        # This is the scope of the latest wait for input. It never contains the app.
        self._read_scope = trio.CancelScope()
        # The request that is running in the reading task, and so keeps that from reading.
        self._inline_request: Http1Request | None = None
        # Whether the reading task is in `_read_idle`, which `_read_scope` cannot interrupt.
        self._is_reading_idle = False
        # A request is open until its response is over or its input has ended. In the second case
        # it may still be answered, so those that have not been are counted separately.
        self._open_requests: set[AsgiRequest] = set()
        self._unanswered = 0
        # Whether the request that ended last did so before the client had sent all of its body.
        self._has_unread_body = False
        # Whether the connection has failed or timed out, or either side has finished with it.
        self._closing = False
        # This wakes `_finish` when a request has been answered or `_close` is called.
        self._changed = Notifier()

    async def serve(self) -> None:
        """Serve until the connection closes and its requests end. Errors are logged, not raised."""
        self._context = contextvars.copy_context()
        try:
            with self._state.track_connection(self), self._excess_scope:
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self._write)
                    self._start_reading()
                    if await self._idle_timer.wait():
                        self._close()
        except Exception as error:
            name = self._state.server.name
            logger.warning("%s dropped a connection: %s", name, describe_error(error))
        finally:
            self._close_socket()

    def drain(self) -> None:
        """Shorten the idle timeout, and close the WebSockets. Requests are left to finish."""
        self._idle_timer.restart()
        for request in self._open_requests:
            if isinstance(request, AnycornRequest):
                self._nursery.start_soon(request.close_websocket)

    def end_event_streams(self) -> None:
        for request in self._open_requests:
            if request.is_event_stream:
                self._nursery.start_soon(request.end_event_stream)

    def request_began(self, request: AsgiRequest) -> None:
        self._unanswered += 1
        self._open_requests.add(request)
        self._idle_timer.pause()

    def request_answered(self) -> None:
        self._unanswered -= 1
        self._changed.notify()

    def request_ended(self, request: AsgiRequest) -> None:
        self._open_requests.remove(request)
        self._has_unread_body = request.more_body
        if not self._open_requests:
            self._idle_timer.resume()

    def client_may_be_reading(self) -> bool:
        """Say whether a client whose input has ended may still be waiting for its response.

        An HTTP/1.1 client may close only its sending half. That looks the same as a full close
        until a write fails.
        """
        return not (self._closing or self._is_http2)

    def _catch_up(self) -> None:
        """Send the output that was held, and see that the input is read if that matters."""
        self._writer.flush()
        # This runs in another task, so a request that is still inline is waiting.
        if self._inline_request is not None and self._inline_request.needs_reader:
            self._inline_request = None
            self._start_reading()

    def _start_reading(self) -> None:
        self._start_request_task(self._read)

    def _start_request_task(self, async_fn: Callable[..., Awaitable[None]], *args: object) -> None:
        """Run *async_fn* in a new task. Its last argument is a cancel scope around the call."""

        async def run() -> None:
            with trio.CancelScope() as task_scope:
                await async_fn(*args, task_scope)

        self._nursery.start_soon(run, name=f"{self._state.server.name} request")

    async def _read(self, task_scope: trio.CancelScope) -> None:
        """Read and run requests, until the input ends or another task has taken over."""
        task = trio.lowlevel.current_task()
        while not self._closing:
            # Each request gets context variables of its own. They apply from the next checkpoint.
            task.context = self._context.copy()
            request = None
            if self._tls is None and self._http1 is not None and self._http1.is_idle:
                request = await self._read_idle(self._http1)
            if not isinstance(request, Http1Request):
                request = await self._next_http1_request(request)
                if request is None:
                    break
            app = self._state.app if self._is_admitted else self._choose_app()
            if not self._is_admitted:
                request.make_last()
            self._inline_request = request
            if request.needs_reader:
                self._catch_up_soon()
            try:
                await request.run(app, task_scope)
            finally:
                is_still_reader = self._inline_request is request
                if is_still_reader:
                    self._inline_request = None
            if not is_still_reader:
                return
        await self._finish()

    async def _read_idle(self, http1: Http1Protocol) -> Http1Request | Upgrade | None:
        """Read once, without the cost of a cancel scope. That is enough for most requests."""
        self._is_reading_idle = True
        try:
            data = await self._receive()
        except CONNECTION_ERRORS:
            self._closing = True
            return None
        finally:
            self._is_reading_idle = False
        return None if self._closing else http1.request_in(data)

    async def _next_http1_request(self, upgrade: Upgrade | None) -> Http1Request | None:
        """Return None once there are no more. Other protocols are served to their end first."""
        if self._closing:
            return None
        try:
            with trio.CancelScope() as self._read_scope:
                http1 = self._http1
                found = upgrade or await (http1.next_request() if http1 else self._negotiate())
                if not isinstance(found, Upgrade):
                    return found
                await self._feed_anycorn(found.unread)
        except CONNECTION_ERRORS:
            self._closing = True
        except Exception as error:
            # Only the error's type is logged, because its text may quote the request.
            name = self._state.server.name
            logger.debug("%s closed a connection whose input gave %s", name, type(error).__name__)
            self._closing = True
        return None

    async def _negotiate(self) -> Http1Request | Upgrade | None:
        """Do the TLS handshake, if there is one, and return what the client asks for first."""
        if self._tls is not None:
            await self._tls.do_handshake()
            if self._tls.selected_alpn_protocol() == "h2":
                return Upgrade(b"")
        self._http1 = Http1Protocol(
            self._state,
            self,
            **self._describe_ends(),
            receive=self._receive,
            writer=self._writer,
            on_change=self._catch_up_soon,
            on_closed=self._close,
        )
        return await self._http1.next_request()

    async def _feed_anycorn(self, data: bytes) -> None:
        self._http1 = None
        self._anycorn = HttpProtocol(
            self._protocol_settings,
            **self._describe_ends(),
            alpn_protocol=self._tls.selected_alpn_protocol() if self._tls else None,
            writer=self._writer,
            nursery=self._nursery,
            start_request=self._start_anycorn_request,
            on_closed=self._close,
        )
        await self._anycorn.start()
        data = data or await self._receive()
        while data:
            await self._anycorn.feed(data)
            data = await self._receive()

    def _describe_ends(self) -> dict[str, Any]:
        return {
            "tls_extension": _tls_extension(self._tls) if self._tls else None,
            "client_address": self._socket.getpeername()[:2],
            "server_address": self._socket.getsockname()[:2],
        }

    async def _receive(self) -> bytes:
        if self._tls is not None:
            return bytes(await self._tls.receive_some())
        while True:
            # The wait comes first, because a client seldom sends again before it has its response.
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(RECEIVE_SIZE)
            except BlockingIOError:
                continue

    def _start_anycorn_request(self, scope: Scope, send: SendToProtocol) -> AnycornRequest:
        request = AnycornRequest(self._state, self, scope, send)
        headers = dict(scope["headers"])
        if request.has_large_headers:
            target_bytes = len(scope["raw_path"]) + len(scope["query_string"])
            request.set_refusal(414 if target_bytes > self._state.max_header_bytes else 431)
        elif not HOST.fullmatch(headers.get(b"host", b"")):
            self._state.log_refusal(400, "its authority is not a host and a port")
            request.set_refusal(400)
        elif (length := headers.get(b"content-length", b"")).isdigit():
            request.check_body_size(int(length))
        self._start_request_task(request.run, self._choose_app())
        return request

    def _choose_app(self) -> AsgiApp:
        # A client that closes one connection and opens another can be accepted before its close
        # has been seen. So a connection that is past the limit asks again for each request.
        if not (self._is_admitted or self._closing) and self._limit.try_admit(self):
            self._is_admitted = True
            self._excess_scope.deadline = math.inf
        if self._is_admitted:
            return self._state.app
        self._limit.log_refusal()
        return self._limit.busy_app

    def _close(self) -> None:
        """Stop reading. What has been queued for the client is still written."""
        self._closing = True
        self._read_scope.cancel()
        if self._is_reading_idle:
            # No request is open, so the writer can finish. Closing the socket then ends the read.
            self._writer.close()
        self._changed.notify()

    @property
    def _is_http2(self) -> bool:
        return self._anycorn is not None and self._anycorn.is_http2

    async def _finish(self) -> None:
        """End the open requests once reading has stopped, and then let the writer finish."""
        self._idle_timer.stop()
        # This is decided first, because closing the protocol can call `_close`.
        half_closed = self.client_may_be_reading()
        if self._http1 is not None:
            self._http1.close()
        if self._anycorn is not None:
            await self._anycorn.close()
        if half_closed:
            # The writer stays open for the responses. If the client has really gone, a write
            # fails, and `_write` ends this wait.
            await self._changed.wait_until(lambda: self._closing or not self._unanswered)
        self._writer.close()

    async def _write(self) -> None:
        """Run the writer, and then close the socket, although an app may still be running."""
        await self._writer.run()
        self._close()
        # Without the alert, an HTTP/1.0 client can tell that its response was cut short.
        is_orderly = not self._http1.is_cut_short if self._http1 else self._anycorn is not None
        if self._tls is not None and is_orderly:
            await send_close_notify(self._tls)
        if self._http1.has_unread_input if self._http1 else self._has_unread_body:
            await linger(self._tcp, UPLOAD_QUIET_TIME)
        elif self._is_http2:
            await linger(self._tcp, HTTP2_QUIET_TIME)
        self._close_socket()

    def _close_socket(self) -> None:
        self._tcp.socket.close()
        self._limit.release(self)


def _tls_extension(stream: trio.SSLStream[Any]) -> dict[str, Any]:
    """Return what ASGI's TLS extension puts in a scope. None stands for an unknown value."""
    certificate = stream.getpeercert(True)
    return {
        "server_cert": None,
        "tls_version": None,
        "cipher_suite": None,
        "client_cert_chain": [ssl.DER_cert_to_PEM_cert(certificate)] if certificate else [],
    }
