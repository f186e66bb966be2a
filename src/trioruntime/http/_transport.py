"""One accepted socket: its TLS, its input, and the steps that let a client read to the end."""

import contextlib
import socket
import ssl
from typing import Any

import trio

from ._settings import Ends
from ._writer import STALL_TIMEOUT, Writer

# The most bytes that are read from a socket at once.
RECEIVE_SIZE = 64 * 2**10

# The most seconds that a closing connection spends discarding input.
MAX_LINGER_TIME = 30

# After how many seconds without input it stops, if the client was in the middle of a request.
UPLOAD_QUIET_TIME = 5

# The same for any other HTTP/2 connection. Such a client sends window updates for as long as it is
# reading the response.
HTTP2_QUIET_TIME = 0.5

# What a stream raises when the client has gone, or when another task has closed the socket.
CONNECTION_ERRORS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)

# If the writer failed first, the reading task has been cancelled but may not have left its own
# `receive_some` yet. Trio then raises `BusyResourceError`.
CLOSING_ERRORS = (*CONNECTION_ERRORS, trio.BusyResourceError)


class SocketTransport:
    """Takes over the socket of *accepted*. `ends` is known once `handshake` has returned."""

    ends: Ends

    def __init__(self, accepted: trio.SocketStream, ssl_context: ssl.SSLContext | None) -> None:
        # Trio's own reads and writes each add a checkpoint, which the plain socket avoids.
        self.socket = socket.socket(fileno=accepted.socket.detach())
        self._tcp = trio.SocketStream(trio.socket.from_stdlib_socket(self.socket))
        self.tls: trio.SSLStream[trio.abc.Stream] | None = None
        if ssl_context:
            self.tls = trio.SSLStream(
                self._tcp, ssl_context, server_side=True, https_compatible=True
            )
        self.writer = Writer(self.tls or self._tcp, None if self.tls else self.socket)

    async def handshake(self) -> bool:
        """Do the TLS handshake, if there is one, and say whether it has chosen HTTP/2."""
        if self.tls is not None:
            await self.tls.do_handshake()
        extension = _tls_extension(self.tls) if self.tls else None
        self.ends = Ends(self.socket.getpeername()[:2], self.socket.getsockname()[:2], extension)
        return self.tls is not None and self.tls.selected_alpn_protocol() == "h2"

    async def receive(self) -> bytes:
        """Return more input, or nothing at its end. This is always a checkpoint."""
        if self.tls is not None:
            return bytes(await self.tls.receive_some())
        while True:
            # The wait comes first, because a client seldom sends again before it has its response.
            await trio.lowlevel.wait_readable(self.socket)
            try:
                return self.socket.recv(RECEIVE_SIZE)
            except BlockingIOError:
                continue

    async def send_close_notify(self) -> None:
        """Tell a TLS client that no more will come. The handshake must have succeeded."""
        if (tls := self.tls) is None:
            return
        # `unwrap` goes on to wait for the client's own alert, which need never come.
        tls.transport_stream = trio.StapledStream(tls.transport_stream, NoInput())
        ignoring_errors = contextlib.suppress(trio.WouldBlock, *CLOSING_ERRORS)
        with trio.move_on_after(STALL_TIMEOUT), ignoring_errors:
            # `unwrap` fails without sending if it finds data that was received and not read.
            with contextlib.suppress(trio.WouldBlock):
                while await tls.receive_some():
                    pass
            await tls.unwrap()

    async def linger(self, quiet_time: float) -> None:
        """Discard input until the client closes, or sends nothing for *quiet_time* seconds.

        Closing a socket that has unread input sends a TCP reset. The reset can make the client lose
        a response that it has not read yet.
        """
        with trio.move_on_after(MAX_LINGER_TIME), contextlib.suppress(*CLOSING_ERRORS):
            await self._tcp.send_eof()
            with trio.move_on_after(quiet_time) as quiet_scope:
                while await self._tcp.receive_some():
                    quiet_scope.deadline = trio.current_time() + quiet_time

    def close(self) -> None:
        self._tcp.socket.close()


def _tls_extension(stream: trio.SSLStream[Any]) -> dict[str, Any]:
    """Return what ASGI's TLS extension puts in a scope. None stands for an unknown value."""
    certificate = stream.getpeercert(True)
    return {
        "server_cert": None,
        "tls_version": None,
        "cipher_suite": None,
        "client_cert_chain": [ssl.DER_cert_to_PEM_cert(certificate)] if certificate else [],
    }


class NoInput(trio.abc.ReceiveStream):
    """A stream that raises `WouldBlock` where another would wait for input."""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        raise trio.WouldBlock

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()
