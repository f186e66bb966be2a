"""The outbox's delay, throughput and cost of polling: `python -m benchmarks.outbox --help`.

Every turn has a fresh process, a fresh table and a fresh SQS server. PostgreSQL is a throwaway
one on loopback, with fsync off.
"""

import statistics
import time
from collections.abc import Iterable
from typing import Any

import click
import sqlalchemy

from tests.postgres_server import Postgres, find_programs, running_postgres
from trioruntime.outbox._claims import BEFORE_LANES, Demand
from trioruntime.outbox._feed import MAX_BYTES, MAX_ROWS
from trioruntime.outbox._store import Store
from trioruntime.outbox._tables import outbox_table

from .consume import COUNT, plain_errors, show
from .control import run_sqs_server
from .harness import BenchmarkError, Program, markdown_table, run_child, spread, take_turns, verdict
from .idle import percentile

DRIVERS = {"BlockingDatabase": "psycopg", "Database": "asyncpg"}
PARTS = ("delay", "standard", "fifo", "poll")
COMMITS = 200
POLLS = 500
ROWS = 20_000
FUTURE_ROWS = 1_000_000

FILL = """INSERT INTO {table} (event_id, destination, body, attributes, due_at, created_at)
SELECT gen_random_uuid(), 'queue', '{{}}', '{{}}',
    now() + interval '1 day' + n * interval '1 s', now()
FROM generate_series(1, {rows}) AS n"""


def connect(postgres: Postgres) -> sqlalchemy.Connection:
    return sqlalchemy.create_engine(postgres.url(), poolclass=sqlalchemy.NullPool).connect()


def run_service(postgres: Postgres, name: str, job: str, count: int) -> dict[str, Any]:
    """Return what the service reports, once every row is known to be sent once and deleted."""
    args = postgres.url(DRIVERS[name]), job, str(count)
    program = Program("benchmarks.contenders.outbox_ours")
    with (
        run_sqs_server() as server,
        run_child(program, *args, environment=server.environment) as child,
    ):
        result = {**child.read(), "cpu": child.usage().cpu}
        sent = server.counts().added
    with connect(postgres) as connection, connection.begin():
        left = connection.exec_driver_sql("SELECT count(*) FROM trioruntime_outbox").scalar()
        connection.exec_driver_sql("DROP TABLE trioruntime_outbox")
    if (sent, left) != (count, 0):
        raise BenchmarkError(f"{name} sent {sent:,} of {count:,} messages, and left {left:,} rows")
    return result


def run_delay(postgres: Postgres, commits: int) -> None:
    delays = {
        name: [1000 * each for each in run_service(postgres, name, "delay", commits)["delays"]]
        for name in DRIVERS
    }
    rows = [
        {
            "Database": name,
            "Median ms": f"{statistics.median(values):.1f}",
            "99th percentile ms": f"{percentile(values, 99):.1f}",
        }
        for name, values in delays.items()
    ]
    show(
        f"From the start of a commit to SQS's answer, for {commits} commits to an idle outbox.",
        markdown_table(rows),
        [
            verdict(f"Median ms on {name}", statistics.median(values), at_most=20)
            for name, values in delays.items()
        ],
    )


def run_backlog(postgres: Postgres, job: str, count: int, rounds: int) -> None:
    turns = take_turns(
        list(DRIVERS), lambda name: run_service(postgres, name, job, count), rounds=rounds
    )
    rates = {name: [count / turn["seconds"] for turn in turns[name]] for name in turns}
    rows = [
        {
            "Database": name,
            "Rows/s": spread(rates[name]),
            "CPU µs/row": spread(turn["cpu"] / count * 1e6 for turn in turns[name]),
        }
        for name in turns
    ]
    show(
        f"One relay sends {count:,} rows to a {job} queue. Median and range; rounds: {rounds}.",
        markdown_table(rows),
        [
            verdict(f"Rows a second on {name}", statistics.median(values), at_least=5000)
            for name, values in rates.items()
        ],
    )


def time_poll(connection: sqlalchemy.Connection, store: Store) -> float:
    """Return the seconds that the transaction of an idle relay takes."""
    began = time.perf_counter()
    with connection.begin():
        store.begin(connection)
        store.survey(connection, ["queue"])
        demand = Demand(
            destination="queue",
            ordered=False,
            after_lane=BEFORE_LANES,
            max_rows=MAX_ROWS,
            max_bytes=MAX_BYTES,
        )
        store.claim(connection, demand)
    return time.perf_counter() - began


def run_poll(postgres: Postgres, future_rows: int) -> None:
    stores: dict[int, Store] = {}
    with connect(postgres) as connection:
        for count in (0, future_rows):
            table = outbox_table(sqlalchemy.MetaData(), f"future_{count}")
            with connection.begin():
                table.create(connection)
                connection.exec_driver_sql(FILL.format(table=table.name, rows=count))
                connection.exec_driver_sql(f"ANALYZE {table.name}")
            stores[count] = Store(table, connection.dialect)
        polls = [{n: time_poll(connection, stores[n]) for n in stores} for _ in range(POLLS)]
    medians = {count: statistics.median(poll[count] for poll in polls) for count in stores}
    rows = [{"Future rows": f"{n:,}", "Median ms": f"{s * 1000:.2f}"} for n, s in medians.items()]
    ratio = medians[future_rows] / medians[0]
    show(
        f"A poll that finds nothing due, {POLLS} times on each table in turn.",
        markdown_table(rows),
        [verdict("A poll of the full table beside one of the empty table", ratio, at_most=2)],
    )


def run(parts: Iterable[str], *, commits: int, rows: int, future_rows: int, rounds: int) -> None:
    if not find_programs():
        click.echo("The outbox was skipped: it needs PostgreSQL's initdb and pg_ctl.")
        return
    with running_postgres() as postgres:
        for part in dict.fromkeys(parts):
            if part == "delay":
                run_delay(postgres, commits)
            elif part == "poll":
                run_poll(postgres, future_rows)
            else:
                run_backlog(postgres, part, rows, rounds)


@click.command(context_settings={"show_default": True})
@click.option("--commits", type=click.IntRange(2), default=COMMITS, help="Commits to time.")
@click.option("--rows", type=click.IntRange(1, 100_000), default=ROWS, help="Rows in a backlog.")
@click.option("--future-rows", type=COUNT, default=FUTURE_ROWS, help="Rows that a poll must skip.")
@click.option("--rounds", type=COUNT, default=3, help="Turns for each backlog.")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
def main(commits: int, rows: int, future_rows: int, rounds: int, parts: tuple[str, ...]) -> None:
    """Measure the outbox against PostgreSQL and a loopback SQS server."""
    with plain_errors():
        run(parts, commits=commits, rows=rows, future_rows=future_rows, rounds=rounds)


if __name__ == "__main__":
    main()
