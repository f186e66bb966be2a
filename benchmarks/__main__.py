"""The tables of speed, in turn: `python -m benchmarks --help`."""

import math
import statistics
from pathlib import Path

import click

from . import (
    consume,
    handlers,
    idle,
    limits,
    outbox,
    processes,
    publish,
    scale,
    serve,
    watchdog,
    workers,
)
from .chart import bar_chart
from .consume import CONTENDERS, COUNT, OURS, PEER, plain_errors
from .workload import Workload

LARGE_BODY = 256 * 2**10
LARGE_MESSAGES = 1000


def draw(results: dict[str, list[consume.Result]], path: Path) -> None:
    cpu = {
        name: statistics.median(turn.cpu for turn in turns) * 1e6 for name, turns in results.items()
    }
    svg = bar_chart("CPU per message consumed, in µs (less is better)", cpu, highlight=OURS)
    try:
        path.write_text(svg, encoding="utf-8")
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from error


@click.command(context_settings={"show_default": True})
@click.option("--rounds", type=COUNT, default=7, help="Turns for each; scale takes up to 3.")
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the first table's CPU per message here, as SVG.",
)
@click.option(
    "--size",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="The share of each workload to run. Less than 1 only shows that it works.",
)
def main(rounds: int, chart: Path | None, size: float) -> None:
    """Measure consuming, publishing, scaling, idling, HTTP, the outbox and limits on loopback."""
    messages = math.ceil(Workload.messages * size)
    large = Workload(messages=math.ceil(LARGE_MESSAGES * size), body_size=LARGE_BODY)
    with plain_errors():
        results = consume.run(list(CONTENDERS), Workload(messages=messages), rounds)
        if chart:
            draw(results, chart)
        consume.run([OURS, PEER], Workload(messages=messages, tls=True), rounds)
        consume.run([OURS, PEER], large, rounds)
        handlers.run(list(handlers.TARGETS), Workload(messages=messages), rounds)
        processes.run(math.ceil(processes.MESSAGES * size), rounds)
        workers.run(math.ceil(workers.MESSAGES * size), min(rounds, 3))
        watchdog.run(Workload(messages=math.ceil(watchdog.MESSAGES * size)), min(rounds, 3))
        publish.run(Workload(messages=messages), rounds, "sqs")
        publish.run(Workload(messages=messages), rounds, "sns")
        scale.run(scale.SECONDS * size, min(rounds, 3))
        idle.run(math.ceil(idle.MESSAGES * size), idle.SECONDS * size)
        requests = serve.Load(requests=math.ceil(serve.REQUESTS * size))
        serve.run(serve.SERVERS, serve.APPS, requests, rounds)
        outbox.run(
            outbox.PARTS,
            commits=math.ceil(outbox.COMMITS * size),
            rows=math.ceil(outbox.ROWS * size),
            future_rows=math.ceil(outbox.FUTURE_ROWS * size),
            rounds=min(rounds, 3),
        )
        limits.run(list(limits.CASES), math.ceil(limits.MESSAGES * size), min(rounds, 3))


if __name__ == "__main__":
    main()
