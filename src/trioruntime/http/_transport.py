"""The steps before a socket is closed, which let the client read all of its response."""

import contextlib

import trio

from ._writer import STALL_TIMEOUT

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


async def linger(tcp: trio.SocketStream, quiet_time: float) -> None:
    """Discard input until the client closes, or sends nothing for *quiet_time* seconds.

    Closing a socket that has unread input sends a TCP reset. The reset can make the client lose a
    response that it has not read yet.
    """
    with trio.move_on_after(MAX_LINGER_TIME), contextlib.suppress(*CLOSING_ERRORS):
        await tcp.send_eof()
        with trio.move_on_after(quiet_time) as quiet_scope:
            while await tcp.receive_some():
                quiet_scope.deadline = trio.current_time() + quiet_time


async def send_close_notify(tls: trio.SSLStream[trio.abc.Stream]) -> None:
    """Tell the client that no more will come, and leave the socket open.

    The handshake must have succeeded. *tls* cannot be used afterwards.
    """
    # `unwrap` goes on to wait for the client's own alert, which need never come.
    tls.transport_stream = trio.StapledStream(tls.transport_stream, NoInput())
    with trio.move_on_after(STALL_TIMEOUT), contextlib.suppress(trio.WouldBlock, *CLOSING_ERRORS):
        # `unwrap` fails without sending if it finds data that was received and not read.
        with contextlib.suppress(trio.WouldBlock):
            while await tls.receive_some():
                pass
        await tls.unwrap()


class NoInput(trio.abc.ReceiveStream):
    """A stream that raises `WouldBlock` where another would wait for input."""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        raise trio.WouldBlock

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()
