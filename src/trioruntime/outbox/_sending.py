"""Gives the rows of a batch to a publisher, within their lease and in the order of their lanes."""

import math
import time
from collections import deque
from collections.abc import Sequence

import trio

from .. import LifecycleError
from .._messaging.batching import MAX_CALLS
from .._messaging.destination import Destination
from .._messaging.outgoing import Encoded
from .._messaging.wire import MAX_BATCH
from ..sqs import InvalidMessage
from ._claims import SEND_WINDOW, Batch, StoredRow
from ._rows import message_of

# A call begins only if this many times the slowest recent call fits in the time that is left.
CALL_TIME_MARGIN = 2


class Sender:
    """Sends to one destination."""

    def __init__(self, destination: Destination) -> None:
        self._begin_by = math.inf
        self._answer_by = math.inf
        self._destination = destination
        self._recent_call_seconds: deque[float] = deque([0], maxlen=MAX_CALLS)
        # A publisher cannot take a message back. So rows wait here, where they can still be given
        # back, and the publisher gets only as many as it sends at once.
        self._calls = trio.Semaphore(MAX_CALLS)

    def limit(self, *, begin_by: float, answer_by: float) -> None:
        """Begin no call after *begin_by*, or that is unlikely to be answered by *answer_by*."""
        self._begin_by = begin_by
        self._answer_by = answer_by

    def may_begin(self, now: float) -> bool:
        needed = CALL_TIME_MARGIN * max(self._recent_call_seconds)
        return now < self._begin_by and now + needed < self._answer_by

    async def send(self, batch: Batch) -> None:
        """Record in *batch* the result of each row that is sent.

        No send begins unless `may_begin` allows it, or once `SEND_WINDOW` has passed.
        """
        now = trio.current_time()
        leased_at = now - (time.monotonic() - batch.claim.leased_at)
        runs = batch.claim.runs
        async with trio.open_nursery() as nursery:
            for start in range(0, len(runs), MAX_BATCH):
                share = runs[start : start + MAX_BATCH]
                nursery.start_soon(self._send_runs, batch, share, leased_at)

    async def _send_runs(
        self, batch: Batch, runs: Sequence[Sequence[StoredRow]], leased_at: float
    ) -> None:
        """Send the first row of each run together, then the second of each, and so on.

        AWS can refuse one entry of a call and accept the next. So a call never holds two rows of
        one lane, and a run ends at its first failure.
        """
        while runs:
            async with self._calls:
                began = trio.current_time()
                if not self.may_begin(began) or began >= leased_at + SEND_WINDOW:
                    return
                accepted = await self._send_rows(batch, [run[0] for run in runs])
                self._recent_call_seconds.append(trio.current_time() - began)
            runs = [run[1:] for run in runs if len(run) > 1 and run[0].id in accepted]

    async def _send_rows(self, batch: Batch, rows: list[StoredRow]) -> set[int]:
        """Record the result of each of *rows* in *batch*, and return the IDs of the accepted."""
        accepted: set[int] = set()

        async def send_together(messages: list[tuple[StoredRow, Encoded]]) -> None:
            results: list[str | Exception]
            try:
                results = await self._destination.send([each for _, each in messages])
            except LifecycleError as error:
                results = [error] * len(messages)
            for (row, _), result in zip(messages, results, strict=True):
                batch.record(row, result)
                if isinstance(result, str):
                    accepted.add(row.id)

        small: list[tuple[StoredRow, Encoded]] = []
        async with trio.open_nursery() as nursery:
            for row in rows:
                try:
                    message = message_of(row)
                except InvalidMessage as error:
                    batch.record(row, error)
                    continue
                if self._destination.needs_upload(message):
                    # The other rows must not wait for an upload to have their results recorded.
                    nursery.start_soon(send_together, [(row, message)])
                else:
                    small.append((row, message))
            if small:
                await send_together(small)
        return accepted
