"""How a consumer does on an idle queue: `python -m benchmarks.idle --help`.

The contenders run side by side, each with a server of its own. First their requests are counted
with both queues empty. A poll can outlast that count, so it counts as the share of its wait that
falls inside. Then they get one message at a time, in turns. A delay runs from the moment that the
server takes the message to the first line of the handler.
"""

import math
import time
from contextlib import ExitStack

import click

from .consume import CONTENDERS, COUNT, OURS, PEER, SOME_SECONDS, plain_errors, show
from .control import SqsServer, run_sqs_server
from .harness import Child, markdown_table, run_child
from .workload import Workload

MESSAGES = 200
SECONDS = 15.0
SETTLING = 1.0  # For the first polls to open.
SPACING = 0.025  # After each message, so that the next finds both contenders idle again.

Contenders = dict[str, tuple[SqsServer, Child]]


def start(stack: ExitStack, name: str, workload: Workload) -> tuple[SqsServer, Child]:
    server = stack.enter_context(run_sqs_server())
    child = run_child(CONTENDERS[name], workload.to_argument(), environment=server.environment)
    return server, stack.enter_context(child)


def requests_per_minute(contenders: Contenders, seconds: float) -> dict[str, float]:
    time.sleep(SETTLING)
    before = {name: server.requests_spent() for name, (server, _) in contenders.items()}
    time.sleep(seconds)
    rates = {}
    for name, (server, child) in contenders.items():
        child.check_alive()
        first, last = before[name], server.requests_spent()
        rates[name] = 60 * (last.requests - first.requests) / (last.at - first.at)
    return rates


def measure_delays(contenders: Contenders, workload: Workload) -> dict[str, list[float]]:
    delays: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(workload.messages):
        for name, (server, child) in contenders.items():
            server.send_stamped(body_size=workload.body_size)
            delays[name].append(child.read()["delay"])
            time.sleep(SPACING)
    return delays


def percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def run(messages: int, seconds: float) -> None:
    workload = Workload(messages=messages, report_delays=True)
    with ExitStack() as stack:
        contenders = {name: start(stack, name, workload) for name in (OURS, PEER)}
        rates = requests_per_minute(contenders, seconds)
        delays = measure_delays(contenders, workload)
    rows = [
        {
            "Contender": name,
            "Delay p50 ms": f"{percentile(delays[name], 50) * 1000:.2f}",
            "Delay p99 ms": f"{percentile(delays[name], 99) * 1000:.2f}",
            "Requests/idle minute": f"{rates[name]:.1f}",
        }
        for name in contenders
    ]
    title = (
        f"An idle queue at concurrency {workload.concurrency:,}: the delay from send to handler "
        f"of {messages:,} spaced messages, and requests scaled from {seconds:g} s."
    )
    show(title, markdown_table(rows))


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=COUNT, default=MESSAGES, help="Messages whose delay is timed.")
@click.option("--idle", type=SOME_SECONDS, default=SECONDS, help="Seconds to count requests for.")
def main(messages: int, idle: float) -> None:
    """Measure how soon idle SQS consumers notice a message, and what their waiting costs."""
    with plain_errors():
        run(messages, idle)


if __name__ == "__main__":
    main()
