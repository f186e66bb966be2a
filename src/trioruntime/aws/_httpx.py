"""The transports that go through httpx: one that was handed in, and the way through a proxy."""

import ssl
from collections.abc import AsyncIterable
from typing import Any, Self, cast

import httpx
import trio

from ._http import BROKEN, MAX_REPLY_BYTES, Headers, Reply, check_size, connection_error
from ._pool import Pool
from ._services import Endpoint

CLOSE_SECONDS = 1


class Injected:
    """Sends through a transport that belongs to someone else."""

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport) -> None:
        self._endpoint = endpoint
        self._transport = transport

    async def send(self, headers: Headers, body: bytes) -> Reply:
        await trio.lowlevel.checkpoint()  # A transport that lives in memory may have none.
        request = httpx.Request("POST", self._endpoint.url, headers=headers, content=body)
        try:
            return await _read(await self._transport.handle_async_request(request))
        except BROKEN as error:
            raise connection_error(self._endpoint.authority, error) from None

    def close(self) -> None:
        """Leave the transport open, for its owner to close."""


def proxy_pool(endpoint: Endpoint, proxy: httpx.Proxy, tls: ssl.SSLContext) -> Pool:
    async def connect() -> ProxyConnection:
        await trio.lowlevel.checkpoint()
        return ProxyConnection(endpoint, httpx.AsyncHTTPTransport(verify=tls, proxy=proxy))

    return Pool(f"{endpoint.authority} (through the proxy {proxy.url.netloc.decode()})", connect)


class ProxyConnection:
    """A `Connection` with an httpx *transport* to itself, which connects on first use.

    httpx's own pool slows down as it grows, can lose a slot to a cancelled request, and leaves
    the socket open when a handshake is cancelled. So it gets one socket, and we keep hold of that.
    """

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncHTTPTransport) -> None:
        self._url = endpoint.url
        self._transport = transport
        self._socket: trio.socket.SocketType | None = None
        self._reply_began = False
        self._closed = False

    async def exchange(self, headers: Headers, body: bytes) -> Reply:
        self._reply_began = False
        request = httpx.Request(
            "POST",
            self._url,
            headers=headers,
            stream=_Body(body),
            extensions={"trace": self._trace},
        )
        response = await self._transport.handle_async_request(request)
        self._reply_began = True
        return await _read(response)

    def reply_began(self) -> bool:
        return self._reply_began

    def stays_open(self) -> bool:
        return self._socket is not None and self._socket.fileno() != -1

    def is_quiet(self) -> bool:
        return self._socket is not None and not self._socket.is_readable()

    def close(self) -> None:
        self._closed = True
        if self._socket is not None:
            self._socket.close()

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            self._socket = details["return_value"].get_extra_info("socket")
            if self._closed:
                self.close()


class _Body(httpx.AsyncByteStream):
    """A request's body. httpx's own is a generator, which a cancelled send leaves unfinished."""

    def __init__(self, body: bytes) -> None:
        self._unsent = [body]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._unsent:
            raise StopAsyncIteration
        return self._unsent.pop()


async def _read(response: httpx.Response) -> Reply:
    try:
        check_size(sum(len(name) + len(value) for name, value in response.headers.raw), 0)
        headers = {name.lower(): value for name, value in response.headers.raw}
        return Reply(response.status_code, headers, await _read_body(response))
    finally:
        with trio.move_on_after(CLOSE_SECONDS, shield=True):
            await response.aclose()


async def _read_body(response: httpx.Response) -> bytearray:
    body = bytearray()
    # Leaving the loop would strand httpx's nested generators, while cancellation unwinds them.
    with trio.CancelScope() as reading:
        async for chunk in cast(AsyncIterable[bytes], response.stream):
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                reading.cancel()
            if len(body) > 2 * MAX_REPLY_BYTES:
                break  # This stream has no checkpoint.
    check_size(0, len(body))
    return body
