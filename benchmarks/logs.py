"""What it costs to ship a log line: `python -m benchmarks.logs --help`.

Every turn has a fresh server and a fresh contender. CPU time counts from the moment the handler is
ready until the server has every line. Both libraries are flushed at the same points, often enough
that no buffer overflows. In an outage only PutLogEvents fails, and nothing is flushed.
"""

import statistics
from dataclasses import dataclass

import click

from .control import run_sqs_server
from .harness import (
    BenchmarkError,
    Program,
    Usage,
    markdown_table,
    run_child,
    spread,
    take_turns,
    verdict,
)
from .log_sink import OUTAGES
from .log_workload import LINE_SIZE, LogWorkload

OURS = "trioruntime"
PEER = "watchtower"
FLOOR = "logging"
CONTENDERS = {
    OURS: Program("benchmarks.contenders.logs_ours"),
    PEER: Program("benchmarks.contenders.logs_watchtower", peer=True),
    FLOOR: Program("benchmarks.contenders.logs_floor"),
}

CPU_RATIO_TARGET = 1 / 2


@dataclass(frozen=True)
class Result:
    usage: Usage
    puts: int
    dropped: int | None  # By the contender's own count, if it keeps one.


def measure(name: str, workload: LogWorkload) -> Result:
    with run_sqs_server() as server:
        if workload.outage:
            server.start_log_outage(workload.outage)
        with run_child(
            CONTENDERS[name], workload.to_argument(), environment=server.environment
        ) as contender:
            while not (report := contender.read())["done"]:
                pass
            counts = server.log_counts()
            result = Result(contender.usage(), counts.puts, report.get("dropped"))

    ships = name != FLOOR and not workload.outage
    if ships and (result.dropped or not counts.lines == counts.distinct == workload.lines):
        raise BenchmarkError(
            f"{name} logged {workload.lines:,} lines and admits to dropping {result.dropped or 0:,}"
            f"; the server got {counts.lines:,}, of which {counts.distinct:,} were distinct"
        )
    return result


def run(names: tuple[str, ...], workload: LogWorkload, rounds: int) -> dict[str, list[Result]]:
    return take_turns(names, lambda name: measure(name, workload), rounds=rounds)


def compare_cpu(names: tuple[str, ...], lines: int, rounds: int) -> None:
    results = run(names, LogWorkload(lines=lines), rounds)
    cpu = {name: statistics.median(turn.usage.cpu for turn in results[name]) for name in names}
    rows = [
        {
            "Contender": name,
            "CPU µs/line": spread((turn.usage.cpu / lines * 1e6 for turn in turns), ".2f"),
            f"Ratio to {PEER}": f"{cpu[name] / cpu[PEER]:.2f}" if PEER in cpu else "",
            "Puts": spread(turn.puts for turn in turns),
        }
        for name, turns in results.items()
    ]
    print(f"{lines:,} lines of {LINE_SIZE} bytes. Median and range; rounds: {rounds}.\n")
    print(f"{markdown_table(rows)}\n")
    if OURS in cpu and PEER in cpu:
        ratio = cpu[OURS] / cpu[PEER]
        print(f"- {verdict(f'CPU as a share of {PEER}', ratio, at_most=CPU_RATIO_TARGET)}\n")


def compare_memory(names: tuple[str, ...], lines: int, outage: str, rounds: int) -> None:
    results = {
        n: run(names, LogWorkload(lines=n, outage=outage), rounds) for n in (lines, 10 * lines)
    }
    rows = [
        {
            "Contender": name,
            "Lines": f"{n:,}",
            "Peak RSS MiB": spread((turn.usage.peak_rss / 2**20 for turn in by_name[name]), ".1f"),
            "Puts tried": spread(turn.puts for turn in by_name[name]),
            "Counted as dropped": dropped_cell(by_name[name]),
        }
        for name in names
        for n, by_name in results.items()
    ]
    print(f"Outage: {outage}. Median and range; rounds: {rounds}.\n\n{markdown_table(rows)}\n")
    for name in names:
        before, after = (
            statistics.median(turn.usage.peak_rss for turn in by_name[name])
            for by_name in results.values()
        )
        print(f"- {name}: {after / before:.2f} times the memory at ten times the lines")
    if OURS in names and not all(turn.dropped for turn in results[lines][OURS]):
        print(f"- {lines:,} lines did not fill the buffer of {OURS}: raise --outage-lines.")


def dropped_cell(turns: list[Result]) -> str:
    counts = [turn.dropped for turn in turns if turn.dropped is not None]
    return spread(counts) if counts else "no count"


COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--lines", type=COUNT, default=200_000, help="Lines in each turn for CPU.")
@click.option("--outage-lines", type=COUNT, default=150_000, help="Also run at ten times this.")
@click.option("--outage", type=click.Choice(OUTAGES), default="silent", help="How puts fail.")
@click.option("--only", type=click.Choice(["cpu", "memory"]), help="Run one half.")
@click.option("--rounds", type=COUNT, default=3, help="Turns for each contender.")
@click.option(
    "--contender",
    "-c",
    "names",
    type=click.Choice(list(CONTENDERS)),
    multiple=True,
    default=list(CONTENDERS),
    help="Repeat it to choose several.",
)
def main(
    *,
    names: tuple[str, ...],
    lines: int,
    outage_lines: int,
    outage: str,
    only: str | None,
    rounds: int,
) -> None:
    """Run CloudWatch Logs handlers in turns against a loopback server, and compare their costs."""
    try:
        if only != "memory":
            compare_cpu(names, lines, rounds)
        if only != "cpu":
            compare_memory(names, outage_lines, outage, rounds)
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
