"""What each kind of handler costs, beside fanferro: `python -m benchmarks.handlers --help`.

The workload is that of `consume.py`, in short turns. fanferro needs Python 3.12 or later, so both
sides run in one environment of their own, on the first such interpreter that is found. The ratio is
that of the two medians. The p99 is from a message's receive to its delete, as the server sees it.
The floor is a bare Trio loop, and its ratio is also the peer's CPU over its own.
"""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from .consume import COUNT, OURS, SECONDS, STALL_TIMEOUT, plain_errors, show, wait_until_deleted
from .control import run_sqs_server
from .harness import (
    ROOT,
    BenchmarkError,
    Program,
    build_environment,
    markdown_table,
    run_child,
    spread,
    take_short_turns,
    verdict,
)
from .workload import Workload

PEER = "fanferro"
FLOOR = "floor"
MODULES = {
    OURS: "benchmarks.contenders.ours",
    PEER: "benchmarks.contenders.fanferro_uvloop",
    FLOOR: "benchmarks.contenders.floor_handlers",
}
PINS = ("fanferro==0.5.0", "uvloop==0.24.0")
VENV = ROOT / ".venv-handlers"
INTERPRETERS = (sys.executable, "python3.14", "python3.13", "python3.12")
PRINT_VERSION = (
    "import platform, sys; print(platform.python_version()); sys.exit(sys.version_info < (3, 12))"
)
SKIPPED = f"{PEER} was skipped: it needs Python 3.12 or later. Put one on PATH, or give --python."

# The peer's CPU per message over ours, for each kind of handler.
TARGETS = {"trio": 1.8, "asyncio": 1.4, "def": 2.0}


def find_interpreter(candidates: Sequence[str]) -> tuple[str, str] | None:
    """Return the path and version of the first of *candidates* that can run the peer."""
    for path in filter(None, map(shutil.which, candidates)):
        check = subprocess.run([path, "-c", PRINT_VERSION], capture_output=True, text=True)
        if check.returncode == 0:
            return path, check.stdout.strip()
    return None


def shared_python(base: str, version: str) -> Path:
    """Return the interpreter of an environment that holds both this checkout and the peer."""
    arguments = ["--constraint", "constraints.txt", "--editable", ".", *PINS]
    built_from = "\n".join([version, *PINS, (ROOT / "constraints.txt").read_text()])
    return build_environment(VENV, base, arguments, built_from)


class Result(NamedTuple):
    """One round. The CPU seconds are per message."""

    cpu: float
    throughput: float
    p99: float


class Slice(NamedTuple):
    cpu: float
    seconds: float
    p99_so_far: float


@contextmanager
def consuming(program: Program, workload: Workload) -> Iterator[Callable[[int], Slice]]:
    """Start *program* and a server for it. Yield a function that gives it so many messages."""

    def measure(messages: int) -> Slice:
        cpu_before = child.usage().cpu
        server.load(messages, body_size=workload.body_size)
        counts = wait_until_deleted(server, child, STALL_TIMEOUT + workload.handler_time)
        return Slice(child.usage().cpu - cpu_before, counts.seconds, server.hold_time_p99())

    with (
        run_sqs_server() as server,
        run_child(program, workload.to_argument(), environment=server.environment) as child,
    ):
        yield measure


def compare(
    programs: dict[str, Program], workload: Workload, rounds: int
) -> dict[str, list[Result]]:
    def add_up(slices: list[Slice]) -> Result:
        cpu, seconds = sum(each.cpu for each in slices), sum(each.seconds for each in slices)
        return Result(cpu / workload.messages, workload.messages / seconds, slices[-1].p99_so_far)

    sliced = take_short_turns(
        list(programs),
        lambda name: consuming(programs[name], workload),
        size=workload.messages,
        rounds=rounds,
    )
    return {name: [add_up(each) for each in turns] for name, turns in sliced.items()}


def median_cpu(turns: Sequence[Result]) -> float:
    return statistics.median(turn.cpu for turn in turns)


def run(kinds: Sequence[str], workload: Workload, rounds: int, python: str | None = None) -> None:
    if found := find_interpreter([python] if python else INTERPRETERS):
        shared, version = shared_python(*found), found[1]
        programs = {name: Program(module, python=shared) for name, module in MODULES.items()}
        notes = []
    elif python:
        raise BenchmarkError(f"{python} is not Python 3.12 or later, which {PEER} needs")
    else:
        programs = {name: Program(MODULES[name]) for name in (OURS, FLOOR)}
        version = sys.version.split()[0]
        notes = [SKIPPED]

    rows = []
    for kind in kinds:
        results = compare(programs, replace(workload, handler=kind), rounds)
        row = {"Handler": kind}
        for name, turns in results.items():
            row[f"{name} µs/message"] = spread((turn.cpu * 1e6 for turn in turns), ".1f")
            row[f"{name} messages/s"] = f"{statistics.median(t.throughput for t in turns):,.0f}"
            row[f"{name} p99 ms"] = spread((turn.p99 * 1e3 for turn in turns), ".1f")
        if PEER in results:
            ratio = median_cpu(results[PEER]) / median_cpu(results[OURS])
            row["Ratio"] = f"{ratio:.2f}"
            pairs = zip(results[PEER], results[OURS], strict=True)
            row["Ratio in each round"] = spread((peer.cpu / own.cpu for peer, own in pairs), ".2f")
            row["Floor's ratio"] = f"{median_cpu(results[PEER]) / median_cpu(results[FLOOR]):.2f}"
            if workload == Workload(messages=workload.messages):
                what = f"{PEER}'s CPU over ours, {kind} handler"
                notes.append(verdict(what, ratio, at_least=TARGETS[kind]))
        rows.append(row)
    title = f"Handlers on Python {version}: {workload}. Median and range; rounds: {rounds}."
    show(title, markdown_table(rows), notes)


@click.command(context_settings={"show_default": True})
@click.option(
    "--kind",
    "-k",
    "kinds",
    type=click.Choice(list(TARGETS)),
    multiple=True,
    default=list(TARGETS),
    help="Repeat it to choose several.",
)
@click.option("--messages", type=COUNT, default=Workload.messages, help="Messages in each round.")
@click.option("--concurrency", type=COUNT, default=Workload.concurrency, help="Handlers at once.")
@click.option("--handler-time", type=SECONDS, default=0.0, help="Seconds each handler sleeps.")
@click.option("--rounds", type=COUNT, default=5, help="Rounds for each kind.")
@click.option("--python", help="The interpreter for both sides. By default, one is found on PATH.")
def main(kinds: tuple[str, ...], rounds: int, python: str | None, **settings: Any) -> None:
    """Compare the CPU that a message costs with Trio, asyncio and `def` handlers."""
    with plain_errors():
        run(kinds, Workload(**settings), rounds, python)


if __name__ == "__main__":
    main()
