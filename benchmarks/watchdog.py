"""What the watchdog costs a busy consumer: `python -m benchmarks.watchdog`.

Runs with and without it differ by far less than their noise, so its own CPU time is measured.
"""

import os
import signal
import statistics
import time

import trio

from .consume import STALL_TIMEOUT, plain_errors, show, wait_until_deleted
from .control import run_sqs_server
from .harness import Program, run_child, spread, verdict
from .workload import Workload

PROGRAM = Program("benchmarks.contenders.watchdog_ours")
MESSAGES = 100_000
CALLBACKS = 1000
TARGET_PERCENT = 1.0


async def callback_cpu() -> float:
    """Return the CPU seconds of Trio's thread for one callback, with waking and a task's turn."""
    token = trio.lowlevel.current_trio_token()
    began = time.thread_time()
    for _ in range(CALLBACKS):
        called = trio.Event()
        token.run_sync_soon(called.set, idempotent=True)
        await called.wait()
    return (time.thread_time() - began) / CALLBACKS


def measure(workload: Workload) -> float:
    """Return the watchdog's CPU time as a percentage of the process's."""
    with (
        run_sqs_server(latency=workload.latency, tls=workload.tls) as server,
        run_child(PROGRAM, workload.to_argument(), environment=server.environment) as child,
    ):
        server.load(workload.messages, body_size=workload.body_size)
        wait_until_deleted(server, child, STALL_TIMEOUT)
        os.kill(int(child.details["pid"]), signal.SIGUSR2)
        totals: dict[str, float] = child.read()
        process_cpu = child.usage().cpu
    return 100 * (totals["thread_cpu"] + totals["checks"] * trio.run(callback_cpu)) / process_cpu


def run(workload: Workload, rounds: int) -> None:
    shares = [measure(workload) for _ in range(rounds)]
    what = "The watchdog's share of the CPU time, in percent"
    show(
        f"The watchdog, while consuming {workload}. Median and range; rounds: {rounds}.",
        f"{what}: {spread(shares, '.3f')}",
        [verdict(what, statistics.median(shares), at_most=TARGET_PERCENT)],
    )


if __name__ == "__main__":
    with plain_errors():
        run(Workload(messages=MESSAGES), rounds=3)
