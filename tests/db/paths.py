"""One way to drive both paths, and a second connection from which to look."""

import sqlalchemy
import trio
from sqlalchemy import text

from trioruntime.db import BlockingDatabase, Database

BUSY = """SELECT count(*) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND state <> 'idle' AND pid <> pg_backend_pid()"""
SLEEPING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
COUNT_FOR_EVER = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
)

# Each query of a test opens a connection, for which PostgreSQL starts a process.
POLL_INTERVAL = 0.02


class Target:
    def __init__(self, path, url, plain_url):
        self.kind = BlockingDatabase if path == "blocking" else Database
        self.url = url
        self.is_postgres = url.startswith("postgres")
        self.endless = "SELECT pg_sleep(600)" if self.is_postgres else COUNT_FOR_EVER
        self._engine = sqlalchemy.create_engine(plain_url, poolclass=sqlalchemy.NullPool)
        deferred = " DEFERRABLE INITIALLY DEFERRED" * self.is_postgres
        self.sql(
            "DROP TABLE IF EXISTS orders",
            # An earlier test on the same server may have left rows or reserved names.
            "DROP TABLE IF EXISTS trioruntime_outbox",
            "DROP TABLE IF EXISTS trioruntime_outbox_schedules",
            f"CREATE TABLE orders (id int PRIMARY KEY, sku text UNIQUE{deferred})",
        )

    def database(self, pool_size=5, **options):
        engine_options = {
            "pool_size": pool_size,
            "max_overflow": 0,
            **options.pop("engine_options", {}),
        }
        return self.kind(self.url, engine_options=engine_options, **options)

    def sql(self, *statements):
        with self._engine.begin() as connection:
            results = [connection.exec_driver_sql(statement) for statement in statements]
            return results[-1].returns_rows and results[-1].scalars().all()

    def ids(self):
        return self.sql("SELECT id FROM orders ORDER BY id")

    def slow_commits(self, seconds):
        self.sql(
            f"""CREATE OR REPLACE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep({seconds}); RETURN NULL; END'""",
            """CREATE CONSTRAINT TRIGGER dawdle AFTER INSERT ON orders INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION dawdle()""",
        )

    async def until(self, query, count):
        with trio.fail_after(20):
            while await trio.to_thread.run_sync(self.sql, query) != [count]:
                await trio.sleep(POLL_INTERVAL)

    async def assert_nothing_is_held(self, db):
        assert (db.statistics().active_jobs, db._engine.pool.checkedout()) == (0, 0)
        if self.is_postgres:
            await self.until(BUSY, 0)


def insert(number, sku=None):
    return f"INSERT INTO orders VALUES ({number}, '{sku or number}')"


async def transact(db, *steps):
    """Run one transaction. A step is SQL, or a function to call with the connection."""

    def blocking(connection):
        for step in steps:
            result = step(connection) if callable(step) else connection.execute(text(step))
        return result

    if isinstance(db, BlockingDatabase):
        return await db.run(blocking)
    async with db.transaction() as tx:
        for step in steps:
            result = await (tx.run_sync(step) if callable(step) else tx.execute(text(step)))
    return result
