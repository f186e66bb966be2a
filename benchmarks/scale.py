"""How throughput and cost follow concurrency: `python -m benchmarks.scale --help`.

In the ideal, each handler's slot spends one round trip on a receive and the rest in the handler.
A turn is measured as in `consume.py`, so it includes the ramp-up and the last delete. The p99 is
of the time from a message's receive to its delete, as the server sees it.
"""

import math
import statistics
from functools import partial
from itertools import pairwise

import click

from .consume import (
    CONTENDERS,
    COUNT,
    OURS,
    PEER,
    SOME_SECONDS,
    Result,
    measure_program,
    plain_errors,
    show,
)
from .handlers import FLOOR, MODULES
from .harness import Program, markdown_table, spread, take_turns, verdict
from .workload import Workload

LATENCY = 0.02
HANDLER_TIME = 0.05
CONCURRENCIES = (10, 100, 1000)
SECONDS = 3.0
SHARE_TARGET = 0.8
PROGRAMS = {OURS: CONTENDERS[OURS], PEER: CONTENDERS[PEER], FLOOR: Program(MODULES[FLOOR])}


def workload_for(concurrency: int, seconds: float) -> Workload:
    """Give every slot the same number of messages: enough for *seconds* at the ideal rate."""
    return Workload(
        messages=concurrency * math.ceil(seconds / (LATENCY + HANDLER_TIME)),
        concurrency=concurrency,
        handler_time=HANDLER_TIME,
        latency=LATENCY,
    )


def measure(name: str, workload: Workload) -> Result:
    return measure_program(PROGRAMS[name], workload)


def run(seconds: float, rounds: int) -> None:
    rows, verdicts, costs = [], [], []
    for concurrency in CONCURRENCIES:
        workload = workload_for(concurrency, seconds)
        ideal = concurrency / (LATENCY + HANDLER_TIME)
        results = take_turns(list(PROGRAMS), partial(measure, workload=workload), rounds=rounds)
        rows += [
            {
                "Concurrency": f"{concurrency:,}",
                "Contender": name,
                "Messages/s": spread(turn.throughput for turn in turns),
                "Share of ideal": spread((turn.throughput / ideal for turn in turns), ".0%"),
                "CPU µs/message": spread(turn.cpu * 1e6 for turn in turns),
                "Share of a core": spread((turn.cpu * turn.throughput for turn in turns), ".0%"),
                "p99 ms": spread((turn.p99 * 1e3 for turn in turns), ".1f"),
                "Requests/message": spread((turn.requests for turn in turns), ".3f"),
            }
            for name, turns in results.items()
        ]
        share = statistics.median(turn.throughput for turn in results[OURS]) / ideal
        costs.append(statistics.median(turn.cpu for turn in results[OURS]))
        line = verdict(f"Share of ideal at {concurrency:,}", share, at_least=SHARE_TARGET)
        verdicts.append(f"{line}; the ideal would take {costs[-1] * ideal:.0%} of a core")
    growth = max(after / before for before, after in pairwise(costs))
    verdicts.append(
        verdict("CPU per message, over that at the concurrency before", growth, at_most=1)
    )
    title = (
        f"Scaling with {LATENCY * 1000:g} ms latency and {HANDLER_TIME * 1000:g} ms handlers, "
        f"{seconds:g} s of messages at the ideal rate. Median and range; rounds: {rounds}."
    )
    show(title, markdown_table(rows), verdicts)


@click.command(context_settings={"show_default": True})
@click.option("--seconds", type=SOME_SECONDS, default=SECONDS, help="A turn at the ideal rate.")
@click.option("--rounds", type=COUNT, default=3, help="Turns for each contender and concurrency.")
def main(seconds: float, rounds: int) -> None:
    """Compare SQS consumers with the ideal throughput, at concurrency 10, 100 and 1,000."""
    with plain_errors():
        run(seconds, rounds)


if __name__ == "__main__":
    main()
