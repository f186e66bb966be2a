"""Restart, kill and cut off real workers, and count what happens to their messages.

The contenders run side by side, each with a server and a fleet of its own. Workers mostly sleep
once they have started, and only one is starting at any time, so that a core stays free.
"""

import itertools
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import click
import trio

from trioruntime.local import Fault, LocalAws, LocalQueue
from trioruntime.local._sqs.ordering import State, StoredMessage

from . import chaos_hangs
from .chaos_contenders import CONTENDERS, Contender
from .chaos_fleet import GRACE, GRACE_VARIABLE, MARGIN, Slot
from .chaos_job import HANDLER_TIME, JOURNAL, QUEUE
from .harness import BenchmarkError, child_environment, markdown_table

WORKERS = 3
RATE = 15  # Messages a second: half of the fleet's capacity, which two workers can carry.
VISIBILITY = 6
SETTLE = 0.5
DRAIN_TIMEOUT = 30
KILLS = 8
FAULTS = [
    Fault.refuse(),
    Fault.lose_reply(),
    Fault.hang(),
    Fault.error("InternalError", status=500),
]
FAULTY_OPERATIONS = [
    "ReceiveMessage",
    "DeleteMessage",
    "DeleteMessageBatch",
    "ChangeMessageVisibilityBatch",
]

Phase = Callable[[LocalAws, Sequence[Slot]], Awaitable[list[float]]]


def watch_expiries(queue: LocalQueue) -> set[str]:
    """Return a set that collects the id of each message whose visibility runs out.

    It watches the server's store, since no client sees what a dead poll took. A release also ends
    a visibility, but one of zero seconds, and is not counted.
    """
    expired: set[str] = set()
    waits: dict[str, bool] = {}
    move = queue._store._move

    def watched(message: StoredMessage, state: State, *, until: float | None = None) -> None:
        if state is State.VISIBLE and waits.get(message.id):
            expired.add(message.id)
        waits[message.id] = until is not None and until > queue._account.clock.now()
        move(message, state, until=until)

    queue._store._move = watched
    return expired


async def rolling_restarts(restarts: int, local: LocalAws, slots: Sequence[Slot]) -> list[float]:
    stops = []
    for slot in itertools.islice(itertools.cycle(slots), restarts):
        await trio.sleep(SETTLE)
        stops.append(await slot.terminate())
        await slot.ready()
    return stops


async def kills_and_faults(kills: int, local: LocalAws, slots: Sequence[Slot]) -> list[float]:
    """Follow each fault with a SIGKILL. Then stop every worker with SIGTERM, amid more faults."""
    stops = []

    async def stop(slot: Slot) -> None:
        stops.append(await slot.terminate())

    for turn in range(kills):
        for operation in FAULTY_OPERATIONS:
            local.inject(operation, FAULTS[turn % len(FAULTS)])
        await trio.sleep(2 * SETTLE)
        await slots[turn % WORKERS].kill()
        await slots[turn % WORKERS].ready()
    for operation, fault in itertools.product(FAULTY_OPERATIONS, FAULTS):
        local.inject(operation, fault)
    await trio.sleep(2 * SETTLE)
    async with trio.open_nursery() as nursery:
        for slot in slots:
            nursery.start_soon(stop, slot)
    local.clear_faults()
    return stops


async def feed(queue: LocalQueue, contender: Contender, sent: set[int]) -> None:
    for number in itertools.count():
        queue.send(contender.body(number))
        sent.add(number)
        await trio.sleep(1 / RATE)


async def measure(
    contender: Contender, command: Sequence[str], phase: Phase, directory: Path, starting: trio.Lock
) -> dict[str, str]:
    """Run *phase* on a queue and a fleet of its own, and let the fleet drain the queue."""
    local = LocalAws()
    local.polls_outlive_clients = True
    queue = local.create_queue(QUEUE, visibility_timeout=VISIBILITY)
    expired = watch_expiries(queue)
    sent: set[int] = set()
    journal = directory / "journal"
    journal.touch()
    async with local.serving() as url, trio.open_nursery() as fleet:
        environment = {**child_environment(url), JOURNAL: str(journal), GRACE_VARIABLE: str(GRACE)}
        slots = [Slot(command, environment, directory / "log", starting) for _ in range(WORKERS)]
        for slot in slots:
            fleet.start_soon(slot.keep_filled)
        for slot in slots:
            await slot.ready()
        async with trio.open_nursery() as stream:
            stream.start_soon(feed, queue, contender, sent)
            stops = await phase(local, slots)
            stream.cancel_scope.cancel()
        for slot in slots:
            await slot.ready()
        with trio.move_on_after(DRAIN_TIMEOUT):
            await queue.wait_for(visible=0, hidden=0, timeout=2 * DRAIN_TIMEOUT)
        await trio.sleep(HANDLER_TIME + SETTLE)  # A handler may still be running a repeat.
        fleet.cancel_scope.cancel()

    entries = [line.split() for line in journal.read_text().splitlines()]
    finished = Counter(int(number) for what, number in entries if what == "done")
    # A job is known by its body, since Celery gives a message back by sending a copy.
    queued = {contender.number(message.body) for message in queue.messages()}
    counts = {
        "Sent": len(sent),
        "Lost": len(sent - queued - finished.keys()),
        "Repeated": sum(times > 1 for times in finished.values()),
        "Cut short": sum(what == "begun" for what, _ in entries) - finished.total(),
        "Left hidden": len(expired),
        "Undrained": len(queued),
        "Crashes": sum(slot.crashes for slot in slots),
    }
    return {
        **{heading: f"{count:,}" for heading, count in counts.items()},
        "Median stop, s": f"{statistics.median(stops):.2f}",
        "Worst stop, s": f"{max(stops):.2f}" if max(stops) < GRACE else f"{GRACE} (killed)",
    }


async def compare(commands: dict[str, list[str]], phases: dict[str, Phase]) -> list[dict[str, str]]:
    rows, starting = {}, trio.Lock()

    async def run_phases(name: str) -> None:
        for title, phase in phases.items():
            with tempfile.TemporaryDirectory() as directory:
                figures = await measure(
                    CONTENDERS[name], commands[name], phase, Path(directory), starting
                )
            rows[title, name] = {"Phase": title, "Contender": name, **figures}
            print(*rows[title, name].values(), sep=" | ", file=sys.stderr)

    async with trio.open_nursery() as nursery:
        for name in commands:
            nursery.start_soon(run_phases, name)
    return [rows[key] for key in itertools.product(phases, commands)]


@click.command(context_settings={"show_default": True})
@click.option("--restarts", type=click.IntRange(min=1), default=30, help="SIGTERM restarts.")
@click.option("--kills", type=click.IntRange(min=1), default=KILLS, help="SIGKILLs, amid faults.")
@click.option(
    "--contender",
    "-c",
    "names",
    type=click.Choice(list(CONTENDERS)),
    multiple=True,
    default=list(CONTENDERS),
    help="Repeat it to choose several.",
)
def main(restarts: int, kills: int, names: tuple[str, ...]) -> None:
    """Put SQS workers through restarts, kills and network faults on a loopback server."""
    phases: dict[str, Phase] = {
        f"{restarts} SIGTERMs": partial(rolling_restarts, restarts),
        f"{kills} SIGKILLs, faults": partial(kills_and_faults, kills),
    }
    try:
        # An install would block the servers if it came later.
        commands = {name: CONTENDERS[name].command() for name in names}
        rows = trio.run(compare, commands, phases)
        hangs = trio.run(chaos_hangs.measure) if "trioruntime" in names else []
    except* BenchmarkError as failure:
        while isinstance(failure, ExceptionGroup):
            failure = failure.exceptions[0]
        raise click.ClickException(str(failure)) from failure

    print(
        f"{WORKERS} workers, {RATE} messages a second, {HANDLER_TIME * 1000:g} ms handlers, "
        f"{VISIBILITY} s of visibility, {GRACE} s of grace.\n\n{markdown_table(rows)}\n\n"
        "- Lost: deleted but never finished. Repeated: finished more than once.\n"
        "- Cut short: handlers that began and did not finish.\n"
        "- Left hidden: came back only when its visibility ran out, as the server saw it.\n"
        f"- Undrained: still queued {DRAIN_TIMEOUT} s after the phase. Crashes: unasked exits.\n"
        f"- The second phase's stops are {WORKERS} SIGTERMs at its end, amid faults."
    )
    if hangs:
        print(f"\n{chaos_hangs.describe(hangs)}")
    ours = [row for row in rows if row["Contender"] == "trioruntime"]
    if any(row["Lost"] != "0" for row in ours):
        raise click.ClickException("trioruntime lost messages")
    controls = [row for row in rows if row["Contender"] == "control: acks first"]
    if controls and all(row["Lost"] == "0" for row in controls):
        raise click.ClickException("the control lost nothing, so a loss might not have been seen")
    worst_stops = [float(row["Worst stop, s"].split()[0]) for row in ours]
    if any(stop > GRACE - MARGIN for stop in worst_stops) or any(stop.late for stop in hangs):
        raise click.ClickException(f"trioruntime did not end {MARGIN} s before its grace period")


if __name__ == "__main__":
    main()
