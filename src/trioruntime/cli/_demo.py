"""`trioruntime demo`: the command, and the messages that it feeds to the tour."""

import json
from collections.abc import Iterable

import click
import trio

GENERATED_ORDERS = 2000
# The embedded queue is in memory, and the demo promises to be over in seconds.
MOST_MESSAGES = 10_000
MOST_MIB = 16


@click.command(
    short_help="Watch a worker consume, retry and stop; no AWS account needed.",
    epilog=f"The file may hold up to {MOST_MESSAGES:,} messages and {MOST_MIB} MiB.",
)
@click.argument("file", metavar="[FILE.jsonl]", required=False, type=click.Path(readable=False))
def demo(file: str | None) -> None:
    """Watch a worker consume a queue, retry a failure and stop gracefully.

    Each line of FILE.jsonl ('-' for standard input) is one JSON message; without a file, orders are
    generated. The queue is an embedded SQS on loopback, and your AWS credentials and settings are
    never read.
    """
    from ._jsonl import name_of, read_bodies
    from ._tour import Tour

    bodies = _orders() if file is None else _within_limits(file, read_bodies(file))
    source = "generated orders" if file is None else name_of(file)
    trio.run(Tour(bodies, source).run)


def _orders() -> list[str]:
    return [
        json.dumps({"id": number, "sku": f"SKU-{number % 40:03}", "quantity": 1 + number % 5})
        for number in range(1, GENERATED_ORDERS + 1)
    ]


def _within_limits(file: str, bodies: Iterable[str]) -> list[str]:
    from ._jsonl import InputError

    taken: list[str] = []
    size = 0
    for body in bodies:
        size += len(body.encode())
        if len(taken) == MOST_MESSAGES or size > MOST_MIB * 2**20:
            limits = f"up to {MOST_MESSAGES:,} messages and {MOST_MIB} MiB"
            raise InputError(file, f"the demo takes {limits}; try the first {len(taken):,}")
        taken.append(body)
    return taken
