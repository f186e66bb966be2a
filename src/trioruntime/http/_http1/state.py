"""The decisions of one HTTP/1 connection. It takes bytes and returns events, and does no I/O.

A driver passes its input to `feed`, and acts on each `next_event` until it must wait or stop. It
runs the app for each `Exchange`, writes what the exchange encodes, and then calls `end_request`.
"""

import enum
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from .._asgi import HOST, MAX_BUFFERED_BYTES, Event, Scope
from .._settings import Ends, Settings
from .parser import BadRequest, Head, RequestParser, Upgrade
from .response import CONTINUE, InvalidResponse, ResponseEncoder, empty_response

# How many bytes of a body are read and dropped after its response, to keep the connection.
MAX_DISCARDED_BYTES = MAX_BUFFERED_BYTES


class Signal(enum.Enum):
    """The events that carry no data."""

    NEED_DATA = enum.auto()
    # Responses must keep the order of their requests, so the next one waits for `end_request`.
    PAUSED = enum.auto()
    # No request will follow, but the client may still be reading its response.
    INPUT_ENDED = enum.auto()
    # The open request's body has passed `max_body_bytes`. No more of it follows.
    BODY_TOO_LARGE = enum.auto()
    CLOSE = enum.auto()


# Every request uses these, and on Python 3.11 a global is much faster to read than a member.
NEED_DATA, PAUSED, CLOSE = Signal.NEED_DATA, Signal.PAUSED, Signal.CLOSE


@dataclass(slots=True)
class Exchange:
    """A request whose head has arrived, and its response.

    Attributes:
        first_event: The part of the body that came with the head, if there is one.
        more_body: Whether some of the body has not been passed on.
        expects_continue: Whether the client waits to be asked for its body.
        has_large_body: Whether too much of the body was still to come for it to be discarded.
        is_too_large: Whether the body is over `max_body_bytes`, so that the answer is a 413.
    """

    scope: Scope
    response: ResponseEncoder
    first_event: Event | None
    more_body: bool
    expects_continue: bool
    has_large_body: bool
    is_too_large: bool

    def pass_on(self, body: bytes, more_body: bool, is_too_large: bool) -> Event | Signal | None:
        if is_too_large:
            self.is_too_large = True
            return Signal.BODY_TOO_LARGE
        self.more_body = more_body
        event = {"type": "http.request", "body": body, "more_body": more_body}
        return event if body or not more_body else None

    def ask_for_body(self) -> bytes:
        """Return what to write when the app first calls `receive`."""
        if self.expects_continue and self.more_body and not self.response.status:
            self.expects_continue = False
            return CONTINUE
        return b""

    def encode(self, event: Event, is_last: bool) -> bytes:
        """Return the bytes for an app's event. *is_last* closes the connection afterwards."""
        kind = event["type"]
        if kind == "http.response.body":
            return self.response.body(bytes(event.get("body", b"")), event.get("more_body", False))
        if kind != "http.response.start":
            raise InvalidResponse(f"an HTTP/1 response cannot have an event of type {kind!r}")
        if self.more_body and (self.has_large_body or self.expects_continue or self.is_too_large):
            is_last = True  # The rest of the body is too large to discard, or may never be sent.
        return self.response.start(event["status"], event.get("headers", ()), is_last)


# The `Event` among these is a part of the open request's body.
Http1Event = Exchange | Event | BadRequest | Upgrade | Signal


class Http1State:
    """Reads requests one after another, and decides whether the connection can carry another."""

    def __init__(self, settings: Settings, ends: Ends, lifespan_state: dict[str, Any]) -> None:
        # This is None between the end of one request and the head of the next.
        self._open: Exchange | None = None
        self._max_body_bytes = settings.max_body_bytes
        self._ends = ends
        self._lifespan_state = lifespan_state
        self._parser = RequestParser(settings.max_header_bytes)
        self._latest_response: ResponseEncoder | None = None
        # How many more bytes of the latest body may be passed on, or discarded once it has ended.
        self._allowance: float = 0
        self._input_ended = False
        self._closed = False
        self._refused_input = False

    @property
    def has_unread_input(self) -> bool:
        """Whether the client may still be sending something that will not be read."""
        return self._refused_input or self._parser.in_body

    @property
    def exchange(self) -> Exchange:
        """The open request. There must be one."""
        assert self._open is not None
        return self._open

    @property
    def is_cut_short(self) -> bool:
        """Whether the latest response has begun, and is not complete."""
        response = self._latest_response
        return response is not None and response.status != 0 and not response.finished

    def is_idle(self) -> bool:
        """Say whether every request has ended, and no byte of another has arrived."""
        return self._open is None and not (self._parser.in_body or self._parser.has_input())

    def has_input(self) -> bool:
        """Say whether a body is being read, or another request has begun to arrive."""
        return self._parser.in_body or self._parser.has_input()

    def has_next_request(self) -> bool:
        """Say whether a request has begun to arrive that `next_event` has not returned."""
        return not self._parser.in_body and self._parser.has_input()

    def feed(self, data: bytes) -> None:
        """Take more input. Empty *data* says that the client has sent all that it will."""
        self._input_ended = not data
        self._parser.feed(data)

    def next_event(self) -> Http1Event:
        """Return what the input holds next. An `Upgrade` hands the connection to another class."""
        parser = self._parser
        if self._closed:
            return Signal.CLOSE
        event: Http1Event | None = None
        if parser.in_body:
            event = self._read_body()
        elif parser.has_input():
            if self._open is not None:
                return Signal.PAUSED
            try:
                head = parser.parse_head()
                event = self._begin(head) if isinstance(head, Head) else head
            except BadRequest as error:
                return self._refuse(error, can_reply=True)
        return event or (Signal.INPUT_ENDED if self._input_ended else NEED_DATA)

    def end_request(self) -> bool:
        """Note that the open request has ended. Return true if the connection is to close now."""
        assert self._open is not None
        response, self._open = self._open.response, None
        self._allowance = MAX_DISCARDED_BYTES
        if self._closed or (response.finished and response.keep_alive):
            return False
        self._close()
        # Once the input has ended, the connection stays open for the response and closes itself.
        return not self._input_ended

    def _begin(self, head: Head) -> Exchange:
        parser = self._parser
        scope = self._make_scope(head)
        body = parser.parse_body() if parser.in_body else b""
        more_body = parser.in_body
        event = {"type": "http.request", "body": body, "more_body": more_body}
        self._allowance = self._max_body_bytes - len(body)
        self._latest_response = ResponseEncoder(head.method, head.version, head.keep_alive)
        self._open = Exchange(
            scope,
            self._latest_response,
            event if body or not more_body else None,
            more_body,
            head.expects_continue,
            parser.bytes_left > MAX_DISCARDED_BYTES,
            parser.bytes_left > self._allowance,
        )
        return self._open

    def _read_body(self) -> Http1Event | None:
        parser, exchange = self._parser, self._open
        try:
            body = parser.parse_body()
        except BadRequest as error:
            return self._refuse(error, can_reply=bool(exchange and not exchange.response.status))
        self._allowance -= len(body)
        if exchange is None and self._allowance < 0:
            self._close()
            return Signal.CLOSE
        if exchange is None or exchange.is_too_large:
            # The body is dropped, and another request may have come after it.
            return None if parser.in_body else self.next_event()
        return exchange.pass_on(body, parser.in_body, self._allowance < 0)

    def _make_scope(self, head: Head) -> Scope:
        target, headers, ends = head.target, head.headers, self._ends
        if target[0] != ord("/") and b"://" in target:
            target, headers = _from_absolute_form(target, headers)
        raw_path, _, query = target.partition(b"?")
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.1"},
            "http_version": head.version,
            "method": head.method,
            "scheme": "http" if ends.tls is None else "https",
            "path": _decode_path(raw_path),
            "raw_path": raw_path,
            "query_string": query,
            "root_path": "",
            "headers": headers,
            "client": ends.client,
            "server": ends.server,
            "state": self._lifespan_state.copy(),
            "extensions": {} if ends.tls is None else {"tls": ends.tls},
        }

    def _refuse(self, error: BadRequest, *, can_reply: bool) -> BadRequest:
        self._closed = self._refused_input = True
        reply = empty_response(error.status) if can_reply else b""
        return BadRequest(error.status, str(error), reply)

    def _close(self) -> None:
        self._closed = True
        self._refused_input = self._parser.has_input()


def _decode_path(raw_path: bytes) -> str:
    """Decode the escapes, and keep a '%' that begins none.

    Bytes that are not UTF-8 are refused, since replacing them would make different paths equal.
    """
    try:
        path = raw_path.decode("ascii")
        return unquote(path, errors="strict") if "%" in path else path
    except UnicodeDecodeError:
        raise BadRequest(400, "its path is not percent-encoded UTF-8") from None


def _from_absolute_form(
    target: bytes, headers: list[tuple[bytes, bytes]]
) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """Split a whole URL into a path and a Host header, as RFC 9112, section 3.2.2, requires."""
    try:
        url = urlsplit(target)
    except ValueError:
        raise BadRequest(400, "its target is not a URL") from None
    others = [header for header in headers if header[0] != b"host"]
    host = url.netloc.rpartition(b"@")[2]
    if not HOST.fullmatch(host):
        raise BadRequest(400, "its target's authority is not a host and a port")
    return (url.path or b"/") + b"?" + url.query, [(b"host", host), *others]
