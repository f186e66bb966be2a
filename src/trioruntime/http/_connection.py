"""One client's connection: its tasks, and which of them reads.

A connection has one task that times its idleness, one that writes and one that reads. An HTTP/2
request or a WebSocket gets a task of its own.

Starting a task costs about as much as the rest of a small request, so an HTTP/1 request runs in the
reading task. Another one is started only if the app waits while input matters, and some may have
arrived.
"""

import contextvars
import enum
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from ..lowlevel import describe_error, get_logger
from ._admission import Admission
from ._anycorn import AnycornRequest, HttpProtocol, SendToProtocol
from ._asgi import Scope
from ._http1.parser import Upgrade
from ._http1.protocol import Http1Protocol, Http1Request
from ._open_requests import OpenRequests
from ._request import AsgiRequest
from ._server_state import ServerState
from ._task_scope import TaskScope, TrioTaskScope
from ._transport import (
    CONNECTION_ERRORS,
    HTTP2_QUIET_TIME,
    RECEIVE_SIZE,
    UPLOAD_QUIET_TIME,
    SocketTransport,
)
from ._watcher import CAN_WAIT_FOR_SELECTOR, InputWatch

if TYPE_CHECKING:
    from ._lending.lender import Lender

logger = get_logger("trioruntime")


class Phase(enum.StrEnum):
    """What the reading task is doing."""

    READING = enum.auto()  # It is about to run, or waits where `_read_scope` can interrupt it.
    IDLE = enum.auto()  # It waits for a request, and only closing the socket interrupts it.
    INLINE = enum.auto()  # It runs an HTTP/1 request, so nothing is read.
    # The connection has failed or timed out, or either side has finished with it.
    CLOSING = enum.auto()
    CLOSING_INLINE = enum.auto()


# Every request uses these, and on Python 3.11 a global is much faster to read than a member.
READING, IDLE, INLINE, CLOSING, CLOSING_INLINE = Phase
INLINE_PHASES = (INLINE, CLOSING_INLINE)

NEXT_PHASE = {
    READING: {"wait": IDLE, "read": READING, "run": INLINE, "close": CLOSING},
    IDLE: {"read": READING, "close": CLOSING},
    INLINE: {"read": READING, "close": CLOSING_INLINE},
    CLOSING: {"read": CLOSING, "run": CLOSING_INLINE, "close": CLOSING},
    CLOSING_INLINE: {"read": CLOSING, "close": CLOSING_INLINE},
}


class Connection:
    """Serves *transport*, and then closes it and releases *admission*."""

    # `serve` sets these before any other method can be called.
    _nursery: trio.Nursery
    _context: contextvars.Context
    # The latest task to enter `_read`.
    _reader: trio.lowlevel.Task

    def __init__(
        self,
        state: ServerState,
        protocol_settings: dict[str, Any],
        transport: SocketTransport,
        admission: Admission,
        lender: "Lender | None",
    ) -> None:
        self._state = state
        self._protocol_settings = protocol_settings
        self._transport = transport
        self._admission = admission
        self._requests = OpenRequests[AsgiRequest](state)
        self._lend = None
        if lender is not None and transport.tls is None:
            self._lend = partial(lender.lend, transport, self._requests, admission)
        self._phase = READING
        self._catch_up_soon = partial(state.next_turn.call, self._catch_up)
        self._watch = None
        if lender is None and transport.tls is None and CAN_WAIT_FOR_SELECTOR:
            self._watch = InputWatch(
                state.selector, transport.socket, RECEIVE_SIZE, self._parse, self._catch_up_soon
            )
        # Both are None until the TLS handshake has succeeded. An upgrade replaces one by the other.
        self._http1: Http1Protocol | None = None
        self._anycorn: HttpProtocol | None = None
        # This is the scope of the latest wait for input. It never contains the app.
        self._read_scope = trio.CancelScope()

    async def serve(self, served: "set[Connection]") -> None:
        """Stay in *served* until the socket closes and the requests end. Errors are only logged."""
        served.add(self)
        self._context = contextvars.copy_context()
        try:
            with self._admission.scope:
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self._write)
                    self._start_request_task(self._read)
                    if await self._requests.wait_for_idle_timeout():
                        self._close()
        except Exception as error:
            name = self._state.server.name
            logger.warning("%s dropped a connection: %s", name, describe_error(error))
        finally:
            served.remove(self)
            self._close_socket()

    def drain(self) -> None:
        """Shorten the idle timeout, and close the WebSockets. Requests are left to finish."""
        self._requests.restart_timer()
        for request in self._requests.open:
            if isinstance(request, AnycornRequest):
                self._nursery.start_soon(request.close_websocket)

    def end_event_streams(self) -> None:
        for request in self._requests.open:
            if request.is_event_stream:
                self._nursery.start_soon(request.end_event_stream)

    def _catch_up(self) -> None:
        """Send the output that was held, and see that the input is read if that matters."""
        self._transport.writer.flush()
        # This runs in another task, so a request that is still inline is waiting.
        if self._http1 is not None and self._phase in INLINE_PHASES:
            request = self._http1.request
            if not self._is_quiet(self._http1) and (request is None or request.needs_reader()):
                self._phase = NEXT_PHASE[self._phase]["read"]
                self._start_request_task(self._read)

    def _is_quiet(self, http1: Http1Protocol) -> bool:
        """Say whether a reader would only wait, and `_watch` will say when that changes."""
        if self._watch is None or not self._watch.is_quiet or self._phase is not INLINE:
            return False
        # The drain may cancel the task of an event stream, so that task must not stay the reader.
        return not (http1.state.has_input() or (http1.request and http1.request.is_event_stream))

    def _start_request_task(self, async_fn: Callable[..., Awaitable[None]], *args: object) -> None:
        """Run *async_fn* in a new task. Its last argument is that task's `TaskScope`."""

        async def run() -> None:
            with ExitStack() as stack:
                await async_fn(*args, TrioTaskScope(stack))

        self._nursery.start_soon(run, name=f"{self._state.server.name} request")

    async def _read(self, task_scope: TaskScope) -> None:
        """Read and run requests, until the input ends or another task has taken over."""
        task = self._reader = trio.lowlevel.current_task()
        while self._phase is READING:
            # Each request gets context variables of its own. They apply from the next checkpoint.
            task.context = self._context.copy()
            request = None
            if self._watch and self._http1 and self._http1.state.is_idle():
                # Most requests come in one read, and so need no cancel scope.
                self._phase = NEXT_PHASE[self._phase]["wait"]
                try:
                    request = await self._watch.receive()
                except CONNECTION_ERRORS:
                    self._close()
                finally:
                    self._phase = NEXT_PHASE[self._phase]["read"]
            if not isinstance(request, Http1Request):
                request = await self._next_http1_request(request)
                if request is None:
                    break
            app = self._state.app if self._admission.is_admitted else self._admission.ask_again()
            if not self._admission.is_admitted:
                request.exchange.response.forbid_keep_alive()
            self._phase = NEXT_PHASE[self._phase]["run"]
            if request.needs_reader():
                self._catch_up_soon()
            try:
                await request.run(app, task_scope)
            finally:
                # A task that has taken over may be running a later request inline.
                is_still_reader = self._phase in INLINE_PHASES and self._reader is task
                if is_still_reader:
                    self._phase = NEXT_PHASE[self._phase]["read"]
            if not is_still_reader:
                return
        await self._finish()

    def _parse(self, data: bytes) -> Http1Request | Upgrade | None:
        """Act on the input of an idle connection, just before its reading task wakes."""
        http1 = self._http1
        assert http1 is not None
        # If the phase stayed IDLE, `_close` would close the writer under an open request.
        self._phase = NEXT_PHASE[self._phase]["read"]
        http1.state.feed(data)
        return http1.act_on(http1.state.next_event()) if self._phase is READING else None

    async def _next_http1_request(self, upgrade: Upgrade | None) -> Http1Request | None:
        """Return None once there are no more. Other protocols are served to their end first."""
        if self._phase is CLOSING:
            return None
        try:
            with trio.CancelScope() as self._read_scope:
                http1 = self._http1
                found = upgrade or await (http1.next_request() if http1 else self._negotiate())
                if not isinstance(found, Upgrade):
                    return found
                await self._run_anycorn(found)
        except CONNECTION_ERRORS:
            self._close()
        except Exception as error:
            # Only the error's type is logged, because its text may quote the request.
            name = self._state.server.name
            logger.debug("%s closed a connection whose input gave %s", name, type(error).__name__)
            self._close()
        return None

    async def _negotiate(self) -> Http1Request | Upgrade | None:
        """Return what the client asks for first."""
        if await self._transport.handshake():
            return Upgrade(b"", is_http2=True)
        self._http1 = Http1Protocol(
            self._state,
            self._transport,
            self._requests,
            on_change=self._catch_up_soon,
            on_closed=self._close,
            lend=self._lend,
        )
        return await self._http1.next_request()

    async def _run_anycorn(self, upgrade: Upgrade) -> None:
        self._http1 = None
        if upgrade.is_http2:
            self._requests.rule_out_half_close()
        self._anycorn = HttpProtocol(
            self._protocol_settings,
            self._transport,
            is_http2=upgrade.is_http2,
            nursery=self._nursery,
            start_request=self._start_anycorn_request,
            on_closed=self._close,
        )
        await self._anycorn.run(upgrade.unread)

    def _start_anycorn_request(self, scope: Scope, send: SendToProtocol) -> AnycornRequest:
        request = AnycornRequest(self._state, self._requests, scope, send)
        self._start_request_task(request.run, self._admission.ask_again())
        return request

    def _close(self) -> None:
        """Stop reading. What has been queued for the client is still written."""
        if self._phase is IDLE:
            # No request is open, so the writer can finish. Closing the socket then ends the read.
            self._transport.writer.close()
        self._phase = NEXT_PHASE[self._phase]["close"]
        self._read_scope.cancel()
        if self._phase is CLOSING_INLINE:
            self._catch_up_soon()  # It takes a reading task to finish the connection.
        self._requests.rule_out_half_close()

    async def _finish(self) -> None:
        """End the open requests once reading has stopped, and then let the writer finish."""
        if self._http1 is not None and self._http1.request is not None:
            self._http1.request.disconnect()
        if self._anycorn is not None:
            await self._anycorn.close()
        # If the client has really gone, a write fails, and `_write` ends this wait.
        await self._requests.finish()
        self._transport.writer.close()

    async def _write(self) -> None:
        """Run the writer, and then close the socket, although an app may still be running."""
        await self._transport.writer.run()
        self._close()
        # Without the alert, an HTTP/1.0 client can tell that its response was cut short.
        if not self._http1.state.is_cut_short if self._http1 else self._anycorn is not None:
            await self._transport.send_close_notify()
        if self._http1.state.has_unread_input if self._http1 else self._requests.has_unread_body:
            await self._transport.linger(UPLOAD_QUIET_TIME)
        elif self._anycorn is not None and self._anycorn.is_http2:
            await self._transport.linger(HTTP2_QUIET_TIME)
        self._close_socket()

    def _close_socket(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._transport.close()
        self._admission.release()
