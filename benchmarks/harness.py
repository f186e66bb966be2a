"""What benchmarks share: environments, measured processes, turns and tables."""

import json
import os
import select
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from math import inf, isfinite
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
PEERS_PINS = ROOT / "benchmarks" / "peers.txt"
PEERS_VENV = ROOT / ".venv-peers"
SLICES = 5
REPLY_TIMEOUT = 60.0


class BenchmarkError(Exception):
    """The run went wrong, so there is no figure to report."""


def child_environment(
    endpoint_url: str = "http://127.0.0.1:9", ca_bundle: Path | None = None
) -> dict[str, str]:
    """Return this process's environment without the user's AWS account, settings or proxies."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("AWS_") and not name.upper().endswith("_PROXY")
    }
    environment.update(
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=endpoint_url,
    )
    if ca_bundle:
        environment["AWS_CA_BUNDLE"] = str(ca_bundle)
    return environment


def peers_python() -> Path:
    """Return the peers' interpreter, building its environment if that is missing or stale."""
    wanted = f"{sys.version}\n{PEERS_PINS.read_text()}"
    return build_environment(PEERS_VENV, sys.executable, ["--requirement", PEERS_PINS], wanted)


def build_environment(
    directory: Path, base: str, pip_arguments: Sequence[str | Path], built_from: str
) -> Path:
    """Return the interpreter of *directory*, which is built anew when *built_from* changes."""
    python = directory / "bin" / "python"
    stamp = directory / "built-from.txt"
    if python.exists() and stamp.exists() and stamp.read_text() == built_from:
        return python

    print(f"Installing the peers in {directory.name}", file=sys.stderr)
    shutil.rmtree(directory, ignore_errors=True)
    install = [python, "-m", "pip", "install", "--quiet", *pip_arguments]
    for command in ([base, "-m", "venv", directory], install):
        step = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if step.returncode:
            raise BenchmarkError(f"Could not build {directory.name}:\n{step.stderr}")
    stamp.write_text(built_from)
    return python


@dataclass(frozen=True)
class Program:
    """A module that calls `meter.ready()`.

    A *peer* runs in the peers' environment, and any other module on *python*.
    """

    module: str
    peer: bool = False
    python: str | Path = sys.executable


@dataclass(frozen=True)
class Usage:
    cpu: float  # Seconds since `meter.ready()`: user and system, over all threads.
    peak_rss: int  # Bytes, over the life of the process.


class Child:
    """A running `Program` that has finished starting up."""

    def __init__(self, program: Program, process: subprocess.Popen[bytes]) -> None:
        self._program = program
        self._process = process
        spawned = time.perf_counter()
        self.details: dict[str, str] = self.read()
        self.start_up = time.perf_counter() - spawned

    def usage(self) -> Usage:
        assert self._process.stdin
        self.check_alive()
        self._process.stdin.write(b"\n")
        return Usage(**self.read())

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise BenchmarkError(f"{self._program.module} exited with status {status}")

    def read(self) -> Any:
        """Wait for the next thing that the program reports."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], REPLY_TIMEOUT)[0]:
            raise BenchmarkError(f"{self._program.module} was silent for {REPLY_TIMEOUT:g} s")
        if not (line := self._process.stdout.readline()):
            raise BenchmarkError(f"{self._program.module} exited early")
        return json.loads(line)


@contextmanager
def run_child(program: Program, *args: str, environment: Mapping[str, str]) -> Iterator[Child]:
    """Start *program* and wait until it is ready. It is killed when the block ends."""
    with subprocess.Popen(
        [peers_python() if program.peer else program.python, "-m", program.module, *args],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:
        try:
            yield Child(program, process)
        finally:
            process.kill()


def take_turns(
    names: Sequence[str], measure: Callable[[str], T], *, rounds: int
) -> dict[str, list[T]]:
    """Measure every name once a round, one at a time.

    Each round starts one name further on, so a machine that drifts favours nobody.
    """
    results: dict[str, list[T]] = {name: [] for name in names}
    for round_ in range(rounds):
        for turn in range(len(names)):
            name = names[(round_ + turn) % len(names)]
            print(f"Round {round_ + 1} of {rounds}: {name}", file=sys.stderr)
            results[name].append(measure(name))
    return results


def take_short_turns(
    names: Sequence[str],
    start: Callable[[str], AbstractContextManager[Callable[[int], T]]],
    *,
    size: int,
    rounds: int,
) -> dict[str, list[list[T]]]:
    """In each round, start every name, and have them take turns at slices of *size* items of work.

    A shared host slows down for seconds at a time. With turns this short, that affects all alike.

    Args:
        start: Starts a contender, and gives the function that measures a slice of so many items.
    """
    slices = [len(range(first, size, SLICES)) for first in range(min(size, SLICES))]
    results: dict[str, list[list[T]]] = {name: [] for name in names}
    for round_ in range(rounds):
        print(f"Round {round_ + 1} of {rounds}", file=sys.stderr)
        with ExitStack() as stack:
            measures = {name: stack.enter_context(start(name)) for name in names}
            for name in names:
                results[name].append([])
            for number, items in enumerate(slices):
                first = (round_ + number) % len(names)
                for name in (*names[first:], *names[:first]):
                    results[name][-1].append(measures[name](items))
    return results


def spread(values: Iterable[float], spec: str = ",.0f") -> str:
    """Format the median and the range, as in `12 (11 to 15)`."""
    ordered = sorted(values)
    low, median, high = (
        format(value, spec) for value in (ordered[0], statistics.median(ordered), ordered[-1])
    )
    return median if low == high else f"{median} ({low} to {high})"


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Lay out *rows*, which map headings to cells, so that they also read well as plain text."""
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    headings = {key: key for key in widths}
    rule = {key: "-" * width for key, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row[key].ljust(width) for key, width in widths.items()) + " |"
        for row in [headings, rule, *rows]
    )


def verdict(what: str, value: float, *, at_least: float = -inf, at_most: float = inf) -> str:
    bounds = {"at least": at_least, "at most": at_most}
    target = " and ".join(f"{side} {n:.3f}" for side, n in bounds.items() if isfinite(n))
    outcome = "met" if at_least <= value <= at_most else "MISSED"
    return f"{what}: {value:.3f}, against a target of {target}: {outcome}"
