"""Binding a port, and accepting on it."""

import errno
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import trio

from .._core.logs import logger, worth_logging

EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
PAUSE = 0.1


@asynccontextmanager
async def listening(host: str, port: int) -> AsyncIterator[Sequence[trio.SocketListener]]:
    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except OSError as error:
        text = f"cannot listen on {host} port {port}: {error.strerror}"
        if error.errno == errno.EADDRINUSE:
            text += "; stop what is using it, or choose another"
        raise OSError(error.errno, text) from None
    try:
        yield listeners
    finally:
        close(listeners)


def close(listeners: Sequence[trio.SocketListener]) -> None:
    for listener in listeners:
        listener.socket.close()


async def accept(
    name: str, listener: trio.SocketListener, take: Callable[[trio.SocketStream], None]
) -> None:
    """Hand each connection to *take*, until the listener is closed."""
    pauses = 0
    while listener.socket.fileno() != -1:
        try:
            take(await listener.accept())
        except trio.ClosedResourceError:
            return
        except OSError as error:
            if error.errno not in EXHAUSTED:
                raise
            pauses += 1
            if worth_logging(pauses):
                logger.warning("%s has paused accepting: %s", name, error.strerror)
            await trio.sleep(PAUSE)
