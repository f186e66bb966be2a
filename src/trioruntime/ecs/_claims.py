"""The claims of a task's worker processes on its one flag of protection."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httpx

from .._core.workers import Worker
from ._agent import AgentError, set_protection


@dataclass
class Record:
    """What all the workers share. Its times are by `time.monotonic`, which they share too."""

    # When the protection that each slot has asked for expires.
    claims: dict[int, float] = field(default_factory=dict)
    give_way_at: float = -math.inf
    released_at: float = -math.inf

    def join(self, slot: int, now: float, max_protected: float, release_time: float) -> bool:
        """Give *slot* a claim, unless the task is giving way or was just released for that."""
        if not self.claims and now >= self.released_at + release_time:
            self.give_way_at = now + max_protected
        elif (now if self.claims else self.released_at) >= self.give_way_at:
            self.claims.pop(slot, None)
            return False
        self.claims[slot] = now
        return True

    def leave(self, slot: int, now: float) -> bool:
        """Drop the claim of *slot*, and say whether the task is to be released."""
        if self.claims.pop(slot, None) is not None and not self.claims:
            self.released_at = now
        return not self.claims


class Claim:
    """One worker's claim. The task is protected while any worker has one.

    Attributes:
        is_held: Whether the record may list this slot.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.is_held = False

    async def inherit(self) -> float:
        """Take over the claim of a worker that died in this slot, and return its seconds left."""
        with suppress(AgentError):
            async with self._record() as record:
                self.is_held = self._worker.slot in record.claims
                return record.claims.get(self._worker.slot, -math.inf) - time.monotonic()
        return -math.inf

    async def join(self, max_protected: float, release_time: float) -> float | None:
        """Make a claim, and return the seconds until all give way, or `None` if they are doing so.

        If each worker kept its own time, they would take turns, and never release the task.
        """
        with suppress(AgentError):
            async with self._record() as record:
                now = time.monotonic()
                self.is_held = record.join(self._worker.slot, now, max_protected, release_time)
                return record.give_way_at - now if self.is_held else None
        return max_protected

    async def set_protection(self, client: httpx.AsyncClient, minutes: int | None) -> None:
        """Change this claim, and have the agent protect the task for as long as any claim needs."""
        async with self._record() as record:
            now = time.monotonic()
            if minutes is not None:
                record.claims[self._worker.slot] = now + minutes * 60
                # Each claim has a minute to spare, so rounding down cuts none short.
                longest = round((max(record.claims.values()) - now) / 60)
                await set_protection(client, longest)
            elif record.leave(self._worker.slot, now):
                await set_protection(client, None)
        self.is_held = minutes is not None

    @asynccontextmanager
    async def _record(self) -> AsyncIterator[Record]:
        try:
            async with self._worker.sharing("task protection", Record()) as record:
                yield record
        except OSError as error:
            raise AgentError(f"the parent process did not answer ({error})") from None
