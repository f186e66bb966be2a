"""What a permit costs, and how many one database gives: `python -m benchmarks.limits --help`.

Consumers with empty handlers work off a backlog. Under a keyed limit each message has a new key, so
each permit writes a row and deletes it. PostgreSQL is a throwaway one on loopback, with fsync off.
"""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import click

from tests.postgres_server import Postgres, find_programs, running_postgres

from .consume import COUNT, STALL_TIMEOUT, plain_errors, show, wait_until_deleted
from .control import run_sqs_server
from .harness import Program, markdown_table, run_child, spread, take_turns, verdict
from .workload import Workload

MESSAGES = 5000
TARGET = 2000


class Case(NamedTuple):
    kind: str
    driver: str = "psycopg"
    replicas: int = 1
    concurrency: int = Workload.concurrency


BASELINE = "None"
JUDGED = "Keyed, 3 replicas"
CASES = {
    BASELINE: Case("none"),
    "Keyed, without db": Case("local"),
    "Rate": Case("rate"),
    "Keyed": Case("keyed"),
    "Keyed, on asyncpg": Case("keyed", driver="asyncpg"),
    "Keyed, concurrency 10": Case("keyed", concurrency=10),
    JUDGED: Case("keyed", replicas=3),
}


class Result(NamedTuple):
    cpu: float  # The consumers' seconds for each message.
    throughput: float


def measure(postgres: Postgres, case: Case, messages: int) -> Result:
    program = Program("benchmarks.contenders.limits_ours")
    args = postgres.url(case.driver), case.kind, str(case.concurrency)
    with run_sqs_server() as server, ExitStack() as stack:
        children = [
            stack.enter_context(run_child(program, *args, environment=server.environment))
            for _ in range(case.replicas)
        ]
        server.load(messages, body_size=Workload.body_size)
        counts = wait_until_deleted(server, children[0], STALL_TIMEOUT)
        cpu = sum(child.usage().cpu for child in children)
    return Result(cpu / messages, messages / counts.seconds)


def run(names: Sequence[str], messages: int, rounds: int) -> None:
    if not find_programs():
        click.echo("The limits were skipped: they need PostgreSQL's initdb and pg_ctl.")
        return
    with running_postgres() as postgres:
        turns = take_turns(
            list(dict.fromkeys([BASELINE, *names])),
            lambda name: measure(postgres, CASES[name], messages),
            rounds=rounds,
        )
    cpu = {name: round(statistics.median(each.cpu for each in turns[name]) * 1e6) for name in turns}
    rows = [
        {
            "Limit": name,
            "Messages/s": spread(each.throughput for each in turns[name]),
            "CPU µs/message": spread(each.cpu * 1e6 for each in turns[name]),
            "Added µs": "" if name == BASELINE else f"{cpu[name] - cpu[BASELINE]:,}",
        }
        for name in turns
    ]
    notes = []
    if JUDGED in turns:
        rate = statistics.median(each.throughput for each in turns[JUDGED])
        notes.append(verdict("Permits a second from one database", rate, at_least=TARGET))
    title = f"{messages:,} messages, concurrency {Workload.concurrency}. Median and range"
    show(f"{title}; rounds: {rounds}.", markdown_table(rows), notes)


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=COUNT, default=MESSAGES, help="Messages in the backlog.")
@click.option("--rounds", type=COUNT, default=2, help="Turns for each limit.")
@click.option("--only", "names", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
def main(messages: int, rounds: int, names: tuple[str, ...]) -> None:
    """Measure limits against PostgreSQL and a loopback SQS server."""
    with plain_errors():
        run(names, messages, rounds)


if __name__ == "__main__":
    main()
