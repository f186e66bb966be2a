"""What `trioruntime run --workers 2` gains over one worker: `python -m benchmarks.workers --help`.

A turn is timed from when the messages arrive until the server has seen each of them deleted. The
workers have started before that. The parent and the server share the workers' cores.
"""

import statistics

import click

from .consume import COUNT, STALL_TIMEOUT, plain_errors, show, wait_until_deleted
from .control import run_sqs_server
from .fleet import run_fleet
from .harness import markdown_table, spread, take_turns, verdict
from .workload import Workload

APP = "benchmarks.contenders.workers_ours:create_app"
ONE, TWO = "One worker", "Two workers"
WORKERS = {ONE: 1, TWO: 2}
MESSAGES = 400
STEPS = 100_000
TARGET = 1.7


def measure(workers: int, messages: int, steps: int) -> float:
    """Return the messages that are handled in a second."""
    with run_sqs_server() as server:
        environment = {**server.environment, "BENCHMARK_STEPS": str(steps)}
        with run_fleet(APP, workers, environment=environment) as fleet:
            server.load(messages, body_size=Workload.body_size)
            return messages / wait_until_deleted(server, fleet, STALL_TIMEOUT).seconds


def run(messages: int, rounds: int, steps: int = STEPS) -> None:
    results = take_turns(
        list(WORKERS), lambda name: measure(WORKERS[name], messages, steps), rounds=rounds
    )
    # The turns of a round are close in time, so drift cancels in their ratio.
    ratios = [two / one for one, two in zip(results[ONE], results[TWO], strict=True)]
    rows = [{"Run": name, "Messages/s": spread(rates, ",.1f")} for name, rates in results.items()]
    show(
        f"--workers: {messages:,} messages, each {steps:,} steps of a Python loop in a def "
        f"handler. Median and range; rounds: {rounds}.",
        markdown_table(rows),
        [verdict("Two workers over one", statistics.median(ratios), at_least=TARGET)],
    )


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=COUNT, default=MESSAGES, help="Messages in each turn.")
@click.option("--steps", type=click.IntRange(0), default=STEPS, help="The work of each message.")
@click.option("--rounds", type=COUNT, default=3, help="Turns for each number of workers.")
def main(messages: int, steps: int, rounds: int) -> None:
    """Compare one worker and two, on a handler that holds the GIL."""
    with plain_errors():
        run(messages, rounds, steps)


if __name__ == "__main__":
    main()
