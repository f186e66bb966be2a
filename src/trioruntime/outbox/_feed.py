"""When to claim for a destination, and how much. There is no I/O, and the time is passed in."""

import math

from .. import Backoff
from ._claims import BEFORE_LANES, Batch, Claim, Demand

# A feed holds this many batches, so that claiming, sending and settling overlap.
MAX_BATCHES = 4
MAX_ROWS = 250

# A feed claims no more once it holds this many bytes. The last row may pass the limit.
MAX_BYTES = 16 * 2**20

# After a batch of which nothing was accepted, a feed pauses, and then tries one small batch.
OUTAGE_BACKOFF = Backoff(0.25, limit=5)
PROBE_ROWS = 50


class Feed:
    """The rows of one destination that have a lane, or those that have none.

    A lap is a series of claims that ends with the last due row, or with the last lane. One begins
    every *poll_interval* seconds, and after each `wake`.

    Attributes:
        batches: Those that are claimed and not yet settled.
    """

    def __init__(self, destination: str, *, ordered: bool, poll_interval: float) -> None:
        self.destination = destination
        self.batches: set[Batch] = set()
        self._ordered = ordered
        self._poll_interval = poll_interval
        self._next_lap_at = -math.inf
        self._is_in_lap = False
        self._after_lane = BEFORE_LANES
        self._failed_batches = 0
        self._paused_until = -math.inf
        # When the oldest first row of a lane was written, as seen in this lap and in the last.
        self._oldest_in_lap = math.inf
        self._oldest_in_last_lap = math.inf

    def wake(self) -> None:
        """Ask for a new lap. One that has begun may be past the new rows, so it does not count."""
        self._next_lap_at = -math.inf

    def claim_at(self) -> float:
        """Return when to claim next. It is infinite until there is room."""
        max_batches = 1 if self._failed_batches else MAX_BATCHES
        if len(self.batches) >= max_batches or self._held_bytes() >= MAX_BYTES:
            return math.inf
        return max(self._paused_until, -math.inf if self._is_in_lap else self._next_lap_at)

    def begin_claim(self, now: float) -> Demand:
        """Return what to claim. If `end_claim` does not follow, the same is asked for again."""
        if not self._is_in_lap:
            self._is_in_lap = True
            self._next_lap_at = now + self._poll_interval
        return Demand(
            destination=self.destination,
            ordered=self._ordered,
            after_lane=self._after_lane,
            max_rows=PROBE_ROWS if self._failed_batches else MAX_ROWS,
            max_bytes=MAX_BYTES - self._held_bytes(),
        )

    def end_claim(self, claim: Claim, now: float) -> None:
        """Move on past *claim*, which has been committed."""
        if claim.last_lane != BEFORE_LANES:
            self._oldest_in_lap = min(self._oldest_in_lap, now - claim.oldest_head)
        self._after_lane = claim.last_lane
        if claim.is_complete:
            self._is_in_lap = False
            self._after_lane = BEFORE_LANES
            self._oldest_in_last_lap, self._oldest_in_lap = self._oldest_in_lap, math.inf

    def hold(self, claim: Claim) -> Batch:
        batch = Batch(claim)
        self.batches.add(batch)
        return batch

    def end_sending(self, batch: Batch, now: float) -> None:
        """Learn from *batch* whether the destination is up. It must be settled before any claim."""
        if batch.sent:
            self._failed_batches = 0
            self._paused_until = -math.inf
        elif batch.retries:
            self._failed_batches += 1
            self._paused_until = now + OUTAGE_BACKOFF.delay(self._failed_batches)
        # Settling uncovers the rows behind these in their lanes, and makes the unsent ones due.
        if self._ordered or batch.unsent():
            self.wake()

    def forget(self, batch: Batch) -> None:
        """Free the room of *batch*, which has been settled."""
        self.batches.remove(batch)

    def oldest_head(self, now: float) -> float:
        """Return the age of the oldest row that was seen first in a lane, or 0 if none was."""
        return max(0, now - min(self._oldest_in_lap, self._oldest_in_last_lap))

    def _held_bytes(self) -> int:
        return sum(batch.claim.size for batch in self.batches)
