"""Gives the rows of a batch to a publisher, within their lease and in the order of their lanes."""

import time
from collections.abc import Sequence

import trio

from .. import LifecycleError
from ..aws._batching import MAX_CALLS
from ..sqs import InvalidMessage
from ..sqs._base_publisher import BasePublisher
from ..sqs._outgoing import Encoded
from ..sqs._wire import MAX_BATCH
from ._claims import SEND_TIMEOUT, SEND_WINDOW, Batch, StoredRow
from ._rows import message_of


class Sender:
    """Sends to one destination."""

    def __init__(self, publisher: BasePublisher) -> None:
        self._publisher = publisher
        # A publisher cannot take a message back. So rows wait here, where they can still be given
        # back, and the publisher gets only as many as it sends at once.
        self._calls = trio.Semaphore(MAX_CALLS)

    async def send(self, batch: Batch, stopping: trio.Event) -> None:
        """Record in *batch* the result of each row that is sent.

        No send begins once *stopping* is set, or `SEND_WINDOW` has passed.
        """
        now = trio.current_time()
        leased_at = now - (time.monotonic() - batch.claim.leased_at)
        runs = batch.claim.runs
        async with trio.open_nursery() as nursery:
            for start in range(0, len(runs), MAX_BATCH):
                share = runs[start : start + MAX_BATCH]
                nursery.start_soon(self._send_runs, batch, share, leased_at, stopping)

    async def _send_runs(
        self,
        batch: Batch,
        runs: Sequence[Sequence[StoredRow]],
        leased_at: float,
        stopping: trio.Event,
    ) -> None:
        """Send the first row of each run together, then the second of each, and so on.

        AWS can refuse one entry of a call and accept the next. So a call never holds two rows of
        one lane, and a run ends at its first failure.
        """
        while runs:
            rows = [run[0] for run in runs]
            async with self._calls:
                if stopping.is_set() or trio.current_time() >= leased_at + SEND_WINDOW:
                    return
                results = await self._send_rows(rows, leased_at + SEND_TIMEOUT)
                for row, result in zip(rows, results, strict=True):
                    batch.record(row, result)
            runs = [
                run[1:]
                for run, result in zip(runs, results, strict=True)
                if len(run) > 1 and isinstance(result, str)
            ]

    async def _send_rows(self, rows: list[StoredRow], deadline: float) -> list[str | Exception]:
        """Return the message ID or the error of each of *rows*."""
        decoded = [_decode(row) for row in rows]
        messages = [each for each in decoded if isinstance(each, Encoded)]
        late = TimeoutError(f"{self._publisher.name} got no answer within {SEND_TIMEOUT:g} s")
        results: list[str | Exception] = [late] * len(messages)
        with trio.move_on_at(deadline):
            try:
                results = await self._publisher._send_encoded(messages)
            except LifecycleError as error:
                results = [error] * len(messages)
        remaining = iter(results)
        return [next(remaining) if isinstance(each, Encoded) else each for each in decoded]


def _decode(row: StoredRow) -> Encoded | InvalidMessage:
    try:
        return message_of(row)
    except InvalidMessage as error:
        return error
