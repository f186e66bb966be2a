"""Turns the bytes of a connection into replies. There is no I/O here."""

import io

import httptools

from .common import (
    MAX_HEADER_BYTES,
    MAX_REPLY_BYTES,
    BrokenReply,
    Reply,
    body_limit,
    check_size,
    stated_length,
)


class ReplyParser:
    """Reads one reply for each call of `expect`. The `on_` methods are httptools' callbacks.

    Attributes:
        received: How many bytes have come since `expect`.
        keep_alive: Whether the last reply left the connection fit for another request.
    """

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        # Unlike a bytearray, a BytesIO becomes `bytes` without being copied.
        self._body = io.BytesIO()
        self._headers_only = False
        self.expect()

    def expect(self, method: str = "POST", max_reply_bytes: int | None = None) -> None:
        """Get ready for the reply to a new request."""
        if self._headers_only:
            # httptools does not know of HEAD, and still waits for the last reply's body.
            self._parser = httptools.HttpResponseParser(self)
        self.received = 0
        self.keep_alive = False
        self._headers_only = method == "HEAD"
        self._max_reply_bytes = max_reply_bytes
        self._header_bytes = 0
        self._in_body = False
        self._reply: Reply | None = None

    def feed(self, data: bytes) -> Reply | None:
        """Take *data*, empty at the end of the stream, and return the reply once it is whole."""
        if not data:
            return self._end_of_stream()
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BrokenReply from None
        reply = self._reply
        self._reply = None
        # Most replies come whole, and are too small to pass any of the default limits.
        if reply is None or self.received > MAX_HEADER_BYTES or self._max_reply_bytes is not None:
            self._check_size(reply)
        return reply

    def _check_size(self, reply: Reply | None) -> None:
        """Check the limits against the whole *reply*, or else against what has come so far."""
        if not self._in_body and reply is None:
            # httptools buffers an unfinished header without reporting it. So until the body
            # begins, every byte received counts towards the limit on headers.
            check_size(self.received, 0, MAX_REPLY_BYTES)
            return
        if reply is None:
            status = self._parser.get_status_code()
            arrived = self._body.tell()
            expected = max(arrived, stated_length(status, self._headers))
        else:
            status = reply.status
            arrived = expected = len(reply.body)
        check_size(self._header_bytes, expected, body_limit(status, self._max_reply_bytes))
        # httptools does not report the framing of a chunked body, which could also be endless.
        check_size(0, self.received - arrived, MAX_REPLY_BYTES)

    def _end_of_stream(self) -> Reply:
        # A body with no stated length ends when the connection does. Any other reply was cut short.
        has_length = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if has_length or not self._in_body:
            raise BrokenReply
        return Reply(self._parser.get_status_code(), self._headers, self._body.getvalue())

    def on_message_begin(self) -> None:
        # If a second reply follows the expected one, the connection must not be used again.
        # Otherwise the next request could be given the rest of that reply.
        self.keep_alive = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        # A 1xx reply is only informational, and the real reply follows it.
        self._in_body = self._parser.get_status_code() >= 200
        if self._headers_only:
            self.on_message_complete()

    def on_body(self, data: bytes) -> None:
        self._body.write(data)
        # A reply to HEAD is already complete here, and a body after it makes the connection unfit.
        self.keep_alive = False

    def on_message_complete(self) -> None:
        if self._in_body and self._reply is None:
            self._reply = Reply(
                self._parser.get_status_code(), self._headers, self._body.getvalue()
            )
            self.keep_alive = self._parser.should_keep_alive()
        self._headers = {}
        self._body = io.BytesIO()
