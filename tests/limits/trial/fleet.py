"""Three replicas with a new database, and the record of their handlers."""

import itertools
import json
import os
import signal
import time
from collections import Counter
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from benchmarks.harness import child_environment
from tests.exactly_once.trial import DRIVERS, PRELOAD, PROCESSES, TIMEOUT, Replica, query, url_of
from tests.limits.helpers import command

from . import replica

PROCESSES.set_forkserver_preload([*PRELOAD, replica.__name__])

_serials = itertools.count()


class Event(NamedTuple):
    """A handler's "start", "finish" or "cancel", or the "death" of its process."""

    at: float
    kind: str
    pid: int
    key: str | None = None
    id: int | None = None


def running_counts(events):
    """Yield each start, with how many handlers of its key then run, itself included."""
    running = Counter()
    for event in sorted(events):
        if event.kind == "death":
            running = Counter({each: n for each, n in running.items() if each[1] != event.pid})
            continue
        running[event.key, event.pid] += 1 if event.kind == "start" else -1
        running = +running
        if event.kind == "start":
            yield event, sum(n for (key, _), n in running.items() if key == event.key)


class Fleet:
    def __init__(self, replicas, url, file):
        self.replicas = replicas
        self._url = url
        self._file = file
        self._events = []
        self._unfinished_line = ""
        self._ids = itertools.count()

    def send(self, queue, key, seconds, **fields):
        """Send a job, and return its ID."""
        job = replica.Job(next(self._ids), key, seconds, **fields)
        queue.send(vars(job))
        return job.id

    def events(self, kind=None, *, after=0):
        *lines, self._unfinished_line = (self._unfinished_line + self._file.read()).split("\n")
        self._events += [Event(*json.loads(line)) for line in lines]
        return [each for each in self._events if kind in (None, each.kind) and each.at > after]

    async def until(self, holds, timeout=TIMEOUT):
        with trio.fail_after(timeout):
            while not holds():
                await trio.sleep(0.1)

    async def start(self):
        async with trio.open_nursery() as nursery:
            for each in self.replicas:
                nursery.start_soon(each.start)

    async def end(self, victim, number):
        """End *victim* by SIGTERM or SIGKILL."""
        pid = victim.pid
        os.kill(pid, number)
        await victim.ends_within(TIMEOUT)
        code = victim.kill()
        assert code == (0 if number == signal.SIGTERM else -number), f"it ended with {code}"
        self._events.append(Event(time.monotonic(), "death", pid))

    async def operate(self, action, *arguments):
        """Run `trioruntime limits`, and return when it began."""
        began = time.monotonic()
        result = await trio.to_thread.run_sync(command, self._url, action, replica.NAME, *arguments)
        assert result.exit_code == 0, result.output
        return began


@asynccontextmanager
async def open_fleet(postgres, directory, local, queues, settings):
    """Start a replica for each of the three *queues*. Their logs and records go to *directory*."""
    name = f"limits_{next(_serials)}"
    query(postgres, "postgres", f"CREATE DATABASE {name}")
    log, events = directory / f"{name}.log", directory / f"{name}.jsonl"
    async with local.serving() as endpoint:
        environment = child_environment(endpoint)
        urls = [url_of(postgres, name, driver) for driver in DRIVERS]
        replicas = [
            Replica(replica.main, environment, log, url, queue.name, settings, events)
            for url, queue in zip(urls, queues, strict=True)
        ]
        with events.open("w+", encoding="utf-8") as file:
            try:
                fleet = Fleet(replicas, urls[-1], file)
                await fleet.start()
                yield fleet
            finally:
                codes = [each.kill() for each in replicas]
    assert set(codes) <= {None, -signal.SIGKILL}, f"a replica ended by itself: {codes}"
