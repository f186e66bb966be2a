"""The steps of the relay's transactions. They block, and run wherever the database runs them."""

import time
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, Dialect, Table

from .._sql.tables import read_committed
from ._claims import (
    BEFORE_LANES,
    LEASE,
    MAX_RUN,
    Batch,
    Claim,
    Demand,
    StoredRow,
    choose_followers,
    count_within,
)
from ._statements import Statements

# An outbox is mostly empty, and drivers keep the plans that they made then. Such a plan reads the
# whole table once there is a backlog, unless it could only use an index in order. The timeout frees
# the locks of a relay that has frozen. All of these end with the transaction, as PgBouncer needs.
SETTINGS = f"""SELECT set_config('enable_seqscan', 'off', true),
    set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true),
    set_config('idle_in_transaction_session_timeout', '{LEASE:.0f}s', true)"""

# The most destinations that one look for stranded rows visits, for each kind of row.
MAX_DESTINATIONS = 1000


@dataclass(frozen=True, kw_only=True)
class Survey:
    """The state of the table.

    Attributes:
        oldest_due: For how many seconds the oldest row without a lane has been due.
        oldest_failing: The same for the oldest row that has failed, by destination.
        parked: How many rows are parked, up to `MAX_PARKED_COUNT`.
    """

    oldest_due: float
    oldest_failing: dict[str, float]
    parked: int


class Store:
    """Claims and settles the rows of *table*. It keeps no state between calls."""

    def __init__(self, table: Table, dialect: Dialect) -> None:
        self._sql = Statements(table, dialect)

    def begin(self, connection: Connection) -> None:
        """Set up the transaction. This must come before its other statements."""
        read_committed(connection)
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(SETTINGS)

    def claim(self, connection: Connection, demand: Demand) -> Claim:
        """Lease due rows. They may be sent only once the transaction has committed."""
        if demand.ordered:
            return self._claim_lanes(connection, demand)
        return self._claim_unordered(connection, demand)

    def settle(self, connection: Connection, batch: Batch) -> None:
        """Delete the sent rows, delay or park the failed ones, and give back the rest.

        Settling ends the lease, so doing it again changes nothing.
        """
        lease = {"token": batch.claim.lease}
        if batch.sent:
            connection.execute(self._sql.delete, {"ids": batch.sent, **lease})
        if batch.failures:
            failures = [
                {"row_id": each.row_id, "error": each.error, "delay": each.delay, **lease}
                for each in batch.failures
            ]
            connection.execute(self._sql.fail, failures)
        if unsent := batch.unsent():
            connection.execute(self._sql.release, {"ids": unsent, **lease})

    def renew(self, connection: Connection, batch: Batch) -> None:
        """Delete the rows that are sent so far, and extend the lease of the rest."""
        lease = {"token": batch.claim.lease}
        # Trio's thread may add to the list meanwhile, so it is copied.
        if sent := batch.sent.copy():
            connection.execute(self._sql.delete, {"ids": sent, **lease})
        ids = [row.id for run in batch.claim.runs for row in run]
        connection.execute(self._sql.renew, {"ids": ids, **lease})

    def survey(self, connection: Connection, destinations: Iterable[str]) -> Survey:
        ages = {
            name: connection.execute(self._sql.ages, {"to": name}).one() for name in destinations
        }
        return Survey(
            oldest_due=max((due or 0 for due, _ in ages.values()), default=0),
            oldest_failing={name: age for name, (_, age) in ages.items() if age is not None},
            parked=connection.execute(self._sql.parked_count).scalar_one(),
        )

    def stranded(self, connection: Connection, known: Collection[str]) -> dict[str, float]:
        """Return for how many seconds a row has been due, for each destination not in *known*."""
        ages: dict[str, float] = {}
        for next_destination, age_of in self._sql.destination_walks:
            name: str | None = ""
            for _ in range(MAX_DESTINATIONS):
                if (name := connection.scalar(next_destination, {"to": name})) is None:
                    break
                if name not in known and (age := connection.scalar(age_of, {"to": name})):
                    ages[name] = max(age, ages.get(name, 0))
        return ages

    def _claim_unordered(self, connection: Connection, demand: Demand) -> Claim:
        lease, leased_at = uuid.uuid4(), time.monotonic()
        wanted = {"to": demand.destination, "limit": demand.max_rows}
        due = connection.execute(self._sql.due_rows, wanted).all()
        chosen = due[: count_within((size for _, size in due), demand.max_bytes)]
        sizes: dict[int, int] = {row.id: row.size for row in chosen}
        return Claim(
            lease=lease,
            leased_at=leased_at,
            runs=[[row] for row in self._lease_heads(connection, list(sizes), lease)],
            size=sum(sizes.values()),
            is_complete=len(chosen) == len(due) < demand.max_rows,
        )

    def _claim_lanes(self, connection: Connection, demand: Demand) -> Claim:
        """Lease the first rows of the next lanes, and then some of the rows behind those.

        Only the holder of a lane's first row sends any row of that lane. So a first row that is
        leased, waiting for a retry or parked holds back its whole lane, in every relay.
        """
        lease, leased_at = uuid.uuid4(), time.monotonic()
        wanted = {"to": demand.destination, "limit": demand.max_rows}
        found = connection.execute(self._sql.heads, {**wanted, "after_lane": demand.after_lane})
        heads = sorted(found, key=lambda head: head.lane)
        seen = heads[: count_within((h.size if h.is_due else 0 for h in heads), demand.max_bytes)]
        sizes: dict[int, int] = {head.id: head.size for head in seen if head.is_due}
        leased = self._lease_heads(connection, list(sizes), lease)
        runs = {row.lane: [row] for row in leased}
        size = sum(sizes[row.id] for row in leased)
        if leased and (run_length := min(MAX_RUN, demand.max_rows // len(leased))) > 1:
            behind = {**wanted, "ids": [row.id for row in leased], "limit": run_length}
            followers = connection.execute(self._sql.followers, behind)
            if sizes := choose_followers(map(tuple, followers), demand.max_bytes - size):
                rows = connection.execute(
                    self._sql.lease_followers, {"ids": list(sizes), "token": lease}
                )
                for row in _by_id(rows):
                    runs[row.lane].append(row)
                size += sum(sizes.values())
        return Claim(
            lease=lease,
            leased_at=leased_at,
            runs=list(runs.values()),
            size=size,
            is_complete=len(seen) == len(heads) < demand.max_rows,
            last_lane=seen[-1].lane if seen else BEFORE_LANES,
            oldest_head=max((head.age for head in seen), default=0),
        )

    def _lease_heads(
        self, connection: Connection, ids: list[int], lease: uuid.UUID
    ) -> list[StoredRow]:
        # With nothing due there is no write, so an idle relay never takes SQLite's one write lock.
        if not ids:
            return []
        return _by_id(connection.execute(self._sql.lease_heads, {"ids": ids, "token": lease}))


def _by_id(rows: Iterable[StoredRow]) -> list[StoredRow]:
    """Sort *rows*, whose first column is the ID. RETURNING promises no order."""
    return sorted(rows, key=lambda row: row[0])
