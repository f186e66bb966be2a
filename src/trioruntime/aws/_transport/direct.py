"""An HTTP/1.1 connection straight to the endpoint, plain or TLS.

It waits on a non-blocking socket itself, and so passes through the scheduler once for each
exchange. Trio's streams, and especially `SSLStream`, do so several times.
"""

import socket
import ssl
from collections.abc import Callable
from typing import Self, TypeVar, TypeVarTuple

import trio

from .._services import Endpoint
from .common import Reply, Request
from .parser import ReplyParser
from .pool import Pool

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The most that one `recv` call reads.
RECEIVE_BYTES = 64 * 2**10

# How much of a body is sent before other tasks get a turn.
SEND_BYTES = 256 * 2**10


def direct_pool(endpoint: Endpoint, tls: ssl.SSLContext | None) -> Pool:
    return Pool(
        endpoint.authority, lambda: DirectConnection.open(endpoint, tls), takes_deadlines=True
    )


class DirectConnection:
    """A `Connection` that owns *sock*."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._sent_all = True
        self._parser = ReplyParser()

    @classmethod
    async def open(cls, endpoint: Endpoint, tls: ssl.SSLContext | None) -> Self:
        stream = await trio.open_tcp_stream(endpoint.host, endpoint.port)
        # Trio has resolved the name and connected. From here on, the standard socket is used.
        sock = socket.socket(fileno=stream.socket.detach())
        sock.setblocking(False)
        if tls is None:
            return cls(sock)
        sock = tls.wrap_socket(sock, server_hostname=endpoint.host, do_handshake_on_connect=False)
        connection = cls(sock)
        try:
            await connection._when_ready(sock.do_handshake)
        except BaseException:
            connection.close()
            raise
        return connection

    async def exchange(self, request: Request) -> Reply:
        self._parser.expect(request.method, request.max_reply_bytes)
        # Sending rarely has to wait, so without this check a cancelled call would still be sent.
        await trio.lowlevel.checkpoint_if_cancelled()
        lines = "\r\n".join(map(": ".join, request.headers))
        head = f"{request.method} {request.target} HTTP/1.1\r\n{lines}\r\n\r\n".encode()
        if len(request.body) <= SEND_BYTES:
            await self._send_all(memoryview(head + request.body))
        else:
            await self._send_large(head, memoryview(request.body))
        # The reply is unlikely to be here yet. This wait also makes each exchange a checkpoint.
        await trio.lowlevel.wait_readable(self._socket)
        while True:
            data = await self._when_ready(self._socket.recv, RECEIVE_BYTES)
            if reply := self._parser.feed(data):
                return reply
            # A large reply may never make `recv` wait, so other tasks get their turn here.
            await trio.lowlevel.checkpoint()

    def reply_began(self) -> bool:
        return self._parser.received > 0

    def stays_open(self) -> bool:
        return self._parser.keep_alive and self._sent_all

    def is_still_usable(self) -> bool:
        # A read that would block means that nothing has arrived. Any other result means that the
        # connection is discarded, so it does not matter that the read may consume a byte.
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    def close(self) -> None:
        if self._socket.fileno() != -1:
            # This wakes a task that is waiting on the socket, with `ClosedResourceError`.
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def _send_all(self, unsent: memoryview) -> None:
        while unsent:
            sent = await self._when_ready(self._socket.send, unsent, writing=True)
            unsent = unsent[sent:]

    async def _send_large(self, head: bytes, body: memoryview) -> None:
        """Send *head*, and then *body* in pieces, without copying it."""
        try:
            await self._send_all(memoryview(head))
            for start in range(0, len(body), SEND_BYTES):
                # This comes first, so that the send notices a `close` that was called meanwhile.
                await trio.lowlevel.checkpoint()
                await self._send_all(body[start : start + SEND_BYTES])
        except OSError:
            # S3 may refuse an upload by its headers, and hang up before the body has been sent.
            # The caller goes on to read that refusal. If there is none, the read fails too.
            if self._socket.fileno() == -1:
                raise
            self._sent_all = False

    async def _when_ready(self, fn: Callable[[*Args], T], *args: *Args, writing: bool = False) -> T:
        """Call the socket method *fn* until it does not block, waiting for the socket in between.

        TLS may need to write during a read, or the reverse, and its errors say which. For a plain
        socket, *writing* says which.
        """
        while True:
            try:
                return fn(*args)
            except ssl.SSLWantReadError:
                wait = trio.lowlevel.wait_readable
            except ssl.SSLWantWriteError:
                wait = trio.lowlevel.wait_writable
            except BlockingIOError:
                wait = trio.lowlevel.wait_writable if writing else trio.lowlevel.wait_readable
            await wait(self._socket)
