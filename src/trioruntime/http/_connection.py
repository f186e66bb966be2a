"""One client's connection: its socket, around anycorn's HTTP/1.1, HTTP/2 and WebSocket protocols.

anycorn's own server shields its writes, which lets a client outlast any deadline, and it leaves
tasks waiting for good after some disconnects. So only its protocols are used.
"""

import contextlib
import math
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from anycorn import events

from .._core.errors import describe
from .._core.logs import logger
from .._core.waiting import Changes
from ._asgi import Event, Scope
from ._exchange import Exchange
from ._protocols import Http2, Protocols
from ._site import Site
from ._writer import Writer

LAST_CALL = 0.1  # At the drain, for a request that is already on its way over an idle connection.
LINGER = 5
HTTP2_QUIET = 0.5  # Such a client sends window updates for as long as it reads.
GONE = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class Connection:
    """`spawn_app` and `spawn` make this the task group that anycorn's protocols ask for."""

    _nursery: trio.Nursery
    _protocols: Protocols | None = None

    def __init__(self, site: Site, tcp: trio.SocketStream) -> None:
        self._site = site
        self._tcp = tcp
        self._stream: trio.abc.Stream = tcp
        if site.tls:
            self._stream = trio.SSLStream(tcp, site.tls, server_side=True, https_compatible=True)
        self._writer = Writer(self._stream)
        self._reading = trio.CancelScope()
        self._in_progress: set[Exchange] = set()
        self._answering = 0
        self._input_left = self._closing = False
        self._changes = Changes()

    async def serve(self) -> None:
        """Serve until the connection closes and its requests end. No error gets out."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._site.connections.add(self)
                self._nursery.start_soon(self._write)
                self._set_idle_deadline()
                await self._read()
                await self._hang_up()
        except Exception as error:
            logger.warning("%s dropped a connection: %s", self._site.server.name, describe(error))
        finally:
            self._site.connections.discard(self)
            self._tcp.socket.close()

    def drain(self) -> None:
        self._set_idle_deadline()
        for exchange in self._in_progress:
            self._nursery.start_soon(exchange.send_away)

    async def spawn_app(
        self, app: object, config: object, scope: Scope, send: Callable[..., Awaitable[None]]
    ) -> Callable[[Event], Awaitable[None]]:
        scope["extensions"].pop("http.response.pathsend", None)
        exchange = Exchange(self._site, scope, send, self._note_end, self._is_listening)
        self._in_progress.add(exchange)
        self._answering += 1
        self._set_idle_deadline()
        self._nursery.start_soon(self._answer, exchange, name=f"{self._site.server.name} request")
        return exchange.put

    def spawn(self, async_fn: Callable[..., Awaitable[None]], *args: object) -> None:
        self._nursery.start_soon(async_fn, *args)

    async def _answer(self, exchange: Exchange) -> None:
        await exchange.run()
        self._answering -= 1
        self._changes.notify()

    def _note_end(self, exchange: Exchange) -> None:
        self._in_progress.remove(exchange)
        self._input_left = exchange.more_body
        self._set_idle_deadline()

    def _set_idle_deadline(self) -> None:
        allowed = LAST_CALL if self._site.draining else self._site.keep_alive_timeout
        self._reading.deadline = math.inf if self._in_progress else trio.current_time() + allowed

    async def _read(self) -> None:
        try:
            with self._reading:
                protocols = self._protocols = await self._choose_protocol()
                await protocols.current.initiate()
                while data := await self._stream.receive_some():
                    await protocols.feed(bytes(data))
        except GONE:
            self._closing = True
        except Exception as error:  # Its text may quote the request.
            name, kind = self._site.server.name, type(error).__name__
            logger.debug("%s closed a connection whose input gave %s", name, kind)
            self._closing = True

    async def _choose_protocol(self) -> Protocols:
        site, socket, alpn, tls = self._site, self._tcp.socket, None, None
        if isinstance(self._stream, trio.SSLStream):
            await self._stream.do_handshake()
            alpn, tls = self._stream.selected_alpn_protocol(), _tls_extension(self._stream)
        ends = socket.getpeername()[:2], socket.getsockname()[:2]
        shared = site.app, site.config, site.context
        return Protocols(*shared, self, site.state, *ends, self._take_event, tls, alpn=alpn)

    async def _take_event(self, event: events.Event) -> None:
        if isinstance(event, events.RawData):
            self._writer.write(event.data)
            await self._writer.wait_for_room()
        elif isinstance(event, events.Closed):
            self._close()

    def _close(self) -> None:
        self._closing = True
        self._reading.cancel()
        self._changes.notify()

    @property
    def _is_http2(self) -> bool:
        return self._protocols is not None and isinstance(self._protocols.current, Http2)

    def _is_listening(self) -> bool:
        """Say whether a client that has ended an exchange may only have closed its half."""
        return not (self._closing or self._is_http2)

    async def _hang_up(self) -> None:
        half_closed = not self._reading.cancelled_caught and self._is_listening()
        if self._protocols:
            protocol = self._protocols.current
            await protocol.handle(events.Closed())
            if isinstance(protocol, Http2):
                protocol.connection.close_connection()
                self._writer.write(protocol.connection.data_to_send())
        if half_closed:
            await self._changes.wait_until(lambda: self._closing or not self._answering)
        self._writer.close()

    async def _write(self) -> None:
        await self._writer.run()
        self._close()
        if self._input_left or self._is_http2:
            await self._linger(LINGER if self._input_left else HTTP2_QUIET)
        self._tcp.socket.close()

    async def _linger(self, quiet: float) -> None:
        """Discard input for a while. Closing on it sends a reset, which can destroy the reply."""
        with trio.move_on_after(LINGER), contextlib.suppress(*GONE, trio.BusyResourceError):
            await self._tcp.send_eof()
            with trio.move_on_after(quiet) as silence:
                while await self._tcp.receive_some():
                    silence.deadline = trio.current_time() + quiet


def _tls_extension(stream: trio.SSLStream[Any]) -> dict[str, Any]:
    """Return what ASGI's TLS extension puts in a scope."""
    certificate = stream.getpeercert(True)
    chain = [ssl.DER_cert_to_PEM_cert(certificate)] if certificate else []
    unknown = dict.fromkeys(["server_cert", "tls_version", "cipher_suite"])
    return unknown | {"client_cert_chain": chain}
