"""The part of the chaos benchmark that times stops in which things hang."""

import itertools
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import trio

from trioruntime.local import Fault, LocalAws

from .chaos_fleet import GRACE_VARIABLE, MARGIN, Slot
from .chaos_job import QUEUE
from .contenders.chaos_hung import HANGS
from .harness import child_environment, markdown_table

SHORT_GRACE = 5
PROGRAM = str(Path(sys.executable).with_name("trioruntime"))
COMMAND = [PROGRAM, "run", "benchmarks.contenders.chaos_hung:create_app"]


@dataclass(frozen=True)
class Stop:
    hang: str
    aws_answers: bool
    seconds: float
    status: int | None
    released: bool

    @property
    def late(self) -> bool:
        return self.seconds > SHORT_GRACE - MARGIN


async def measure() -> list[Stop]:
    """Stop one worker for each kind of hang, with an AWS that answers and with a silent one."""
    with tempfile.TemporaryDirectory() as directory:
        return [
            await stop_one(hang, aws_answers, Path(directory) / "log")
            for hang, aws_answers in itertools.product(HANGS, [True, False])
        ]


async def stop_one(hang: str, aws_answers: bool, log: Path) -> Stop:
    local = LocalAws()
    queue = local.create_queue(QUEUE)
    queue.send(hang)
    async with local.serving() as url, trio.open_nursery() as nursery:
        slot = Slot(COMMAND, {**child_environment(url), GRACE_VARIABLE: str(SHORT_GRACE)}, log)
        nursery.start_soon(slot.keep_filled)
        await slot.ready()
        if not aws_answers:
            local.inject("*", Fault.hang(), times=None)
        seconds = await slot.terminate(SHORT_GRACE)
        released = queue.statistics().hidden == 0
        nursery.cancel_scope.cancel()
    return Stop(hang, aws_answers, seconds, slot.last_status, released)


def describe(stops: Sequence[Stop]) -> str:
    rows = [
        {
            "What hangs": stop.hang,
            "AWS": "answers" if stop.aws_answers else "silent",
            "Stop, s": f"{stop.seconds:.2f}",
            "Exit status": "killed" if stop.status is None else str(stop.status),
            "Message released": "yes" if stop.released else "no",
        }
        for stop in stops
    ]
    title = f"trioruntime with {SHORT_GRACE} s of grace must end within {SHORT_GRACE - MARGIN} s."
    return f"{title}\n\n{markdown_table(rows)}"
