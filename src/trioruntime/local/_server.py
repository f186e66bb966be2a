"""An HTTP/1.1 server for the gateway, for clients in other threads or processes."""

import http.client
from dataclasses import dataclass

import httptools
import trio

from ..lowlevel import get_logger
from ._gateway import DEFAULT_CODEC, ConnectionDropped, Gateway
from ._http import HttpReply, HttpRequest, max_body_bytes, too_large
from ._service import ErrorReply

logger = get_logger("trioruntime")

LOOPBACK = "127.0.0.1"

# How many bytes a request may have for its request line and headers, on top of the largest body.
MAX_HEAD_BYTES = 2**16

# How many seconds the server goes on reading after its last reply. Closing a socket that has
# unread input resets the connection, which can discard the reply before the client has read it.
CLOSE_WAIT = 1


@dataclass(frozen=True)
class Complete:
    """A whole request has arrived."""

    request: HttpRequest
    keep_alive: bool


class ExpectsContinue:
    """The client waits for "100 Continue" before it sends the body, as boto3 does in an upload."""


# An `ErrorReply` is the answer to input that is not acceptable.
Event = Complete | ExpectsContinue | ErrorReply


class RequestParser:
    """Turns bytes into events. Feed it nothing more once it has returned an `ErrorReply`.

    httptools calls the `on_` methods from within `feed`.
    """

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._events: list[Event] = []
        self._begin_request()

    def _begin_request(self) -> None:
        # These describe the request that is still arriving.
        self._method = ""
        self._target = bytearray()
        self._headers: dict[str, str] = {}
        self._body = bytearray()
        self._unfinished_bytes = 0

    def feed(self, data: bytes | bytearray) -> list[Event]:
        self._unfinished_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            error = ErrorReply("MalformedHttpRequestException", "This is not plain HTTP/1.1.")
            self._events.append(error)
        limit = max_body_bytes(self._method)
        if self._unfinished_bytes > MAX_HEAD_BYTES + limit:
            self._events.append(too_large(limit))
        events = self._events
        self._events = []
        return events

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._method = self._parser.get_method().decode()
        if self._headers.get("expect", "").lower() == "100-continue":
            self._events.append(ExpectsContinue())

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        path, _, query = self._target.decode("latin-1").partition("?")
        request = HttpRequest(self._method, path, query, self._headers, bytes(self._body))
        self._events.append(Complete(request, self._parser.should_keep_alive()))
        self._begin_request()


def url_of(address: str, port: int) -> str:
    """Return the URL at which a client on this machine reaches a listener."""
    address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


async def serve_connection(gateway: Gateway, stream: trio.SocketStream) -> None:
    """Answer requests one at a time. If the client disconnects, the current call is cancelled."""
    send_channel, receive_channel = trio.open_memory_channel[Event](1)

    # Reading has a task of its own, so that a disconnect is noticed during a long poll.
    async def read_requests(connection_scope: trio.CancelScope) -> None:
        parser = RequestParser()
        refused = False
        async for data in stream:
            if refused:
                # The rest of the input is read and discarded. See `CLOSE_WAIT` for the reason.
                continue
            for event in parser.feed(data):
                await send_channel.send(event)
                if isinstance(event, ErrorReply):
                    refused = True
        connection_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_requests, nursery.cancel_scope)
            stays_open = True
            while stays_open:
                event = await receive_channel.receive()
                stays_open = await _respond(gateway, stream, event)
            await stream.send_eof()
            nursery.cancel_scope.relative_deadline = CLOSE_WAIT
    except* trio.BrokenResourceError:
        # The client has gone, so there is nobody to answer.
        pass
    except* Exception:
        logger.exception("LocalAws failed to answer a request")


async def _respond(gateway: Gateway, stream: trio.SocketStream, event: Event) -> bool:
    """Answer *event*, and return whether the connection stays open."""
    if isinstance(event, ExpectsContinue):
        await stream.send_all(b"HTTP/1.1 100 Continue\r\n\r\n")
        return True
    if isinstance(event, ErrorReply):
        await stream.send_all(_encode(DEFAULT_CODEC.encode_error(event), keep_alive=False))
        return False
    try:
        reply = await gateway.answer(event.request)
    except ConnectionDropped:
        # A client that gets no bytes at all takes the connection for a stale one and sends the
        # request again, which would hide the fault. So send the start of a reply.
        await stream.send_all(b"HTTP/1.1 ")
        return False
    await stream.send_all(_encode(reply, keep_alive=event.keep_alive))
    return event.keep_alive


def _encode(reply: HttpReply, *, keep_alive: bool) -> bytes:
    # The reply to a HEAD has its own content-length, which is that of the body that it leaves out.
    headers = {
        "content-length": str(len(reply.body)),
        "connection": "keep-alive" if keep_alive else "close",
        **reply.headers,
    }
    lines = [
        f"HTTP/1.1 {reply.status} {http.client.responses.get(reply.status, '')}",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + reply.body
