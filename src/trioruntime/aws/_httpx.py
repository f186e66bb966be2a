"""The transports that go through httpx: one that was handed in, and the way through a proxy."""

import ssl
from collections.abc import AsyncIterable
from typing import cast

import httpx
import trio

from ._http import (
    CLOSE_SECONDS,
    MAX_IDLE_SECONDS,
    MAX_REPLY_BYTES,
    Headers,
    Reply,
    check_size,
    connection_error,
)
from ._services import Endpoint

BROKEN = (httpx.HTTPError, OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class Injected:
    """Sends through a transport that belongs to someone else."""

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport) -> None:
        self._endpoint = endpoint
        self._transport = transport

    async def send(self, headers: Headers, body: bytes) -> Reply:
        await trio.lowlevel.checkpoint()  # A transport that lives in memory may have none.
        request = httpx.Request("POST", self._endpoint.url, headers=headers, content=body)
        return await _exchange(self._transport, request, self._endpoint.authority)

    async def aclose(self) -> None:
        """Leave the transport open, for its owner to close."""


class ProxyPool:
    """Sends through a proxy, with one httpx transport for each connection.

    httpx's own pool slows down as it grows, and can lose a slot to a cancelled request.
    """

    def __init__(self, endpoint: Endpoint, proxy: httpx.Proxy, tls: ssl.SSLContext) -> None:
        self._endpoint = endpoint
        self._proxy = proxy
        self._tls = tls
        self._peer = f"{endpoint.authority} (through the proxy {proxy.url.netloc.decode()})"
        self._open: set[httpx.AsyncHTTPTransport] = set()
        self._idle = [self._new_transport()]  # The first one imports httpcore, which blocks.

    async def send(self, headers: Headers, body: bytes) -> Reply:
        request = httpx.Request("POST", self._endpoint.url, headers=headers, content=body)
        transport = self._idle.pop() if self._idle else self._new_transport()
        try:
            reply = await _exchange(transport, request, self._peer)
        except BaseException:
            self._open.discard(transport)
            with trio.move_on_after(CLOSE_SECONDS, shield=True):
                await transport.aclose()
            raise
        self._idle.append(transport)
        return reply

    async def aclose(self) -> None:
        with trio.move_on_after(CLOSE_SECONDS, shield=True):
            while self._open:
                await self._open.pop().aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=MAX_IDLE_SECONDS)
        transport = httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=limits)
        self._open.add(transport)
        return transport


async def _exchange(
    transport: httpx.AsyncBaseTransport, request: httpx.Request, peer: str
) -> Reply:
    try:
        response = await transport.handle_async_request(request)
        try:
            return await _read(response)
        finally:
            with trio.move_on_after(CLOSE_SECONDS, shield=True):
                await response.aclose()
    except BROKEN as error:
        raise connection_error(peer, error) from None


async def _read(response: httpx.Response) -> Reply:
    header_bytes = sum(len(name) + len(value) for name, value in response.headers.raw)
    check_size(header_bytes, 0)
    body = bytearray()
    # Leaving the loop would strand httpx's nested generators, while cancellation unwinds them.
    with trio.CancelScope() as reading:
        async for chunk in cast(AsyncIterable[bytes], response.stream):
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                reading.cancel()
            if len(body) > 2 * MAX_REPLY_BYTES:
                break  # This stream has no checkpoint.
    check_size(header_bytes, len(body))
    headers = {name.lower(): value for name, value in response.headers.raw}
    return Reply(response.status_code, headers, body)
