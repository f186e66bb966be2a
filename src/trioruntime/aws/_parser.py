"""Turns the bytes of a connection into replies. There is no I/O here."""

import httptools

from ._http import BrokenReply, Reply, check_size


class ReplyParser:
    """Reads one reply for each call of `expect`. The `on_` methods are httptools' callbacks.

    Attributes:
        received: How many bytes have come since `expect`.
        keep_alive: Whether the last reply left the connection fit for another request.
    """

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self.expect()

    def expect(self) -> None:
        self.received = 0
        self.keep_alive = False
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
        # httptools holds on to an unfinished header, so until the body every byte counts as one.
        check_size(self._header_bytes if self._in_body else self.received, self.received)
        reply, self._reply = self._reply, None
        return reply

    def _end_of_stream(self) -> Reply:
        has_length = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if has_length or not self._in_body:
            raise BrokenReply
        return Reply(self._parser.get_status_code(), self._headers, self._body)

    def on_message_begin(self) -> None:
        self.keep_alive = False  # If this is a second reply, nobody asked for it.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._in_body = self._parser.get_status_code() >= 200

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        if self._in_body and self._reply is None:
            self._reply = Reply(self._parser.get_status_code(), self._headers, self._body)
            self.keep_alive = self._parser.should_keep_alive()
        self._headers = {}
        self._body = bytearray()
