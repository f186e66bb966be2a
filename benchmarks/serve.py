"""What it costs to serve a request: `python -m benchmarks.serve --help`.

Every turn has a fresh server process with the same small Starlette JSON route. The load comes from
this process over loopback. Time and CPU count from the end of the warm-up until the last reply.
"""

import asyncio
import statistics
import time
from dataclasses import dataclass

import click

from . import http_load
from .harness import (
    BenchmarkError,
    Child,
    Program,
    child_environment,
    markdown_table,
    run_child,
    spread,
    take_turns,
    verdict,
)

SERVER = Program("benchmarks.contenders.serve")
PEER = "anycorn"
OURS = "trioruntime"
CANCELLING = {PEER: f"{PEER}-cancel", OURS: f"{OURS}-cancel"}
CONTENDERS = {
    PEER: (PEER, "plain"),
    OURS: (OURS, "plain"),
    CANCELLING[OURS]: (OURS, "cancel"),
    CANCELLING[PEER]: (PEER, "cancel"),
}

RATE_RATIO_TARGET = 0.85


@dataclass(frozen=True)
class Load:
    requests: int
    warm_up: int
    connections: int


@dataclass(frozen=True)
class Result:
    rate: float  # Requests per second.
    cpu: float  # The server's microseconds per request.
    client_cpu: float  # Likewise. Near the server's, it may be the client that sets the rate.


async def drive(server: Child, load: Load) -> Result:
    async with http_load.connect(int(server.details["port"]), load.connections) as connections:
        await http_load.send(connections, load.warm_up)
        cpu_before = server.usage().cpu
        started, client_before = time.perf_counter(), time.process_time()
        await http_load.send(connections, load.requests)
        elapsed, client_cpu = time.perf_counter() - started, time.process_time() - client_before
        cpu = server.usage().cpu - cpu_before
    scale = 1e6 / load.requests
    return Result(load.requests / elapsed, cpu * scale, client_cpu * scale)


def measure(name: str, load: Load) -> Result:
    try:
        with run_child(SERVER, *CONTENDERS[name], environment=child_environment()) as server:
            return asyncio.run(drive(server, load))
    except (BenchmarkError, ConnectionError) as error:
        raise click.ClickException(f"{name}: {error}") from error


def compare(names: tuple[str, ...], load: Load, rounds: int) -> None:
    results = take_turns(names, lambda name: measure(name, load), rounds=rounds)
    rate = {name: statistics.median(turn.rate for turn in results[name]) for name in names}
    cpu = {name: statistics.median(turn.cpu for turn in results[name]) for name in names}
    rows = [
        {
            "Contender": name,
            "Requests/s": spread(turn.rate for turn in turns),
            f"Ratio to {PEER}": f"{rate[name] / rate[PEER]:.2f}" if PEER in rate else "",
            "Server CPU µs/request": spread(turn.cpu for turn in turns),
            "Client CPU µs/request": spread(turn.client_cpu for turn in turns),
        }
        for name, turns in results.items()
    ]
    print(
        f"{load.requests:,} requests on {load.connections:,} connections. "
        f"Median and range; rounds: {rounds}.\n\n{markdown_table(rows)}\n"
    )
    if OURS in rate and PEER in rate:
        what = f"Requests/s of {OURS} as a share of {PEER}'s"
        print(f"- {verdict(what, rate[OURS] / rate[PEER], at_least=RATE_RATIO_TARGET)}")
    for plain, cancelling in CANCELLING.items():
        if plain in rate and cancelling in rate:
            print(
                f"- Cancel on disconnect, on {plain}: {cpu[cancelling] - cpu[plain]:+,.0f} µs of "
                f"CPU per request, {rate[cancelling] / rate[plain] - 1:+.1%} requests/s"
            )


COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=COUNT, default=20_000, help="Measured requests in each turn.")
@click.option("--warm-up", type=COUNT, default=1_000, help="Requests before those.")
@click.option("--connections", type=COUNT, default=32, help="Each has one request in flight.")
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
    *, names: tuple[str, ...], requests: int, warm_up: int, connections: int, rounds: int
) -> None:
    """Run HTTP servers in turns on loopback, with and without cancel on disconnect."""
    compare(names, Load(requests, warm_up, connections), rounds)


if __name__ == "__main__":
    main()
