"""The transports that use httpx: one that the user passed in, and one that goes through a proxy."""

import io
import ssl
from collections.abc import AsyncIterable
from typing import Any, Self, cast

import httpx
import trio

from .._services import Endpoint
from .common import (
    CONNECTION_ERRORS,
    Reply,
    Request,
    body_limit,
    check_size,
    connection_error,
    stated_length,
)
from .pool import Pool

# How many seconds closing a response may take. It is shielded, so that a cancelled call closes it.
CLOSE_TIMEOUT = 1

# httpcore copies each piece of a body, so a large one is handed over in pieces of this size.
SEND_BYTES = 256 * 2**10


class BorrowedTransport:
    """Sends through a transport that belongs to someone else."""

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport) -> None:
        self._endpoint = endpoint
        self._transport = transport

    async def send(self, request: Request) -> Reply:
        # An in-memory transport may have no checkpoint of its own, and `send` must always be one.
        await trio.lowlevel.checkpoint()
        url = _url(self._endpoint.url, request)
        outgoing = httpx.Request(request.method, url, headers=request.headers, content=request.body)
        try:
            return await _read(await self._transport.handle_async_request(outgoing), request)
        except CONNECTION_ERRORS as error:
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
    the socket open when a handshake is cancelled. So each httpx transport is used for only one
    socket, and this class keeps a reference to that socket in order to close it.
    """

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncHTTPTransport) -> None:
        self._url = endpoint.url
        self._transport = transport
        self._socket: trio.socket.SocketType | None = None
        self._reply_began = False
        self._closed = False

    async def exchange(self, request: Request) -> Reply:
        self._reply_began = False
        outgoing = httpx.Request(
            request.method,
            _url(self._url, request),
            headers=request.headers,
            stream=_Body(request.body),
            extensions={"trace": self._trace},
        )
        response = await self._transport.handle_async_request(outgoing)
        self._reply_began = True
        return await _read(response, request)

    def reply_began(self) -> bool:
        return self._reply_began

    def stays_open(self) -> bool:
        return self._socket is not None and self._socket.fileno() != -1

    def is_still_usable(self) -> bool:
        return self._socket is not None and not self._socket.is_readable()

    def close(self) -> None:
        self._closed = True
        if self._socket is not None:
            self._socket.close()

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        """Take the socket from httpcore's trace events, as soon as it is connected."""
        if event == "connection.connect_tcp.complete":
            self._socket = details["return_value"].get_extra_info("socket")
            # `close` may have been called while httpx was connecting, before there was a socket.
            if self._closed:
                self.close()


class _Body(httpx.AsyncByteStream):
    """A request's body. httpx's own is a generator, which a cancelled send leaves unfinished."""

    def __init__(self, body: bytes) -> None:
        self._unsent = io.BytesIO(body)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if piece := self._unsent.read(SEND_BYTES):
            return piece
        raise StopAsyncIteration


def _url(endpoint: httpx.URL, request: Request) -> httpx.URL:
    target = request.target.encode()
    # Making a URL is slow, and a JSON service's requests all go to the endpoint's own.
    return endpoint if target == endpoint.raw_path else endpoint.copy_with(raw_path=target)


async def _read(response: httpx.Response, request: Request) -> Reply:
    try:
        status = response.status_code
        headers = {name.lower(): value for name, value in response.headers.raw}
        header_bytes = sum(len(name) + len(value) for name, value in response.headers.raw)
        limit = body_limit(status, request.max_reply_bytes)
        length = 0 if request.method == "HEAD" else stated_length(status, headers)
        check_size(header_bytes, length, limit)
        return Reply(status, headers, await _read_body(response, limit))
    finally:
        with trio.move_on_after(CLOSE_TIMEOUT, shield=True):
            await response.aclose()


async def _read_body(response: httpx.Response, limit: int) -> bytes:
    body = io.BytesIO()
    # An oversized body is stopped by cancellation, which unwinds httpx's nested async generators.
    # A `break` would leave them unfinished, for the garbage collector to close.
    with trio.CancelScope() as reading:
        async for chunk in cast(AsyncIterable[bytes], response.stream):
            if reading.cancel_called and body.tell() > 2 * limit + SEND_BYTES:
                # The cancellation has had no effect, so this stream has no checkpoint.
                break
            body.write(chunk)
            if body.tell() > limit:
                reading.cancel()
    check_size(0, body.tell(), limit)
    return body.getvalue()
