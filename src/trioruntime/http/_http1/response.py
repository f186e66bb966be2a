"""Turns an app's events into the bytes of an HTTP/1 response. It does no I/O."""

import functools
import re
import time
from collections.abc import Iterable
from email.utils import formatdate
from http import HTTPStatus

from .._asgi import STATUSES_WITHOUT_BODY, Progress, is_event_stream

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"

TOKEN = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
FORBIDDEN_IN_VALUE = re.compile(rb"[\0\r\n]")

# Nearly every response has these, with values that repeat and are no secret. So they are cached.
COMMON_HEADERS = frozenset((b"content-length", b"content-type"))

PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
STATUS_LINES = {
    status: b"HTTP/1.1 %d %b" % (status, PHRASES.get(status, b"")) for status in range(200, 1000)
}


class InvalidResponse(RuntimeError):
    """The app sent an event that HTTP does not allow. The message never quotes a header's value."""


class ResponseEncoder(Progress):
    """Encodes one response. A method that raises `InvalidResponse` has changed nothing.

    Attributes:
        ended: Whether the app has sent its last event, which may come after `finished`.
        keep_alive: Whether the connection may carry another request after this one.
    """

    __slots__ = ("_bytes_left", "_can_chunk", "_has_body", "ended", "keep_alive")

    def __init__(self, method: str, version: str, keep_alive: bool) -> None:
        super().__init__()
        self.ended = False
        self.keep_alive = keep_alive
        self._has_body = method != "HEAD"
        self._can_chunk = version == "1.1"
        # This is None unless the response declares its length.
        self._bytes_left: int | None = None

    def forbid_keep_alive(self) -> None:
        self.keep_alive = False

    def start(self, status: int, headers: Iterable[tuple[bytes, bytes]], is_last: bool) -> bytes:
        """Return the status line and the headers. *is_last* closes the connection afterwards."""
        if self.status:
            raise InvalidResponse("the response has already begun")
        if (status_line := STATUS_LINES.get(status := int(status))) is None:
            raise InvalidResponse(f"a response's status must be from 200 to 999, not {status}")
        lines = [status_line]
        length: int | None = None
        keep_alive = self.keep_alive and not is_last
        has_date = asks_for_chunks = has_events = False
        for name, value in headers:
            # `bytes` is slow to call, even on bytes.
            if type(name) is not bytes or type(value) is not bytes:
                name, value = bytes(name), bytes(value)
            read = _read_common_header if name in COMMON_HEADERS else _read_header
            name, value, line = read(name, value)
            if name == b"content-length":
                length = _checked_length(value, length)
                continue
            if name == b"content-type":
                has_events = is_event_stream(value)
            elif name == b"transfer-encoding":
                if value.lower() != b"chunked":
                    raise InvalidResponse("the only Transfer-Encoding allowed is chunked")
                asks_for_chunks = True
                continue
            elif name == b"connection":
                keep_alive = keep_alive and b"close" not in value.lower()
                if not keep_alive:
                    continue
            elif name == b"date":
                has_date = True
            lines.append(line)

        self.status, self.keep_alive = status, keep_alive
        if status in STATUSES_WITHOUT_BODY:
            self._has_body = False
        if length is not None and not asks_for_chunks and status != 204:
            self._bytes_left = length
            lines.append(b"content-length: %d" % length)
        elif self._has_body and self._can_chunk:
            lines.append(b"transfer-encoding: chunked")
        self.finished = not self._has_body or self._bytes_left == 0
        self.has_events = has_events and self._bytes_left is None
        if not has_date:
            lines.append(_date_line(int(time.time())))
        lines.append(b"\r\n" if keep_alive else b"connection: close\r\n\r\n")
        return b"\r\n".join(lines)

    def body(self, data: bytes, more_body: bool) -> bytes:
        """Return *data* with its framing, or nothing if this response can have no body."""
        if self.ended or not self.status:
            raise InvalidResponse(f"the response has {'ended' if self.ended else 'not begun'}")
        if not self._has_body:
            data = b""
        elif self._bytes_left is not None:
            bytes_left = self._bytes_left - len(data)
            if bytes_left < 0 or (bytes_left and not more_body):
                how = "longer" if bytes_left < 0 else "shorter"
                raise InvalidResponse(f"the response's body is {how} than its Content-Length")
            self._bytes_left, self.finished = bytes_left, not bytes_left
        elif self._can_chunk:
            ending = b"" if more_body else LAST_CHUNK
            data = b"%x\r\n%b\r\n%b" % (len(data), data, ending) if data else ending
        if not more_body:
            self.ended = self.finished = True
        return data


def empty_response(status: int) -> bytes:
    """Return a whole response without a body, after which the connection closes."""
    encoder = ResponseEncoder("GET", "1.1", keep_alive=False)
    return encoder.start(status, [(b"content-length", b"0")], is_last=True)


def _read_header(name: bytes, value: bytes) -> tuple[bytes, bytes, bytes]:
    """Return the name in lower case, the value, and the line to send."""
    name, lower_name = _checked_name(name)
    value = value.strip()
    if FORBIDDEN_IN_VALUE.search(value):
        raise InvalidResponse(f"the header {name.decode()} holds a line break or a NUL")
    return lower_name, value, b"%b: %b" % (name, value)


_read_common_header = functools.lru_cache(maxsize=256)(_read_header)


@functools.lru_cache(maxsize=256)
def _checked_name(name: bytes) -> tuple[bytes, bytes]:
    """Return the name to send, and the same in lower case."""
    name = name.strip(b" \t")
    if not TOKEN.fullmatch(name):
        raise InvalidResponse("a header's name is empty, or holds a character that HTTP forbids")
    return name, name.lower()


def _checked_length(value: bytes, earlier: int | None) -> int:
    if not value.isdigit() or (earlier is not None and earlier != int(value)):
        raise InvalidResponse("a response's Content-Length must be one whole number")
    return int(value)


@functools.lru_cache(maxsize=1)
def _date_line(second: int) -> bytes:
    return b"date: " + formatdate(second, usegmt=True).encode()
