"""The default transport: keep-alive connections over Trio's streams."""

import ssl
from collections import deque

import trio

from ._http import MAX_IDLE_SECONDS, Headers, Reply, connection_error
from ._parser import BrokenReply, ReplyParser
from ._services import Endpoint

BROKEN = (OSError, trio.BrokenResourceError, trio.ClosedResourceError, BrokenReply)


class Connection:
    """One HTTP/1.1 connection, used by one task at a time."""

    def __init__(self, tcp: trio.SocketStream, host: str, tls: ssl.SSLContext | None) -> None:
        self.socket = tcp.socket
        self.parser = ReplyParser()
        self.expires_at = 0.0
        self._stream: trio.abc.Stream = tcp
        if tls is not None:
            self._stream = trio.SSLStream(tcp, tls, server_hostname=host, https_compatible=True)

    async def exchange(self, request: bytes) -> Reply:
        self.parser.expect()
        await self._stream.send_all(request)
        while True:
            if reply := self.parser.feed(await self._stream.receive_some()):
                return reply


class Pool:
    """Connections to one endpoint. A new one is opened only when none is idle."""

    def __init__(self, endpoint: Endpoint, tls: ssl.SSLContext | None) -> None:
        self._endpoint = endpoint
        self._tls = tls
        self._request_line = f"POST {endpoint.path} HTTP/1.1\r\n"
        self._open: set[Connection] = set()
        self._idle: deque[Connection] = deque()  # The longest idle is on the left.
        self._closed = False

    async def send(self, headers: Headers, body: bytes) -> Reply:
        lines = "\r\n".join(map(": ".join, headers))
        request = f"{self._request_line}{lines}\r\n\r\n".encode() + body
        try:
            if connection := self._take_idle():
                try:
                    return await self._exchange(connection, request)
                except BROKEN:
                    # With no byte back, the server's close most likely crossed our request.
                    if connection.parser.received or self._closed:
                        raise
            return await self._exchange(await self._connect(), request)
        except BROKEN as error:
            raise connection_error(self._endpoint.authority, error) from None

    async def aclose(self) -> None:
        self._closed = True
        self._idle.clear()
        for connection in list(self._open):
            self._discard(connection)

    async def _connect(self) -> Connection:
        tcp = await trio.open_tcp_stream(self._endpoint.host, self._endpoint.port)
        if self._closed:
            tcp.socket.close()
            raise trio.ClosedResourceError
        connection = Connection(tcp, self._endpoint.host, self._tls)
        self._open.add(connection)
        return connection

    async def _exchange(self, connection: Connection, request: bytes) -> Reply:
        try:
            reply = await connection.exchange(request)
        except BaseException:
            self._discard(connection)
            raise
        if connection.parser.keep_alive and not self._closed:
            connection.expires_at = trio.current_time() + MAX_IDLE_SECONDS
            self._idle.append(connection)
        else:
            self._discard(connection)
        return reply

    def _take_idle(self) -> Connection | None:
        now = trio.current_time()
        while self._idle and self._idle[0].expires_at <= now:
            self._discard(self._idle.popleft())
        while self._idle:
            connection = self._idle.pop()
            if not connection.socket.is_readable():  # Unasked, a server only says goodbye.
                return connection
            self._discard(connection)
        return None

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.socket.close()
