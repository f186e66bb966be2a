"""What it costs to serve a request: `python -m benchmarks.serve --help`.

Every round has a fresh process for each server, with one small JSON route. After a warm-up, they
take short turns under a load that comes from this process over loopback.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import click

from . import http_load
from .consume import COUNT, plain_errors, show
from .harness import (
    ROOT,
    BenchmarkError,
    Program,
    build_environment,
    child_environment,
    markdown_table,
    run_child,
    spread,
    take_short_turns,
    verdict,
)

MODULE = "benchmarks.contenders.serve"
PEER = "uvicorn"
OURS = "trioruntime"
CANCELLING = f"{OURS}-cancel"
BRIDGED = f"{OURS}-bridge"
PEERS = (PEER, "granian")
SERVERS = (*PEERS, OURS, CANCELLING, BRIDGED, "floor")

# "waiting" is the Starlette route with a sleep of 1 ms, as a route that calls a database has.
APPS = ("starlette", "fastapi", "waiting")

# All servers run in one environment, so that they run the same versions of the apps.
VENV = ROOT / ".venv-servers"
PINS = ("granian==2.8.10", "uvloop==0.24.0")

# The peer's CPU per request over ours.
TARGETS = {
    OURS: {"starlette": 1.1, "fastapi": 1.1, "waiting": 0.9},
    BRIDGED: dict.fromkeys(APPS, 0.8),
}

# Our CPU per request with `cancel_on_disconnect`, over that without.
MAX_CANCEL_COST = 1.15

REQUESTS = 10_000


@dataclass(frozen=True)
class Load:
    requests: int = REQUESTS
    warm_up: int = 1000
    connections: int = 32


@dataclass(frozen=True)
class Result:
    rate: float  # Requests per second.
    cpu: float  # The server's microseconds per request.
    client_cpu: float  # Likewise. Near the server's, it may be the client that sets the rate.
    p99: float  # The 99th percentile of the requests' latencies, in milliseconds.


class Slice(NamedTuple):
    seconds: float
    cpu: float
    client_cpu: float
    latencies: list[float]


@contextmanager
def serving(
    program: Program, server: str, app: str, load: Load
) -> Iterator[Callable[[int], Slice]]:
    """Start *server* and warm it up. Yield a function that sends it so many requests."""

    def measure(requests: int) -> Slice:
        cpu_before = child.usage().cpu
        started, client_before = time.perf_counter(), time.process_time()
        loop.run(http_load.send(connections, requests))
        elapsed, client_cpu = time.perf_counter() - started, time.process_time() - client_before
        latencies = [each for connection in connections for each in connection.latencies]
        return Slice(elapsed, child.usage().cpu - cpu_before, client_cpu, latencies)

    with (
        run_child(program, server, app, environment=child_environment()) as child,
        asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop,
    ):
        stack = AsyncExitStack()
        try:
            connecting = http_load.connect(int(child.details["port"]), load.connections)
            connections = loop.run(stack.enter_async_context(connecting))
            loop.run(http_load.send(connections, load.warm_up))
            yield measure
        except ConnectionError as error:
            raise BenchmarkError(f"a server's connection failed: {error}") from error
        finally:
            loop.run(stack.aclose())


def add_up(slices: Sequence[Slice]) -> Result:
    latencies = sorted(each for part in slices for each in part.latencies)
    scale = 1e6 / len(latencies)
    return Result(
        rate=len(latencies) / sum(part.seconds for part in slices),
        cpu=sum(part.cpu for part in slices) * scale,
        client_cpu=sum(part.client_cpu for part in slices) * scale,
        p99=latencies[len(latencies) * 99 // 100] * 1000,
    )


def choose_program(servers: Sequence[str]) -> Program:
    if set(servers).isdisjoint(PEERS):
        return Program(MODULE)
    packages = [".[http,asyncio]", "fastapi", "uvicorn", *PINS]
    built_from = "\n".join([sys.version, *packages, (ROOT / "constraints.txt").read_text()])
    arguments = ["--constraint", "constraints.txt", "--editable", *packages]
    return Program(MODULE, python=build_environment(VENV, sys.executable, arguments, built_from))


def verdicts(app: str, cpu: Mapping[str, float]) -> Iterator[str]:
    for server, targets in TARGETS.items():
        if PEER in cpu and server in cpu:
            what = f"{PEER}'s CPU over {server}'s, {app}"
            yield verdict(what, cpu[PEER] / cpu[server], at_least=targets[app])
    if OURS in cpu and CANCELLING in cpu:
        what = f"{CANCELLING}'s CPU over {OURS}'s, {app}"
        yield verdict(what, cpu[CANCELLING] / cpu[OURS], at_most=MAX_CANCEL_COST)


def run(servers: Sequence[str], apps: Sequence[str], load: Load, rounds: int) -> None:
    program = choose_program(servers)
    rows = []
    notes: list[str] = []
    for app in apps:
        start = partial(serving, program, app=app, load=load)
        sliced = take_short_turns(servers, start, size=load.requests, rounds=rounds)
        results = {server: [add_up(each) for each in turns] for server, turns in sliced.items()}
        # These are rounded as they are printed, so that each ratio agrees with its two figures.
        cpu = {
            server: round(statistics.median(turn.cpu for turn in turns), 1)
            for server, turns in results.items()
        }
        for server, turns in results.items():
            row = {
                "App": app,
                "Server": server,
                "CPU µs/request": spread((turn.cpu for turn in turns), ",.1f"),
                "p99 ms": spread((turn.p99 for turn in turns), ".1f"),
                "Requests/s": spread(turn.rate for turn in turns),
                "Client CPU µs/request": spread(turn.client_cpu for turn in turns),
            }
            if PEER in results:
                ratios = [a.cpu / b.cpu for a, b in zip(results[PEER], turns, strict=True)]
                row["Ratio"] = f"{cpu[PEER] / cpu[server]:.2f}"
                row["Ratios of the rounds"] = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append(row)
        notes += verdicts(app, cpu)
    title = (
        f"Serving {load.requests:,} requests on {load.connections:,} connections. "
        f"Median and range; rounds: {rounds}."
    )
    show(title, markdown_table(rows), notes)


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=COUNT, default=REQUESTS, help="Measured requests in each round.")
@click.option("--warm-up", type=COUNT, default=Load.warm_up, help="Requests before those.")
@click.option(
    "--connections", type=COUNT, default=Load.connections, help="Each has one request in flight."
)
@click.option("--rounds", type=COUNT, default=7, help="Rounds for each app.")
@click.option(
    "--contender",
    "-c",
    "servers",
    type=click.Choice(SERVERS),
    multiple=True,
    default=SERVERS,
    help="Repeat it to choose several.",
)
@click.option(
    "--app", "apps", type=click.Choice(APPS), multiple=True, default=APPS, help="Likewise."
)
def main(servers: tuple[str, ...], apps: tuple[str, ...], rounds: int, **load: int) -> None:
    """Run HTTP servers in turns on loopback, and compare the CPU that a request costs."""
    with plain_errors():
        run(servers, apps, Load(**load), rounds)


if __name__ == "__main__":
    main()
