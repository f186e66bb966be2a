"""What the relay asks of the table, what it gets, and what becomes of each row. There is no I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from sqlalchemy import Row

from .. import Backoff
from .._messaging.destination import is_message_fault
from ..lowlevel import describe_error

# These three are seconds from the claim. No send begins after the first. A send that has begun is
# awaited for as long as its client allows, and the lease is renewed at intervals of the second.
# After the third, another relay may claim the rows of a lease that was not renewed.
SEND_WINDOW = 5.0
RENEW_INTERVAL = 10.0
LEASE = 30.0

# The most rows of one lane in a claim. They are sent one after another, and a crash repeats all.
MAX_RUN = 25

# How long a row waits after a failure that is not its own fault.
ROW_BACKOFF = Backoff(1, limit=30)

# The characters of an error that `last_error` keeps.
MAX_ERROR_LENGTH = 500

# Every lane is above this, so a lap of the lanes begins here.
BEFORE_LANES = -1

StoredRow = Row[*tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class Demand:
    """How much to claim for one destination.

    Attributes:
        ordered: Whether to claim the rows that have a lane, or those that have none.
        after_lane: The lanes up to this one have been seen in this lap.
        max_bytes: The row that passes this is the last one claimed, so that any row can be sent.
    """

    destination: str
    ordered: bool
    after_lane: int
    max_rows: int
    max_bytes: int


@dataclass(frozen=True, kw_only=True)
class Claim:
    """Leased rows.

    Attributes:
        lease: The token in their `lease` column.
        leased_at: A time by `time.monotonic` that is no later than the start of the lease.
        runs: Each holds the first rows of one lane in order, or one row that has no lane.
        size: The bytes of their bodies and attributes.
        is_complete: Whether the search reached the last due row, or the last lane.
        last_lane: The last lane that the search dealt with.
        oldest_head: The age in seconds of the oldest first row of a lane that the search saw.
    """

    lease: UUID
    leased_at: float
    runs: Sequence[Sequence[StoredRow]]
    size: int
    is_complete: bool
    last_lane: int = BEFORE_LANES
    oldest_head: float = 0


@dataclass(frozen=True)
class Failure:
    """A row that was not accepted. A *delay* of `None` parks it."""

    row_id: int
    error: str
    delay: float | None


@dataclass(eq=False)
class Batch:
    """A claim, and what has become of its rows so far."""

    claim: Claim
    sent: list[int] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        return sum(map(len, self.claim.runs))

    @property
    def retries(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.delay is not None]

    @property
    def parked(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.delay is None]

    def unsent(self) -> list[int]:
        """Return the IDs of the rows that have no result. They are given back as they were."""
        decided = {*self.sent, *(failure.row_id for failure in self.failures)}
        if len(decided) == self.row_count:
            return []
        return [row.id for run in self.claim.runs for row in run if row.id not in decided]

    def record(self, row: StoredRow, result: str | Exception) -> None:
        """Note the message ID or the error that *row* got."""
        if isinstance(result, str):
            self.sent.append(row.id)
        else:
            delay = None if is_message_fault(result) else ROW_BACKOFF.delay(row.attempts)
            self.failures.append(Failure(row.id, error_text(result), delay))


def error_text(error: Exception) -> str:
    """Return *error* as one short line that any database can store."""
    text = describe_error(error)[:MAX_ERROR_LENGTH]
    return "".join(character if character.isprintable() else " " for character in text)


def count_within(sizes: Iterable[int], max_bytes: int) -> int:
    """Return how many of *sizes* to take: up to and including the one that reaches *max_bytes*."""
    count = 0
    for size in sizes:
        if max_bytes <= 0:
            break
        max_bytes -= size
        count += 1
    return count


def choose_followers(
    followers: Iterable[tuple[int, int, bool, int]], max_bytes: int
) -> dict[int, int]:
    """Return the sizes, by ID, of the rows to claim behind the leased first rows of their lanes.

    Each of *followers* is an ID, a lane, whether the row is due, and a size. No row is chosen
    unless all that come before it in its lane are.
    """
    blocked_lanes: set[int] = set()
    chosen: dict[int, int] = {}
    for row_id, lane, is_due, size in sorted(followers):
        if max_bytes <= 0:
            break
        if not is_due:
            blocked_lanes.add(lane)
        elif lane not in blocked_lanes:
            chosen[row_id] = size
            max_bytes -= size
    return chosen
