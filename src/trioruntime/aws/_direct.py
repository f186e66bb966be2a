"""An HTTP/1.1 connection straight to the endpoint, plain or TLS.

It waits on a non-blocking socket itself, and so passes through the scheduler once for each
exchange. Trio's streams, and `SSLStream` most of all, do so several times.
"""

import socket
import ssl
from collections.abc import Callable
from typing import Self, TypeVar, TypeVarTuple

import trio

from ._http import Headers, Reply
from ._parser import ReplyParser
from ._pool import Pool
from ._services import Endpoint

T = TypeVar("T")
Args = TypeVarTuple("Args")

RECEIVE_BYTES = 64 * 2**10


def direct_pool(endpoint: Endpoint, tls: ssl.SSLContext | None) -> Pool:
    return Pool(endpoint.authority, lambda: DirectConnection.open(endpoint, tls))


class DirectConnection:
    """A `Connection` that owns *sock*."""

    def __init__(self, sock: socket.socket, path: str) -> None:
        self._socket = sock
        self._request_line = f"POST {path} HTTP/1.1\r\n"
        self._parser = ReplyParser()

    @classmethod
    async def open(cls, endpoint: Endpoint, tls: ssl.SSLContext | None) -> Self:
        stream = await trio.open_tcp_stream(endpoint.host, endpoint.port)
        sock = socket.socket(fileno=stream.socket.detach())
        sock.setblocking(False)
        if tls is None:
            return cls(sock, endpoint.path)
        sock = tls.wrap_socket(sock, server_hostname=endpoint.host, do_handshake_on_connect=False)
        connection = cls(sock, endpoint.path)
        try:
            await connection._when_ready(sock.do_handshake)
        except BaseException:
            connection.close()
            raise
        return connection

    async def exchange(self, headers: Headers, body: bytes) -> Reply:
        self._parser.expect()
        await trio.lowlevel.checkpoint_if_cancelled()
        lines = "\r\n".join(map(": ".join, headers))
        unsent = memoryview(f"{self._request_line}{lines}\r\n\r\n".encode() + body)
        while unsent:
            unsent = unsent[await self._when_ready(self._socket.send, unsent, writing=True) :]
        await trio.lowlevel.wait_readable(self._socket)
        while True:
            if reply := self._parser.feed(await self._when_ready(self._socket.recv, RECEIVE_BYTES)):
                return reply
            await trio.lowlevel.checkpoint()

    def reply_began(self) -> bool:
        return self._parser.received > 0

    def stays_open(self) -> bool:
        return self._parser.keep_alive

    def is_quiet(self) -> bool:
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    def close(self) -> None:
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def _when_ready(self, fn: Callable[[*Args], T], *args: *Args, writing: bool = False) -> T:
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
