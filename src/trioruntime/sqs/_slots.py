"""A nursery for each running handler, so that one can be cancelled without the others.

A cancel scope around each call would do the same, at a seventh of a message's whole cost. A
nursery's scope is entered once, and serves one handler after another until it is cancelled.
"""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Slots(Generic[T]):
    """Runs `turn(work, slot)` as a task of *slot*, which the turn hands to `give_back`."""

    def __init__(
        self, nursery: trio.Nursery, turn: Callable[[T, trio.Nursery], Awaitable[None]], name: str
    ) -> None:
        self._nursery = nursery
        self._turn = turn
        self._name = name
        self._idle: list[trio.Nursery] = []
        self._closing = trio.Event()

    def start(self, work: T) -> None:
        while self._idle:
            slot = self._idle.pop()
            if not slot.cancel_scope.cancel_called:
                slot.start_soon(self._turn, work, slot, name=self._name)
                return
        self._nursery.start_soon(self._hold_new_slot, work, name=f"{self._name} slot")

    def give_back(self, slot: trio.Nursery) -> None:
        self._idle.append(slot)

    def close(self) -> None:
        """Let each slot end with its present turn. Nothing may be started after this."""
        self._closing.set()

    async def _hold_new_slot(self, work: T) -> None:
        async with trio.open_nursery() as slot:
            slot.start_soon(self._turn, work, slot, name=self._name)
            await self._closing.wait()
