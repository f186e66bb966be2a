"""What a transaction costs: `python -m benchmarks.transact --help`.

Each turn runs transactions of INSERTs, one after another, against a throwaway PostgreSQL on
loopback with fsync off. With one INSERT each, a wrapper's own cost shows most.
"""

import statistics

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

# Each contender's driver, and the contender that it is compared with.
CONTENDERS = {
    "sqlalchemy": ("psycopg", "sqlalchemy"),
    "sqlalchemy-in-thread": ("psycopg", "sqlalchemy"),
    "BlockingDatabase": ("psycopg", "sqlalchemy"),
    "sqlalchemy-asyncio": ("asyncpg", "sqlalchemy-asyncio"),
    "Database": ("asyncpg", "sqlalchemy-asyncio"),
}


@click.command(help=__doc__)
@click.option("--transactions", type=click.IntRange(1), default=5000, show_default=True)
@click.option("--statements", type=click.IntRange(1), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(transactions: int, statements: int, rounds: int) -> None:
    def measure(name: str) -> dict[str, float]:
        args = name, postgres.url(CONTENDERS[name][0]), str(transactions), str(statements)
        program = Program("benchmarks.contenders.transact")
        with run_child(program, *args, environment=child_environment()) as child:
            return {key: float(value) * 1e6 for key, value in child.details.items()}

    def ratio(name: str, other: str) -> float:
        ours, theirs = (statistics.median(t["seconds"] for t in turns[n]) for n in (name, other))
        return ours / theirs

    with running_postgres() as postgres:
        with psycopg.connect(postgres.url().replace("+psycopg", "")) as connection:
            connection.execute("CREATE TABLE orders (id int)")
        turns = take_turns(list(CONTENDERS), measure, rounds=rounds)
    rows = [
        {
            "Contender": name,
            "Driver": driver,
            "µs/transaction": spread(turn["seconds"] for turn in turns[name]),
            "Ratio to plain": f"{ratio(name, plain):.2f}",
            "CPU µs/transaction": spread(turn["cpu"] for turn in turns[name]),
        }
        for name, (driver, plain) in CONTENDERS.items()
    ]
    print(markdown_table(rows), end="\n\n")
    blocking = ratio("BlockingDatabase", "sqlalchemy")
    print("-", verdict("The blocking path beside plain SQLAlchemy", blocking, at_most=1.5))


if __name__ == "__main__":
    main()
