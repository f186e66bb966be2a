"""Slots for running handlers, which several consumers share. No I/O happens here."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .validation import Validator


class Capacity:
    """How many handlers may run at once, in all the consumers that are given it as `capacity`.

    A free slot goes to the consumer of the highest `priority` that has a message waiting. Among
    equals, the numbers of handlers that start follow their `weight`. The consumers must belong to
    one run of Trio.
    """

    def __init__(self, size: int) -> None:
        self._slots = SlotPool(Validator("Capacity").whole("size", size, 1))

    def __repr__(self) -> str:
        return f"<Capacity: {self.in_use} of {self.size} in use>"

    @property
    def size(self) -> int:
        return self._slots.size

    @property
    def in_use(self) -> int:
        """How many slots are taken by handlers now."""
        return self._slots.in_use


class Share:
    """One consumer's claim on a `Capacity`.

    Attributes:
        progress: Its starts divided by its weight. Among equals, the lowest gets the next slot.
    """

    def __init__(self, capacity: Capacity, priority: int, weight: float) -> None:
        self.priority = priority
        self.weight = weight
        self.progress = 0.0
        self._pool = capacity._slots
        self._on_offer: Callable[[], None] | None = None

    @contextmanager
    def taking_offers(self, on_offer: Callable[[], None]) -> Iterator[None]:
        """Within the block, call *on_offer* when a `try_acquire` that failed would succeed."""
        self._on_offer = on_offer
        try:
            yield
        finally:
            self._on_offer = None

    @property
    def full_since(self) -> float:
        """When a slot was last taken, if none is free. Otherwise it is infinite."""
        pool = self._pool
        return pool.taken_at if pool.in_use == pool.size else math.inf

    def try_acquire(self, now: float) -> bool:
        return self._pool.try_acquire(self, now)

    def release(self) -> None:
        self._pool.release()

    def offer(self) -> None:
        if self._on_offer is not None:
            self._on_offer()

    def advance(self, at_least: float) -> float:
        """Count one start, from a progress of *at_least*. Return the progress before it."""
        before = max(self.progress, at_least)
        self.progress = before + 1 / self.weight
        return before


class SlotPool:
    """Hands out *size* slots by stride scheduling.

    A released slot is offered at once to the shares that wait. So whenever a slot is free, none
    waits, and a share that asks may simply take it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.in_use = 0
        self.taken_at = -math.inf
        # The keys are the shares that were refused a slot. A dict keeps ties in a fixed order.
        self._waiting: dict[Share, None] = {}
        # For each priority, the highest progress from which a handler has started.
        self._lead: dict[int, float] = {}

    def try_acquire(self, share: Share, now: float) -> bool:
        if self.in_use == self.size:
            self._waiting[share] = None
            return False
        self.in_use += 1
        self.taken_at = now
        # A share that was waiting for its next receive may catch up. The bound keeps one whose
        # queue was empty for an hour from then taking every slot for an hour.
        lead = self._lead.get(share.priority, 0)
        began_at = share.advance(at_least=lead - self.size / share.weight)
        self._lead[share.priority] = max(lead, began_at)
        return True

    def release(self) -> None:
        self.in_use -= 1
        # A share declines if it has been paused or stopped, or its messages have gone.
        while self._waiting and self.in_use < self.size:
            best = min(self._waiting, key=lambda share: (-share.priority, share.progress))
            del self._waiting[best]
            best.offer()
