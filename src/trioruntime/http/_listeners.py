"""Binding a port, and accepting on it."""

import errno
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import trio
from trio.socket import from_stdlib_socket

from .._core.workers import this_process
from ..lowlevel import RepeatedFault, get_logger

logger = get_logger("trioruntime")

# The errors from `accept` which mean that descriptors or memory have run out for the moment.
OUT_OF_RESOURCES_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

# How many seconds to wait after one of those errors, so that other connections can close.
ACCEPT_RETRY_DELAY = 0.1


@asynccontextmanager
async def open_listeners(host: str, port: int) -> AsyncIterator[Sequence[trio.SocketListener]]:
    """Listen on every address of *host* during the block. The listeners may be closed sooner."""
    async with AsyncExitStack() as stack:
        try:
            if worker := this_process.worker:
                shared = await stack.enter_async_context(worker.listening(host, port))
                listeners = list(map(trio.SocketListener, map(from_stdlib_socket, shared)))
            else:
                listeners = await trio.open_tcp_listeners(port, host=host)
        except OSError as error:
            message = f"cannot listen on {host} port {port}: {error.strerror}"
            if error.errno == errno.EADDRINUSE:
                message += "; stop what is using it, or choose another"
            raise OSError(error.errno, message) from None
        stack.callback(close_listeners, listeners)
        yield listeners


def close_listeners(listeners: Sequence[trio.SocketListener]) -> None:
    for listener in listeners:
        listener.socket.close()


async def accept_connections(
    name: str, listener: trio.SocketListener, on_connection: Callable[[trio.SocketStream], None]
) -> None:
    """Hand each connection to *on_connection*, until the listener is closed."""
    pauses = RepeatedFault(logger)
    # A closed socket's descriptor is -1. The listener may be closed during a pause, or before
    # this task begins.
    while listener.socket.fileno() != -1:
        try:
            on_connection(await listener.accept())
        except trio.ClosedResourceError:
            return
        except OSError as error:
            if error.errno not in OUT_OF_RESOURCES_ERRORS:
                raise
            pauses.warning("%s has paused accepting: %s", name, error.strerror)
            await trio.sleep(ACCEPT_RETRY_DELAY)
