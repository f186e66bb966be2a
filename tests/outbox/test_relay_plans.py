"""The work of a poll does not grow with the table. It is counted, and not timed."""

import pytest
import sqlalchemy
from sqlalchemy import MetaData, text

from trioruntime.outbox._claims import BEFORE_LANES, Batch, Demand
from trioruntime.outbox._store import Store
from trioruntime.outbox._tables import outbox_table

ROWS = 20_000

FILL = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :rows)
INSERT INTO planned (event_id, destination, lane, body, attributes, due_at, created_at)
SELECT '00000000000000000000000000000000', :destination, :lane, '', '{{}}', {due}, {past} FROM n"""

# The index entries and the rows that this session has read, and not yet reported.
ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
WHERE relname LIKE 'planned%'"""


class Poller:
    def __init__(self, connection):
        self.connection = connection
        self.is_sqlite = connection.dialect.name == "sqlite"
        table = outbox_table(MetaData(), "planned")
        table.drop(connection, checkfirst=True)
        table.create(connection)
        connection.exec_driver_sql("ANALYZE planned")
        connection.commit()
        self.store = Store(table, connection.dialect)
        self.steps = []

    def fill(self, rows, *, destination="queue", lane=None, future=False):
        past, later = (0, 2**50) if self.is_sqlite else ("'2000-01-01'", "'3000-01-01'")
        statement = text(FILL.format(due=later if future else past, past=past))
        self.connection.execute(statement, {"rows": rows, "destination": destination, "lane": lane})
        self.connection.commit()

    def work_done(self):
        if self.is_sqlite:
            driver = self.connection.connection.driver_connection
            driver.set_progress_handler(lambda: self.steps.append(1), 10)
            return len(self.steps)
        return self.connection.scalar(text(ROWS_READ))

    def poll(self):
        """Claim and settle all that is due, and return how many rows and how much work that was."""
        self.store.begin(self.connection)
        before = self.work_done()
        self.store.survey(self.connection, ["queue"])
        claimed = 0
        for ordered in (False, True):
            demand = Demand(
                destination="queue",
                ordered=ordered,
                after_lane=BEFORE_LANES,
                max_rows=100,
                max_bytes=2**20,
            )
            claim = self.store.claim(self.connection, demand)
            sent = [row.id for run in claim.runs for row in run]
            self.store.settle(self.connection, Batch(claim, sent))
            claimed += len(sent)
        work = self.work_done() - before
        self.connection.commit()
        return claimed, work


@pytest.mark.slow
@pytest.mark.parametrize("analyze", [False, True], ids=["stale plans", "new plans"])
@pytest.mark.parametrize("database", ["postgresql", "sqlite"])
def test_future_blocked_and_foreign_rows_do_not_slow_a_poll(request, database, analyze):
    url = "sqlite://" if database == "sqlite" else request.getfixturevalue("postgres").url()
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        poller = Poller(connection)

        def poll_some():
            poller.fill(5)
            poller.fill(5, lane=9)
            return poller.poll()

        # The driver prepares the statements, and the server settles on a plan for a small table.
        _, work_when_small = [poll_some() for _ in range(15)][-1]
        poller.fill(ROWS, future=True)
        poller.fill(ROWS, destination="other")
        poller.fill(ROWS, destination="other", lane=3)
        poller.fill(1, lane=7, future=True)
        poller.fill(ROWS, lane=7)
        if analyze:
            connection.exec_driver_sql("ANALYZE planned")
            connection.commit()
        claimed, work = poll_some()
        assert claimed == 10
        assert 0 < work < 2 * work_when_small
