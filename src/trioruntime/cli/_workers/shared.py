"""What the parent keeps for all the workers: listening sockets, and shared values."""

import socket
from collections.abc import Callable

import trio

from ... import Component
from . import wire

# A host, a port, and a number that tells apart the servers which ask for the same two.
Address = tuple[str, int, int]

# The seconds for which one worker may keep the others from a shared value.
SHARING_TIMEOUT = 10


class Listeners(Component):
    """Keeps each port open from one worker to the next, so that no connection is refused.

    Args:
        in_use: Returns the addresses that the present workers have asked for.
    """

    def __init__(self, in_use: Callable[[], set[Address]]) -> None:
        super().__init__()
        self._in_use = in_use
        self._listeners: dict[Address, list[trio.SocketListener]] = {}
        self._lock = trio.Lock()

    async def work(self, stopping: trio.Event) -> None:
        await stopping.wait()
        # A port now closes when its last worker stops accepting. The lock is never released, since
        # a worker that is still starting must not open one again.
        await self._lock.acquire()
        self._close(lambda address: True)

    async def answer(self, call: socket.socket, address: Address) -> None:
        """Send the error of listening at *address*, or else `None` and the sockets."""
        host, port, _ = address
        async with self._lock:
            try:
                if address not in self._listeners:
                    # Changed code may ask for the same port on another host.
                    self._close(lambda other: other[1] == port and other not in self._in_use())
                    self._listeners[address] = await trio.open_tcp_listeners(port, host=host)
            except Exception as error:
                await wire.send(call, error)
                return
            await wire.send(call, None)
            wire.send_sockets(call, [each.socket.fileno() for each in self._listeners[address]])

    def close_unused(self) -> None:
        """Close the ports that changed code no longer listens on."""
        self._close(lambda address: address not in self._in_use())

    def _close(self, chosen: Callable[[Address], bool]) -> None:
        for address in list(filter(chosen, self._listeners)):
            for listener in self._listeners.pop(address):
                listener.socket.close()


class Values:
    """The pickles of `Worker.sharing`, by key."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = trio.Lock()

    async def answer(self, call: socket.socket, key: str) -> None:
        async with self._lock:
            with trio.move_on_after(SHARING_TIMEOUT):
                await wire.send(call, self._values.get(key))
                self._values[key] = await wire.receive(call)
