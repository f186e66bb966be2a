"""`trioruntime demo`: the command, and the messages that it gives to `DemoApp`."""

import json
from collections.abc import Iterable

import click
import trio

# How many messages the demo makes when it is given no file.
GENERATED_ORDERS = 2000

# The limits on a file. The embedded queue holds it all in memory, and the demo should end within
# seconds.
MAX_MESSAGES = 10_000
MAX_MIB = 16


@click.command(
    short_help="Watch a worker consume, retry and stop; no AWS account needed.",
    epilog=f"The file may hold up to {MAX_MESSAGES:,} messages and {MAX_MIB} MiB.",
)
@click.argument("file", metavar="[FILE.jsonl]", required=False, type=click.Path(readable=False))
def demo(file: str | None) -> None:
    """Watch a worker consume a queue, retry a failure and stop gracefully.

    Each line of FILE.jsonl ('-' for standard input) is one JSON message; without a file, orders are
    generated. The queue is an embedded SQS on loopback, and your AWS credentials and settings are
    never read.
    """
    from ._demo_app import DemoApp
    from ._jsonl import name_of, read_bodies

    if file is None:
        bodies = _generate_orders()
        source = "generated orders"
    else:
        bodies = _collect_within_limits(file, read_bodies(file))
        source = name_of(file)
    trio.run(DemoApp(bodies, source).run)


def _generate_orders() -> list[str]:
    return [
        json.dumps({"id": number, "sku": f"SKU-{number % 40:03}", "quantity": 1 + number % 5})
        for number in range(1, GENERATED_ORDERS + 1)
    ]


def _collect_within_limits(file: str, bodies: Iterable[str]) -> list[str]:
    """Return *bodies* as a list, or raise `InputError` as soon as they exceed a limit."""
    from ._jsonl import InputError

    taken: list[str] = []
    size = 0
    for body in bodies:
        size += len(body.encode())
        if len(taken) == MAX_MESSAGES or size > MAX_MIB * 2**20:
            limits = f"up to {MAX_MESSAGES:,} messages and {MAX_MIB} MiB"
            raise InputError(file, f"the demo takes {limits}; try the first {len(taken):,}")
        taken.append(body)
    return taken
