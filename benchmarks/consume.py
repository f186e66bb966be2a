"""What it costs to consume a message: `python -m benchmarks.consume --help`.

Every turn has a fresh server and a fresh contender. The contender starts on an empty queue, and its
CPU time counts from the moment it is ready. The messages then arrive all at once, and the count
ends when the server has seen each of them deleted. Requests are all that the server got up to that
moment, those of the start-up included.
"""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import click

from .control import Counts, SqsServer, run_sqs_server
from .harness import (
    BenchmarkError,
    Child,
    Program,
    markdown_table,
    run_child,
    spread,
    take_turns,
    verdict,
)
from .workload import Workload

OURS = "trioruntime"
PEER = "aiobotocore"
CONTENDERS = {
    OURS: Program("benchmarks.contenders.ours"),
    PEER: Program("benchmarks.contenders.aiobotocore_uvloop", peer=True),
    "boto3": Program("benchmarks.contenders.boto3_threads", peer=True),
    "floor": Program("benchmarks.contenders.floor"),
}

CPU_RATIO_TARGET = 1 / 4
TLS_CPU_RATIO_TARGET = 1 / 3
REQUESTS_TARGET = 0.22
STALL_TIMEOUT = 30.0


class Turn(Protocol):
    @property
    def cpu(self) -> float: ...


@dataclass(frozen=True, kw_only=True)
class Result:
    """One turn. CPU seconds and requests are per message, and *p99* is from receive to delete."""

    cpu: float
    server_cpu: float
    requests: float
    throughput: float
    p99: float
    peak_rss: int
    start_up: float


def measure(name: str, workload: Workload) -> Result:
    return measure_program(CONTENDERS[name], workload)


def measure_program(program: Program, workload: Workload) -> Result:
    with (
        run_sqs_server(latency=workload.latency, tls=workload.tls) as server,
        run_child(program, workload.to_argument(), environment=server.environment) as contender,
    ):
        server.load(workload.messages, body_size=workload.body_size)
        cpu_of_loading = server.process.usage().cpu
        patience = STALL_TIMEOUT + workload.handler_time + 2 * workload.latency
        counts = wait_until_deleted(server, contender, patience)
        usage = contender.usage()
        return Result(
            cpu=usage.cpu / workload.messages,
            server_cpu=(server.process.usage().cpu - cpu_of_loading) / workload.messages,
            requests=sum(counts.requests.values()) / workload.messages,
            throughput=workload.messages / counts.seconds,
            p99=server.hold_time_p99(),
            peak_rss=usage.peak_rss,
            start_up=contender.start_up,
        )


def wait_until_deleted(server: SqsServer, contender: Child, patience: float) -> Counts:
    """Wait for the last delete. Fail if the contender dies, or stalls for *patience* seconds."""
    deleted, deadline = 0, time.monotonic() + patience
    while (counts := server.counts(wait=1)).deleted < counts.added:
        contender.check_alive()
        if counts.deleted > deleted:
            deleted, deadline = counts.deleted, time.monotonic() + patience
        elif time.monotonic() > deadline:
            raise BenchmarkError(
                f"Only {deleted:,} of {counts.added:,} messages were deleted, "
                f"and none in the last {patience:g} s; the requests were {counts.requests}"
            )
    return counts


def cpu_ratio(results: Mapping[str, Sequence[Turn]], name: str) -> float:
    own, peer = (statistics.median(turn.cpu for turn in results[key]) for key in (name, PEER))
    return own / peer


def table(results: dict[str, list[Result]]) -> str:
    return markdown_table(
        [
            {
                "Contender": name,
                "CPU µs/message": spread(turn.cpu * 1e6 for turn in turns),
                f"Ratio to {PEER}": f"{cpu_ratio(results, name):.2f}" if PEER in results else "",
                "Requests/message": spread((turn.requests for turn in turns), ".3f"),
                "Messages/s": spread(turn.throughput for turn in turns),
                "Peak RSS MiB": spread(turn.peak_rss / 2**20 for turn in turns),
                "Start-up s": spread((turn.start_up for turn in turns), ".2f"),
                "Server µs/message": spread(turn.server_cpu * 1e6 for turn in turns),
            }
            for name, turns in results.items()
        ]
    )


def verdicts(results: dict[str, list[Result]], workload: Workload) -> list[str]:
    """Judge the figures, if the targets are set for this kind of workload."""
    if OURS not in results or workload != Workload(messages=workload.messages, tls=workload.tls):
        return []
    requests = statistics.median(turn.requests for turn in results[OURS])
    lines = [verdict("Requests per message", requests, at_most=REQUESTS_TARGET)]
    if PEER in results:
        ratio = cpu_ratio(results, OURS)
        target = TLS_CPU_RATIO_TARGET if workload.tls else CPU_RATIO_TARGET
        lines.append(verdict(f"CPU as a share of {PEER}'s", ratio, at_most=target))
    return lines


def show(title: str, figures: str, notes: Sequence[str] = ()) -> None:
    parts = [title, figures, "\n".join(f"- {note}" for note in notes)]
    print(*filter(None, parts), sep="\n\n", end="\n\n", flush=True)


def run(names: Sequence[str], workload: Workload, rounds: int) -> dict[str, list[Result]]:
    """Measure *names* in turns, print their table and return what is behind it."""
    results = take_turns(names, lambda name: measure(name, workload), rounds=rounds)
    title = f"Consuming {workload}. Median and range; rounds: {rounds}."
    show(title, table(results), verdicts(results, workload))
    return results


@contextmanager
def plain_errors() -> Iterator[None]:
    """End a command whose run went wrong with one line, not a traceback."""
    try:
        yield
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from error


COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0)
SOME_SECONDS = click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=COUNT, default=Workload.messages, help="Messages in each turn.")
@click.option(
    "--body-size", type=click.IntRange(64, 2**20), default=Workload.body_size, help="In bytes."
)
@click.option("--concurrency", type=COUNT, default=Workload.concurrency, help="Handlers at once.")
@click.option("--handler-time", type=SECONDS, default=0.0, help="Seconds each handler sleeps.")
@click.option("--latency", type=SECONDS, default=0.0, help="Seconds added to each reply.")
@click.option("--tls", is_flag=True, help="Connect over TLS.")
@click.option("--rounds", type=COUNT, default=5, help="Turns for each contender.")
@click.option(
    "--contender",
    "-c",
    "names",
    type=click.Choice(list(CONTENDERS)),
    multiple=True,
    default=list(CONTENDERS),
    help="Repeat it to choose several.",
)
def main(names: tuple[str, ...], rounds: int, **settings: Any) -> None:
    """Run SQS consumers in turns against a loopback server, and compare what they cost."""
    with plain_errors():
        run(names, Workload(**settings), rounds)


if __name__ == "__main__":
    main()
