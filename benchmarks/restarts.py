"""Restart and kill the workers of `trioruntime run --workers 2`, under requests and messages.

Each request sends one message, to the parent's local AWS. A message is lost if its request
succeeded and no handler finishes it. Half of the clients keep their connections open, and none
tries a request again.
"""

import itertools
import os
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import click
import httpx

from .consume import plain_errors
from .fleet import Fleet, run_fleet
from .harness import REPLY_TIMEOUT, child_environment, markdown_table

APP = "benchmarks.contenders.restarts_ours:create_app"
WORKERS = 2
CLIENTS = 4
# The seconds for which a new worker takes in work before the next restart or kill.
SETTLE = 0.5
# The seconds for the last messages, which a killed worker may have left hidden.
DRAIN_TIMEOUT = 30


@dataclass
class Requests:
    accepted: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    accepted: int
    failures: list[str]
    lost: int
    repeated: int


@contextmanager
def requesting(url: str) -> Iterator[Requests]:
    requests, numbers, done = Requests(), itertools.count(), threading.Event()

    def keep_requesting(client_number: int) -> None:
        headers = {"Connection": "close"} if client_number % 2 else {}
        with httpx.Client(headers=headers, trust_env=False, timeout=REPLY_TIMEOUT) as client:
            while not done.is_set():
                name = f"order-{next(numbers)}"
                try:
                    client.post(f"{url}/{name}").raise_for_status()
                    requests.accepted.append(name)
                except httpx.HTTPError as error:
                    requests.failures.append(repr(error))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(keep_requesting, range(CLIENTS))
        try:
            yield requests
        finally:
            done.set()
        list(clients)  # This raises what a client raised.


def restart(fleet: Fleet, turn: int) -> None:
    fleet.process.send_signal(signal.SIGHUP)
    fleet.wait_for("Every worker has been restarted", turn + 1)


def kill(fleet: Fleet, turn: int) -> None:
    pids = fleet.find(rf"worker-{turn % WORKERS + 1}\] The process (\d+) has started")
    os.kill(int(pids[-1]), signal.SIGKILL)
    fleet.wait_for("has started", WORKERS + turn + 1)


def trial(disturb: Callable[[Fleet, int], None], turns: int, *, acks_first: bool = False) -> Result:
    with tempfile.NamedTemporaryFile() as file:
        environment = {**child_environment(), "TRIAL_JOURNAL": file.name}
        if acks_first:
            environment["TRIAL_ACKS_FIRST"] = "1"

        def handled() -> Counter[str]:
            return Counter(Path(file.name).read_text().split())

        with run_fleet(APP, WORKERS, "--local", "--port=0", environment=environment) as fleet:
            with requesting(fleet.wait_for(r"is listening at (\S+)")[0]) as requests:
                for turn in range(turns):
                    time.sleep(SETTLE)
                    disturb(fleet, turn)
            accepted = set(requests.accepted)
            fleet.wait_until(lambda: accepted <= handled().keys(), DRAIN_TIMEOUT)
        counts = handled()
    lost, repeated = len(accepted - counts.keys()), counts.total() - len(counts)
    return Result(len(accepted), requests.failures, lost, repeated)


@click.command(context_settings={"show_default": True})
@click.option("--restarts", type=click.IntRange(1), default=30, help="Each is of both workers.")
@click.option("--kills", type=click.IntRange(1), default=30, help="Each is a SIGKILL of one.")
@click.option("--acks-first", is_flag=True, help="The control, which must lose messages.")
def main(restarts: int, kills: int, acks_first: bool) -> None:
    """Fail if a message is lost, or if a graceful restart fails a request."""
    with plain_errors():
        graceful = trial(restart, restarts, acks_first=acks_first)
        killed = trial(kill, kills, acks_first=acks_first)
    results = {f"{restarts} rolling restarts": graceful, f"{kills} killed workers": killed}
    rows = [
        {
            "Through": name,
            "Messages": f"{result.accepted:,}",
            "Lost": f"{result.lost:,}",
            "Repeated": f"{result.repeated:,}",
            "Failed requests": f"{len(result.failures):,}",
        }
        for name, result in results.items()
    ]
    click.echo(markdown_table(rows))
    if not (graceful.accepted and killed.accepted):
        raise click.ClickException("No request succeeded")
    if graceful.lost or killed.lost:
        raise click.ClickException("Messages were lost")
    if graceful.failures:
        raise click.ClickException(f"A graceful restart failed a request: {graceful.failures[0]}")


if __name__ == "__main__":
    main()
