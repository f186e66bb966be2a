"""What it costs to run an empty Celery task: `python -m benchmarks.celery_tasks --help`.

Celery's client writes the messages. Every turn has a fresh server and a fresh worker, which first
runs some tasks that are not counted. The messages then arrive all at once, and the count ends when
the server has seen each of them deleted. CPU time is that of all the worker's processes. That of
the children is read from /proc, so this needs Linux.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from .consume import COUNT, OURS, STALL_TIMEOUT, plain_errors, show, wait_until_deleted
from .control import SqsServer, run_sqs_server
from .harness import ROOT, Child, Program, markdown_table, run_child, spread, take_turns, verdict

CELERY = Program("benchmarks.contenders.celery_worker")
# Each runs ten tasks at once, which is our default.
CONTENDERS = {
    OURS: (Program("benchmarks.contenders.celery_ours"), []),
    "Celery, prefork": (CELERY, ["--pool=prefork", "--concurrency=10"]),
    "Celery, threads": (CELERY, ["--pool=threads", "--concurrency=10"]),
}
TASKS = 1000
WARM_UP_TASKS = 40
CPU_RATIO_TARGET = 1 / 3


@dataclass(frozen=True, kw_only=True)
class Result:
    """One turn. CPU seconds and calls are for each task."""

    cpu: float
    calls: float


def call(server: SqsServer, operation: str, **request: object) -> Any:
    """Call SQS. This server lets a batch have any size."""
    headers = {"X-Amz-Target": f"AmazonSQS.{operation}"}
    return server.client.post("/", headers=headers, json=request).raise_for_status().json()


def bodies_from_celery(count: int) -> list[str]:
    with run_sqs_server() as server:
        client = [sys.executable, "-m", "benchmarks.contenders.celery_app", str(count)]
        subprocess.run(client, cwd=ROOT, env=server.environment, check=True)
        messages = call(server, "ReceiveMessage", MaxNumberOfMessages=count)["Messages"]
    return [message["Body"] for message in messages]


def cpu_of(worker: Child) -> float:
    """Return the CPU seconds that the worker and its children have used."""
    ticks = 0
    for pid in worker.details.get("children", "").split():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        ticks += int(fields[11]) + int(fields[12])  # User and system time.
    return worker.usage().cpu + ticks / os.sysconf("SC_CLK_TCK")


def run_tasks(server: SqsServer, worker: Child, bodies: Sequence[str]) -> int:
    """Have the worker run *bodies*, and return how many calls it has made since its start."""
    entries = [{"Id": str(n), "MessageBody": body} for n, body in enumerate(bodies)]
    call(server, "SendMessageBatch", Entries=entries)
    requests = wait_until_deleted(server, worker, STALL_TIMEOUT).requests
    return sum(requests.values()) - requests["SendMessageBatch"]


def measure(name: str, bodies: Sequence[str]) -> Result:
    program, arguments = CONTENDERS[name]
    warm_up, counted = bodies[:WARM_UP_TASKS], bodies[WARM_UP_TASKS:]
    with (
        run_sqs_server() as server,
        run_child(program, *arguments, environment=server.environment) as worker,
    ):
        calls_before = run_tasks(server, worker, warm_up)
        cpu_before = cpu_of(worker)
        calls = run_tasks(server, worker, counted) - calls_before
        return Result(
            cpu=(cpu_of(worker) - cpu_before) / len(counted),
            calls=calls / len(counted),
        )


def run(tasks: int, rounds: int) -> None:
    bodies = bodies_from_celery(WARM_UP_TASKS + tasks)
    results = take_turns(list(CONTENDERS), lambda name: measure(name, bodies), rounds=rounds)
    rows = [
        {
            "Worker": name,
            "CPU µs/task": spread(turn.cpu * 1e6 for turn in turns),
            "SQS calls/task": spread((turn.calls for turn in turns), ".2f"),
        }
        for name, turns in results.items()
    ]
    cpu = {name: statistics.median(turn.cpu for turn in turns) for name, turns in results.items()}
    ratio = cpu.pop(OURS) / min(cpu.values())
    show(
        f"Running {tasks:,} empty Celery tasks, ten at once. Median and range; rounds: {rounds}.",
        markdown_table(rows),
        [verdict("CPU as a share of Celery's cheaper pool", ratio, at_most=CPU_RATIO_TARGET)],
    )


@click.command(context_settings={"show_default": True})
@click.option("--tasks", type=COUNT, default=TASKS, help="Tasks in each turn.")
@click.option("--rounds", type=COUNT, default=3, help="Turns for each worker.")
def main(tasks: int, rounds: int) -> None:
    """Run the same empty task on Celery's worker and on CeleryTasks, and compare what it costs."""
    with plain_errors():
        run(tasks, rounds)


if __name__ == "__main__":
    main()
