"""What it costs to serve a request: `python -m benchmarks.serve --help`.

Every turn has a fresh server process with one small JSON route. The load comes from
this process over loopback. Time and CPU count from the end of the warm-up until the last reply.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import click

from . import http_load
from .consume import COUNT, plain_errors, show
from .harness import (
    ROOT,
    BenchmarkError,
    Child,
    Program,
    build_environment,
    child_environment,
    markdown_table,
    run_child,
    spread,
    take_turns,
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


async def drive(server: Child, load: Load) -> Result:
    async with http_load.connect(int(server.details["port"]), load.connections) as connections:
        await http_load.send(connections, load.warm_up)
        cpu_before = server.usage().cpu
        started, client_before = time.perf_counter(), time.process_time()
        await http_load.send(connections, load.requests)
        elapsed, client_cpu = time.perf_counter() - started, time.process_time() - client_before
        cpu = server.usage().cpu - cpu_before
    latencies = sorted(each for connection in connections for each in connection.latencies)
    p99 = latencies[len(latencies) * 99 // 100] * 1000
    scale = 1e6 / load.requests
    return Result(load.requests / elapsed, cpu * scale, client_cpu * scale, p99)


def measure(program: Program, server: str, app: str, load: Load) -> Result:
    try:
        with run_child(program, server, app, environment=child_environment()) as child:
            return asyncio.run(drive(child, load))
    except (BenchmarkError, ConnectionError) as error:
        raise click.ClickException(f"{server}: {error}") from error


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
        results = take_turns(servers, partial(measure, program, app=app, load=load), rounds=rounds)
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
@click.option("--requests", type=COUNT, default=REQUESTS, help="Measured requests in each turn.")
@click.option("--warm-up", type=COUNT, default=Load.warm_up, help="Requests before those.")
@click.option(
    "--connections", type=COUNT, default=Load.connections, help="Each has one request in flight."
)
@click.option("--rounds", type=COUNT, default=7, help="Turns for each server and app.")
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
