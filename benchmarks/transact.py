"""What a transaction costs: `python -m benchmarks.transact --help`.

Each turn runs transactions of INSERTs against a throwaway PostgreSQL on loopback with fsync off,
first one at a time and then several at once. The peers are SQLAlchemy on a plain asyncio loop.
A ratio is the peer's CPU time over ours. The floors call the peers' engines from bare Trio.
"""

import statistics
from typing import NamedTuple

import click
import psycopg

from tests.postgres_server import running_postgres

from .harness import (
    Program,
    child_environment,
    markdown_table,
    run_child,
    spread,
    take_turns,
    verdict,
)

AIM = 0.85

Turns = dict[str, list[dict[str, float]]]


class Form(NamedTuple):
    label: str
    driver: str
    peer: str
    has_aim: bool = False


# The keys and the peers are the contenders of contenders/transact.py.
FORMS = {
    "blocking.run": Form("`BlockingDatabase.run`", "psycopg", "to_thread", has_aim=True),
    "db.transaction": Form("`Database.transaction`", "asyncpg", "engine.begin", has_aim=True),
    "db.session": Form("`Database.session`", "asyncpg", "sessionmaker.begin"),
    "tx.run_sync": Form("`tx.run_sync`", "asyncpg", "connection.run_sync"),
    "call_trio": Form("From asyncio code, by `call_trio`", "asyncpg", "engine.begin"),
    "bridge=": Form("`Database(bridge=...)`", "asyncpg", "engine.begin"),
    "floor.blocking": Form("Floor: `trio.to_thread.run_sync`", "psycopg", "to_thread"),
    "floor.async": Form("Floor: a crossing for each statement", "asyncpg", "engine.begin"),
}


def median_cpu(turns: Turns, name: str) -> int:
    return round(statistics.median(turn["cpu"] for turn in turns[name]))


def ratio(turns: Turns, name: str) -> float:
    """Return the ratio of the two figures that are printed."""
    return median_cpu(turns, FORMS[name].peer) / median_cpu(turns, name)


def table_row(name: str, at_once: int, turns: Turns) -> dict[str, str]:
    form = FORMS[name]
    ours, theirs = turns[name], turns[form.peer]
    ratios = [peer["cpu"] / own["cpu"] for own, peer in zip(ours, theirs, strict=True)]
    return {
        "Form": form.label,
        "Peer": f"`{form.peer}`",
        "At once": str(at_once),
        "CPU µs": spread(turn["cpu"] for turn in ours),
        "Peer's CPU µs": spread(turn["cpu"] for turn in theirs),
        "Ratio": f"{ratio(turns, name):.2f}",
        "Ratios of the rounds": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "p99 ms": f"{statistics.median(turn['p99'] for turn in ours) / 1000:.1f}",
        "Peer's p99 ms": f"{statistics.median(turn['p99'] for turn in theirs) / 1000:.1f}",
    }


@click.command(help=__doc__)
@click.option("--transactions", type=click.IntRange(2), default=1000, show_default=True)
@click.option("--statements", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--at-once", type=click.IntRange(1), multiple=True, default=(1, 10), show_default=True
)
@click.option("--form", "-f", "forms", type=click.Choice(list(FORMS)), multiple=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(
    transactions: int,
    statements: int,
    at_once: tuple[int, ...],
    forms: tuple[str, ...],
    rounds: int,
) -> None:
    chosen = forms or tuple(FORMS)
    drivers = {each: FORMS[name].driver for name in chosen for each in (FORMS[name].peer, name)}

    def take_turns_with(callers: int) -> Turns:
        def measure(name: str) -> dict[str, float]:
            args = postgres.url(drivers[name]), *map(str, (transactions, statements, callers))
            program = Program("benchmarks.contenders.transact")
            with run_child(program, name, *args, environment=child_environment()) as child:
                return {key: float(value) * 1e6 for key, value in child.details.items()}

        return take_turns(list(drivers), measure, rounds=rounds)

    with running_postgres() as postgres:
        with psycopg.connect(postgres.url().replace("+psycopg", "")) as connection:
            connection.execute("CREATE TABLE orders (id int)")
        results = {callers: take_turns_with(callers) for callers in at_once}
    cases = [(name, callers, turns) for name in chosen for callers, turns in results.items()]
    print(markdown_table([table_row(*case) for case in cases]), end="\n\n")
    for name, callers, turns in cases:
        if FORMS[name].has_aim:
            subject = f"{FORMS[name].label}, {callers} at once"
            print("-", verdict(subject, ratio(turns, name), at_least=AIM))


if __name__ == "__main__":
    main()
