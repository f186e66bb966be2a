"""What passes between the parent and a worker. It uses AnyIO, so that asyncio code can call too."""

import pickle
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
import trio

from ... import Supervision

# The size of the pickle that follows.
HEADER = struct.Struct("!Q")

# The bytes that the parent writes to a lifeline.
STOP = b"s"
END_DRAIN = b"!"

# The most sockets in one message. A server has one for each address of its host.
MAX_SOCKETS = 64


@dataclass(frozen=True, kw_only=True)
class AppSettings:
    """What the parent needs to know of the user's App. It is a worker's first report."""

    grace_period: float
    supervision: Supervision


def encode(value: object) -> bytes:
    data = pickle.dumps(value)
    return HEADER.pack(len(data)) + data


async def send(sock: socket.socket, value: object) -> None:
    unsent = memoryview(encode(value))
    while unsent:
        await anyio.wait_writable(sock)
        unsent = unsent[sock.send(unsent) :]


async def receive(sock: socket.socket) -> Any:
    """Return the next value, or raise `ConnectionError` if the other side has closed."""
    [size] = HEADER.unpack(await _receive_exactly(sock, HEADER.size))
    return pickle.loads(await _receive_exactly(sock, size))


async def _receive_exactly(sock: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        await anyio.wait_readable(sock)
        if not (chunk := sock.recv(size - len(data))):
            raise ConnectionError("the other process hung up")
        data += chunk
    return data


def send_sockets(sock: socket.socket, descriptors: Sequence[int]) -> None:
    socket.send_fds(sock, [b"."], descriptors)


async def receive_sockets(sock: socket.socket) -> list[socket.socket]:
    await anyio.wait_readable(sock)
    data, descriptors, _, _ = socket.recv_fds(sock, 1, MAX_SOCKETS)
    if not data:
        raise ConnectionError("the other process hung up")
    return [adopt(each) for each in descriptors]


def adopt(descriptor: int) -> socket.socket:
    """Return a non-blocking socket, which the programs that this process starts do not inherit."""
    sock = socket.socket(fileno=descriptor)
    sock.set_inheritable(False)
    sock.setblocking(False)
    return sock


def open_call(door: socket.socket) -> socket.socket:
    """Return the socket of a new call. Raises `BlockingIOError` if too many are unanswered."""
    own_end, other_end = socket.socketpair()
    with own_end, other_end:
        send_sockets(door, [other_end.fileno()])
        return adopt(own_end.detach())


async def answer_calls(
    door: socket.socket, answer: Callable[[socket.socket], Awaitable[None]]
) -> None:
    """Run *answer* in a task for each call, until the other side closes the door."""

    async def answer_and_close(call: socket.socket) -> None:
        # A caller that has timed out hangs up.
        with call, suppress(OSError):
            await answer(call)

    async with trio.open_nursery() as nursery:
        with suppress(ConnectionError):
            while True:
                for call in await receive_sockets(door):
                    nursery.start_soon(answer_and_close, call)
