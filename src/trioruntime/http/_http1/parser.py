"""Turns the bytes from a client into the heads and bodies of requests. It does no I/O.

httptools checks the syntax, but it does not say where in its input a request ends. So it is given
one head at a time, and the bytes that follow stay here until they are asked for.
"""

import re
from dataclasses import dataclass

import httptools

from .._asgi import HOST

# The blank line after a head. One with a bare line feed is found too, for httptools to refuse.
END_OF_HEAD = re.compile(rb"\n\r?\n")

# The last bytes of every chunked body, with or without trailers.
END_OF_CHUNKS = b"\r\n\r\n"

METHOD = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+(?= )")
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\n"
CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"

# The headers that the server itself acts on.
FRAMING_HEADERS = frozenset(
    (b"host", b"content-length", b"transfer-encoding", b"expect", b"upgrade")
)


class BadRequest(Exception):
    """A request that must be refused with *status*. The message never quotes the request.

    `Http1State` adds the *reply* to write, unless the request has had a response.
    """

    def __init__(self, status: int, reason: str, reply: bytes = b"") -> None:
        super().__init__(reason)
        self.status = status
        self.reply = reply


@dataclass(slots=True)
class Head:
    """A request's line and headers. The names of the headers are in lower case."""

    method: str
    target: bytes
    version: str
    headers: list[tuple[bytes, bytes]]
    keep_alive: bool
    expects_continue: bool


@dataclass(slots=True)
class Upgrade:
    """A WebSocket's handshake or HTTP/2's preface. *unread* is that, and all that followed."""

    unread: bytes
    is_http2: bool


class RequestParser:
    """Call `feed`, then `parse_body` while `in_body` is true, and `parse_head` otherwise.

    Attributes:
        in_body: Whether the latest request has more of its body to come.
        bytes_left: How much more. It is 0 for a chunked body, whose length is not known.
    """

    def __init__(self, max_header_bytes: int) -> None:
        self.in_body = False
        self.bytes_left = 0
        self._max_header_bytes = max_header_bytes
        self._input = b""
        # How much of `_input` has been parsed, and how much more is known to hold no blank line.
        self._start = 0
        self._searched = 0
        self._valid_host = b""
        self._fields = HeadFields()
        self._chunks: ChunkedBody | None = None

    def feed(self, data: bytes) -> None:
        self._input = self._input[self._start :] + data
        self._start = 0

    def has_input(self) -> bool:
        """Say whether another request has begun to arrive. Empty lines before it are skipped."""
        if self._start == len(self._input):
            return False
        while self._input[self._start] in b"\r\n":
            self._start += 1
            if self._start == len(self._input):
                return False
        return True

    def parse_head(self) -> Head | Upgrade | None:
        """Return the next head, or None if it is incomplete. `has_input` must have been true."""
        data, start = self._input, self._start
        # This refuses a TLS handshake at once, although it may never contain a blank line.
        if data[start] <= ord(" "):
            raise BadRequest(400, "it does not begin with a method")
        limit = start + self._max_header_bytes
        found = END_OF_HEAD.search(data, start + self._searched, limit)
        if found is None:
            if len(data) >= limit:
                allowed = f"max_header_bytes, which is {self._max_header_bytes:,}"
                if data.find(b"\n", start, limit) < 0:
                    raise BadRequest(414, f"its target is over {allowed}")
                raise BadRequest(431, f"its headers are over {allowed}")
            self._searched = max(len(data) - start - len(b"\n\r"), 0)
            return None
        self._start, self._searched = found.end(), 0
        raw_head = data[start : self._start]
        if raw_head == HTTP2_PREFACE:
            return Upgrade(data[start:], is_http2=True)
        return self._read_head(raw_head) or Upgrade(data[start:], is_http2=False)

    def parse_body(self) -> bytes:
        """Return as much of the body as has arrived, which may be nothing."""
        if self._chunks is not None:
            body, self._start = self._chunks.read(self._input, self._start)
            if self._chunks.is_complete:
                self._chunks, self.in_body = None, False
        else:
            body = self._input[self._start : self._start + self.bytes_left]
            self._start += len(body)
            self.bytes_left -= len(body)
            self.in_body = self.bytes_left > 0
        return body

    def _read_head(self, raw_head: bytes) -> Head | None:
        """Apply RFC 9112's rules to a head. Return None if it asks for a WebSocket."""
        fields = self._fields
        method, version, keep_alive = fields.parse(raw_head)
        framing = fields.framing
        if version not in ("1.1", "1.0"):
            raise BadRequest(400, "its HTTP version is not 1.0 or 1.1")
        if not raw_head.startswith(fields.target + b" HTTP/", len(method) + 1):
            raise BadRequest(400, "its first line is not a method, a target and an HTTP version")
        is_current = version == "1.1"
        if is_current and b"host" not in framing:
            raise BadRequest(400, "it has no Host header")
        if (host := framing.get(b"host", b"")) != self._valid_host and not HOST.fullmatch(host):
            raise BadRequest(400, "its Host header is not a host and a port")
        self._valid_host = host
        expects_continue = False
        if b"transfer-encoding" in framing:
            if not is_current:
                raise BadRequest(400, "it is HTTP/1.0, and has a Transfer-Encoding header")
            if framing[b"transfer-encoding"].lower() != b"chunked":
                raise BadRequest(501, "its Transfer-Encoding is not just chunked")
            self._chunks, self.in_body = ChunkedBody(self._max_header_bytes), True
        elif b"content-length" in framing:
            self.bytes_left = int(framing[b"content-length"].lstrip(b"0") or 0)
            self.in_body = self.bytes_left > 0
        if self.in_body:
            expects_continue = framing.get(b"expect", b"").lower() == b"100-continue" and is_current
        elif b"upgrade" in framing and is_current and _asks_for_websocket(method, fields):
            return None
        keep_alive = keep_alive and is_current and method != "CONNECT"
        return Head(method, fields.target, version, fields.headers, keep_alive, expects_continue)


class HeadFields:
    """Collects what httptools finds in a head, through the methods whose names begin with `on_`.

    Attributes:
        framing: The values of those `FRAMING_HEADERS` that are present.
        asks_for_upgrade: Whether the Connection header names the Upgrade header.
    """

    def __init__(self) -> None:
        self.target = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.framing: dict[bytes, bytes] = {}
        self.asks_for_upgrade = False
        self._keep_alive = False
        self._is_complete = False
        self._parser = httptools.HttpRequestParser(self)

    def parse(self, raw_head: bytes) -> tuple[str, str, bool]:
        """Read a whole head. Return its method, its version and whether it allows keep-alive."""
        self.headers, self.framing = [], {}
        self.asks_for_upgrade = self._is_complete = False
        parser = self._parser
        try:
            parser.feed_data(raw_head)
        except httptools.HttpParserUpgrade:
            self.asks_for_upgrade, self._is_complete = True, False
        except httptools.HttpParserCallbackError:
            raise BadRequest(400, "it repeats a Host or Transfer-Encoding header") from None
        except httptools.HttpParserError as error:
            method = METHOD.match(raw_head)
            if method is None or method[0] == b"POST":
                raise BadRequest(400, f"it is malformed ({error})") from None
            return self._parse_as_post(method[0], raw_head)
        if not self._is_complete:
            # This parser now expects a body or another protocol, and will be given neither.
            self._parser = httptools.HttpRequestParser(self)
        return parser.get_method().decode(), parser.get_http_version(), self._keep_alive

    def on_url(self, target: bytes) -> None:
        self.target = target

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value = name.lower(), value.rstrip(b" \t")
        self.headers.append((name, value))
        if name in FRAMING_HEADERS:
            if name in self.framing and name in (b"host", b"transfer-encoding"):
                raise ValueError(name)
            self.framing[name] = value

    def on_headers_complete(self) -> None:
        self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = True

    def _parse_as_post(self, method: bytes, raw_head: bytes) -> tuple[str, str, bool]:
        """HTTP allows any token as a method, but httptools has a list of those that it knows."""
        self._parser = httptools.HttpRequestParser(self)
        _, version, keep_alive = self.parse(b"POST" + raw_head.removeprefix(method))
        return method.decode().upper(), version, keep_alive


class ChunkedBody:
    """Decodes one chunked body. Its extensions and trailers are checked, and then dropped."""

    def __init__(self, max_framing_bytes: int) -> None:
        self.is_complete = False
        self._max_framing_bytes = max_framing_bytes
        # How many bytes have been read since the last piece that held some of the body.
        self._framing_bytes = 0
        self._parts: list[bytes] = []
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(CHUNKED_HEAD)

    def read(self, data: bytes, start: int) -> tuple[bytes, int]:
        """Decode *data* from *start*. Return the body in it, and the position that was reached."""
        # The input is cut wherever the body could end, so the parser never sees the next request.
        # The ending may have begun in the previous input, so the first bytes go one by one.
        end_of_single_bytes = start + len(END_OF_CHUNKS) - 1
        first = start
        while start < len(data) and not self.is_complete:
            if start < end_of_single_bytes:
                end = start + 1
            else:
                found = data.find(END_OF_CHUNKS, max(start - len(END_OF_CHUNKS) + 1, first))
                end = len(data) if found < 0 else found + len(END_OF_CHUNKS)
            self._feed(data[start:end])
            start = end
        body = b"".join(self._parts)
        self._parts.clear()
        return body, start

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        self.is_complete = True

    def _feed(self, piece: bytes) -> None:
        self._framing_bytes += len(piece)
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserError as error:
            raise BadRequest(400, f"its chunked body is malformed ({error})") from None
        if self._framing_bytes > self._max_framing_bytes:
            raise BadRequest(431, "its trailers or chunk extensions are over max_header_bytes")


def _asks_for_websocket(method: str, fields: HeadFields) -> bool:
    """Say whether the upgrade is to a WebSocket. Any other is ignored.

    That includes `h2c`. A proxy that forwarded it would pass on the client's later requests unread,
    and the forwarding headers in those would be taken for the proxy's own.
    """
    protocol = fields.framing[b"upgrade"].lower()
    return fields.asks_for_upgrade and protocol == b"websocket" and method == "GET"
