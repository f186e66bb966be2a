"""The HTTP/1 side of one connection: it reads requests one after another, and their bodies."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import trio

from ...lowlevel import Notifier
from .._asgi import HOST, MAX_BUFFERED_BYTES, Scope
from .._request import AsgiRequest, RequestOwner
from .._server_state import ServerState
from .._writer import Writer
from .parser import BadRequest, Head, RequestParser, Upgrade
from .request import Http1Request
from .response import ResponseEncoder, empty_response

# How many bytes of a body are read and dropped after its response, to keep the connection.
MAX_DISCARDED_BYTES = MAX_BUFFERED_BYTES


class Http1Protocol:
    """Owns the connection's latest request. One task at a time may call `next_request`.

    Args:
        receive: Returns more input, or nothing at its end. It must always be a checkpoint.
        on_change: Is given to each `Http1Request`.
        on_closed: Called when the protocol wants the connection closed, perhaps more than once.
    """

    def __init__(
        self,
        state: ServerState,
        connection: RequestOwner,
        *,
        tls_extension: dict[str, Any] | None,
        client_address: tuple[str, int],
        server_address: tuple[str, int],
        receive: Callable[[], Awaitable[bytes]],
        writer: Writer,
        on_change: Callable[[], None],
        on_closed: Callable[[], None],
    ) -> None:
        self._state = state
        self._connection = connection
        self._tls_extension = tls_extension
        self._client_address = client_address
        self._server_address = server_address
        self._receive = receive
        self._writer = writer
        self._on_change = on_change
        self._on_closed = on_closed
        self._parser = RequestParser(state.max_header_bytes)
        # This is None between the end of one request and the head of the next.
        self._request: Http1Request | None = None
        self._latest_response: ResponseEncoder | None = None
        self._closed = False
        self._refused_input = False
        # The requests notify this too, among other times when they end.
        self._changed = Notifier()

    @property
    def has_unread_input(self) -> bool:
        """Whether the client may still be sending something that will not be read."""
        return self._refused_input or self._parser.in_body

    @property
    def is_cut_short(self) -> bool:
        """Whether the latest response has begun, and is not complete."""
        response = self._latest_response
        return response is not None and response.status != 0 and not response.finished

    @property
    def is_idle(self) -> bool:
        """Whether every request has ended, and no byte of another has arrived."""
        return self._request is None and not (self._parser.in_body or self._parser.has_input())

    async def next_request(self) -> Http1Request | Upgrade | None:
        """Pass on the rest of the latest request's body, and return the next request to run.

        None means that there will be no more. A request is returned only after a checkpoint.
        """
        parser = self._parser
        if parser.in_body and not await self._read_body():
            return None
        if parser.has_input():
            await trio.lowlevel.checkpoint()
        elif not await self._read_more():
            return None
        while True:
            if parser.has_input():
                # Responses must keep the order of their requests, so these run in turn.
                await self._changed.wait_until(lambda: self._request is None)
                if self._closed:
                    return None
                if (found := self._parse_request()) is not None or self._closed:
                    return found
            if not await self._read_more():
                return None

    def request_in(self, data: bytes) -> Http1Request | Upgrade | None:
        """Take *data* while `is_idle`. If that gives no request, `next_request` must go on."""
        self._parser.feed(data)
        return self._parse_request() if self._parser.has_input() else None

    def close(self) -> None:
        """Give the open request its disconnect."""
        if self._request is not None:
            self._request.disconnect()

    def client_may_be_reading(self) -> bool:
        return self._connection.client_may_be_reading()

    def request_began(self, request: AsgiRequest) -> None:
        self._connection.request_began(request)

    def request_answered(self) -> None:
        self._connection.request_answered()

    def request_ended(self, request: AsgiRequest) -> None:
        assert request is self._request
        ended, self._request = self._request, None
        self._connection.request_ended(request)
        # Once the input has ended, the connection stays open for the response and closes itself.
        if not (self._closed or ended.allows_another):
            self._close()

    async def _read_more(self) -> bool:
        """Give the parser more input. Return false if the client has sent all that it will."""
        if data := await self._receive():
            self._parser.feed(data)
            return True
        self._closed = True
        return False

    async def _read_body(self) -> bool:
        """Read the body to its end. Return false if the connection can carry nothing more."""
        parser = self._parser
        discarded = 0
        while parser.in_body:
            if not await self._read_more():
                return False
            try:
                body = parser.parse_body()
            except BadRequest as error:
                self._close_for(error)
                return False
            if self._request is None:
                discarded += len(body)
                if discarded > MAX_DISCARDED_BYTES:
                    self._close()
                    return False
            elif body or not parser.in_body:
                event = {"type": "http.request", "body": body, "more_body": parser.in_body}
                await self._request.put(event)
        return True

    def _parse_request(self) -> Http1Request | Upgrade | None:
        try:
            head = self._parser.parse_head()
            return self._begin(head) if isinstance(head, Head) else head
        except BadRequest as error:
            self._writer.write(empty_response(error.status))
            self._state.log_unparsed(self._client_address, error.status)
            self._close_for(error)
            return None

    def _begin(self, head: Head) -> Http1Request:
        parser = self._parser
        scope = self._make_scope(head)
        body = parser.parse_body() if parser.in_body else b""
        encoder = ResponseEncoder(head.method, head.version, head.keep_alive)
        is_large = parser.bytes_left > MAX_DISCARDED_BYTES
        request = Http1Request(
            self._state,
            self,
            scope,
            self._changed,
            encoder,
            self._writer,
            is_large,
            head.expects_continue,
            self._on_change,
        )
        self._request, self._latest_response = request, encoder
        if body or parser.in_body:
            request.check_body_size(len(body) + parser.bytes_left)
        if body or not parser.in_body:
            request.put_first({"type": "http.request", "body": body, "more_body": parser.in_body})
        return request

    def _make_scope(self, head: Head) -> Scope:
        target, headers, tls = head.target, head.headers, self._tls_extension
        if target[0] != ord("/") and b"://" in target:
            target, headers = _from_absolute_form(target, headers)
        raw_path, _, query = target.partition(b"?")
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.1"},
            "http_version": head.version,
            "method": head.method,
            "scheme": "http" if tls is None else "https",
            "path": _decode_path(raw_path),
            "raw_path": raw_path,
            "query_string": query,
            "root_path": "",
            "headers": headers,
            "client": self._client_address,
            "server": self._server_address,
            "state": self._state.lifespan_state.copy(),
            "extensions": {} if tls is None else {"tls": tls},
        }

    def _close_for(self, error: BadRequest) -> None:
        self._state.log_refusal(error.status, str(error))
        self._close()
        self._refused_input = True
        if self._request is not None:
            self._request.refuse(error.status)

    def _close(self) -> None:
        self._closed = True
        self._refused_input = self._parser.has_input()
        self._on_closed()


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
