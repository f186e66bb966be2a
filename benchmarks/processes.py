"""What a second worker process gains: `python -m benchmarks.processes --help`.

A turn is timed from when the messages arrive until the server has seen each of them deleted. The
workers have started before that. The consumer and the server share the workers' cores.
"""

import statistics

import click

from .consume import COUNT, STALL_TIMEOUT, plain_errors, show, wait_until_deleted
from .control import run_sqs_server
from .harness import Program, markdown_table, run_child, spread, take_turns, verdict
from .workload import Workload

PROGRAM = Program("benchmarks.contenders.processes_ours")
ONE, TWO = "One worker", "Two workers"
WORKERS = {"Two threads": 0, ONE: 1, TWO: 2}
MESSAGES = 40
STEPS = 500_000
TARGET = 1.7


def measure(workers: int, messages: int, steps: int) -> float:
    """Return the messages that are handled in a second."""
    with (
        run_sqs_server() as server,
        run_child(PROGRAM, str(workers), str(steps), environment=server.environment) as child,
    ):
        server.load(messages, body_size=Workload.body_size)
        return messages / wait_until_deleted(server, child, STALL_TIMEOUT).seconds


def run(messages: int, rounds: int, steps: int = STEPS) -> None:
    results = take_turns(
        list(WORKERS), lambda name: measure(WORKERS[name], messages, steps), rounds=rounds
    )
    # The turns of a round are close in time, so drift cancels in their ratio.
    ratios = {
        name: [rate / base for rate, base in zip(rates, results[ONE], strict=True)]
        for name, rates in results.items()
    }
    rows = [
        {
            "Handler runs in": name,
            "Messages/s": spread(rates, ",.1f"),
            "Ratio to one worker": spread(ratios[name], ".2f"),
        }
        for name, rates in results.items()
    ]
    gain = verdict("Two workers over one", statistics.median(ratios[TWO]), at_least=TARGET)
    show(
        f"CPU-bound handlers: {messages:,} messages, each {steps:,} steps of a Python loop. "
        f"Median and range; rounds: {rounds}.",
        markdown_table(rows),
        [gain] if steps == STEPS else [],
    )


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=COUNT, default=MESSAGES, help="Messages in each turn.")
@click.option("--steps", type=click.IntRange(0), default=STEPS, help="The work of each message.")
@click.option("--rounds", type=COUNT, default=3, help="Turns for each contender.")
def main(messages: int, steps: int, rounds: int) -> None:
    """Compare threads, one worker process and two, on a handler that holds the GIL."""
    with plain_errors():
        run(messages, rounds, steps)


if __name__ == "__main__":
    main()
