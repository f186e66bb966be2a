"""All the gates of one consumer, and the two that are simplest. No I/O happens here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from ..._messaging.gate import Gate
from ..._messaging.message import Delivery
from ...lowlevel import call_in_trio
from .lease import Lease

# The gates that a handler has entered, and must leave.
Permit = tuple[Gate, ...]


class Gates:
    """All the gates of one consumer, in the order in which they are asked.

    Attributes:
        allow_polls: Whether every gate allowed polls when one last called `wake`.
    """

    def __init__(self) -> None:
        self.allow_polls = True
        self._gates: Permit = ()
        self._to_ask: Permit = ()
        self._listeners: list[Callable[[], None]] = []

    @property
    def is_paused(self) -> bool:
        return any(gate.is_pause and not gate.allows_polls for gate in self._gates)

    def add(self, gate: Gate, *, last: bool = False) -> None:
        """Add *gate*, which is asked before those that are there already, or *last*."""
        self._gates = (*self._gates, gate) if last else (gate, *self._gates)
        gate.watch(self.wake)
        self.wake()

    @contextmanager
    def adding(self, gate: Gate, *, last: bool = False) -> Iterator[None]:
        """Have *gate* only within the block."""
        self.add(gate, last=last)
        try:
            yield
        finally:
            self._gates = tuple(each for each in self._gates if each is not gate)
            self.wake()

    def try_enter(self, lease: Lease) -> Permit | None:
        """Enter every gate, or none."""
        gates = self._to_ask
        for gate in gates:
            if not gate.try_enter(lease):
                for entered in gates[: gates.index(gate)]:
                    entered.leave()
                return None
        return gates

    @contextmanager
    def watching(self, listener: Callable[[], None]) -> Iterator[None]:
        """Within the block, call *listener* whenever a gate may have opened or closed."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def wake(self) -> None:
        self.allow_polls = all(gate.allows_polls for gate in self._gates)
        self._to_ask = tuple(gate for gate in self._gates if gate.must_be_asked)
        for listener in self._listeners:
            listener()


class Pause(Gate):
    """The gate of `Consumer.pause`. Any thread may open or close it, even before the start."""

    must_be_asked = False
    is_pause = True

    def __init__(self) -> None:
        self._token: trio.lowlevel.TrioToken | None = None

    def attach(self, token: trio.lowlevel.TrioToken) -> None:
        """From now on, wake the consumer on the thread of *token*."""
        self._token = token
        self.wake()

    def set(self, *, paused: bool) -> None:
        self.allows_polls, self.must_be_asked = not paused, paused
        if self._token is not None:
            call_in_trio(self._token, self.wake)


class Concurrency(Gate):
    """Lets *limit* handlers run at once.

    Attributes:
        active: The number of handlers that are running, or waiting for a payload or a thread.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.active = 0

    def try_enter(self, delivery: Delivery) -> bool:
        if self.active >= self.limit:
            return False
        self.active += 1
        return True

    def leave(self) -> None:
        self.active -= 1
