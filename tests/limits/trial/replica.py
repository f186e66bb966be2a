"""One replica of the trial. It writes a line to a shared file as each handler begins and ends."""

import json
import os
import time
from dataclasses import dataclass
from types import SimpleNamespace

import trio

from tests.exactly_once.replica import prepare_process
from trioruntime import App
from trioruntime._messaging.limits import PERMIT_LIFE
from trioruntime.db import BlockingDatabase, Database
from trioruntime.limits import Concurrency, Rate, _parked, _round
from trioruntime.sqs import Consumer
from trioruntime.sqs._consumer import holdings

NAME = "trial"


@dataclass(frozen=True, kw_only=True)
class Settings:
    number: int = 1  # The limit for each key or, with `is_rate`, the starts a second in all.
    is_rate: bool = False
    is_shared: bool = True
    life: float = PERMIT_LIFE
    wait_time: int = 1


@dataclass
class Job:
    id: int
    key: str
    seconds: float
    waits_for: str | None = None  # The handler goes on until this file exists.


def shorten_permits(life):
    share = life / PERMIT_LIFE
    _round.PERMIT_LIFE = _parked.PERMIT_LIFE = life
    holdings.TRUSTED_TIME *= share
    holdings.RENEWAL_INTERVAL *= share


def create_app(url, queue, settings, events):
    def record(kind, job):
        # The monotonic clock is the same in every process, and one short append is atomic.
        line = json.dumps([time.monotonic(), kind, os.getpid(), job.key, job.id])
        os.write(events, f"{line}\n".encode())

    async def handle(job: Job):
        record("start", job)
        try:
            await trio.sleep(job.seconds)
            while job.waits_for and not await trio.Path(job.waits_for).exists():
                await trio.sleep(0.1)
        except trio.Cancelled:
            record("cancel", job)
            raise
        record("finish", job)

    db = Database(url) if "asyncpg" in url else BlockingDatabase(url)
    shared = {"db": db, "name": NAME, "create": True} if settings.is_shared else {}
    if settings.is_rate:
        limit = Rate(settings.number, **shared)
    else:
        limit = Concurrency(settings.number, key=lambda message: message.body.key, **shared)
    return App(db, Consumer(queue, handle, limits=[limit], wait_time=settings.wait_time))


def main(environment, log, url, queue, settings, events, started):
    prepare_process(environment, log)
    shorten_permits(settings.life)
    app = create_app(url, queue, settings, os.open(events, os.O_WRONLY | os.O_APPEND))
    status = SimpleNamespace(started=lambda value=None: started.send(None))
    trio.run(lambda: app.serve(task_status=status))
