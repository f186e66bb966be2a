"""Measure the memory that a consumer needs for large bodies, at its peak and once idle."""

import os
import signal

import click

from .control import run_sqs_server
from .harness import REPLY_TIMEOUT, Program, markdown_table, run_child
from .workload import Workload

MIB = 2**20
ROUNDS = 5


def measure(workload: Workload) -> dict[str, str]:
    program = Program("benchmarks.contenders.large_bodies_ours")
    with (
        run_sqs_server() as server,
        run_child(program, workload.to_argument(), environment=server.environment) as consumer,
    ):
        pid = int(consumer.details["pid"])
        os.kill(pid, signal.SIGUSR1)
        before = consumer.read()["rss"]
        server.load(workload.messages, body_size=workload.body_size)
        counts = server.counts(wait=REPLY_TIMEOUT / 2)
        if counts.deleted < counts.added:
            raise click.ClickException(f"Only {counts.deleted:,} messages were deleted in time")
        os.kill(pid, signal.SIGUSR1)
        after = consumer.read()
    peak = after["peak"] - before
    return {
        "Concurrency": str(workload.concurrency),
        "Handler, s": f"{workload.handler_time:g}",
        "Peak growth, MiB": f"{peak / MIB:.0f}",
        "Times concurrency x size": f"{peak / workload.concurrency / workload.body_size:.1f}",
        "Bodies held when idle": str(after["held"]),
    }


@click.command()
def main() -> None:
    """Put bodies of 1 MiB through a consumer that decodes them. Linux only."""
    workloads = [
        Workload(messages=ROUNDS * each, body_size=MIB, concurrency=each, handler_time=seconds)
        for each in (10, 100)
        for seconds in (0, 0.2)
    ]
    click.echo(markdown_table([measure(workload) for workload in workloads]))


if __name__ == "__main__":
    main()
