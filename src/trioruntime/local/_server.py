"""The gateway behind HTTP/1.1."""

import http.client
from dataclasses import dataclass, field

import httptools
import trio

from .._core.logs import logger
from ._gateway import MAX_REQUEST_BYTES, Dropped, Gateway, Reply, refusal_reply, too_large
from ._service import Refusal

MAX_HEAD_BYTES = 2**16
LINGER = 1  # Closing on unread input resets the connection, which can discard our last reply.


@dataclass
class Request:
    target: str = ""
    body: bytearray = field(default_factory=bytearray)
    keep_alive: bool = False
    refusal: Refusal | None = None


class Parser:
    """Turns bytes into requests. One that carries a refusal is the last."""

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._request = Request()
        self._complete: list[Request] = []
        self._unfinished_bytes = 0

    def feed(self, data: bytes | bytearray) -> list[Request]:
        self._unfinished_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            refusal = Refusal("MalformedHttpRequestException", "This is not plain HTTP/1.1.")
            self._complete.append(Request(refusal=refusal))
        if self._unfinished_bytes > MAX_HEAD_BYTES + MAX_REQUEST_BYTES:
            self._complete.append(Request(refusal=too_large()))
        complete, self._complete = self._complete, []
        return complete

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-amz-target":
            self._request.target = value.decode("latin-1")

    def on_body(self, body: bytes) -> None:
        self._request.body += body

    def on_message_complete(self) -> None:
        self._request.keep_alive = self._parser.should_keep_alive()
        self._complete.append(self._request)
        self._request, self._unfinished_bytes = Request(), 0


async def serve_connection(gateway: Gateway, stream: trio.SocketStream) -> None:
    """Answer requests in turn. The call in hand is cancelled when the client hangs up."""
    outbox, inbox = trio.open_memory_channel[Request](1)

    async def read(connection: trio.CancelScope) -> None:
        parser, refused = Parser(), False
        async for data in stream:
            for request in () if refused else parser.feed(data):
                await outbox.send(request)
                refused = refused or request.refusal is not None
        connection.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read, nursery.cancel_scope)
            while await _respond(gateway, stream, await inbox.receive()):
                pass
            await stream.send_eof()
            nursery.cancel_scope.relative_deadline = LINGER
    except* trio.BrokenResourceError:
        pass
    except* Exception:
        logger.exception("LocalAws failed to answer a request")


async def _respond(gateway: Gateway, stream: trio.SocketStream, request: Request) -> bool:
    """Return whether the connection stays open."""
    if request.refusal:
        reply = refusal_reply(request.refusal)
    else:
        try:
            reply = await gateway.answer(request.target, bytes(request.body))
        except Dropped:
            # With no bytes at all, a client takes the connection for a stale one and sends again.
            await stream.send_all(b"HTTP/1.1 ")
            return False
    await stream.send_all(_encode(reply, request.keep_alive))
    return request.keep_alive


def _encode(reply: Reply, keep_alive: bool) -> bytes:
    lines = [
        f"HTTP/1.1 {reply.status} {http.client.responses.get(reply.status, '')}",
        f"content-length: {len(reply.body)}",
        f"connection: {'keep-alive' if keep_alive else 'close'}",
        *(f"{name}: {value}" for name, value in reply.headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + reply.body
