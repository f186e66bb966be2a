"""The parts of the trial. Each has a fleet of its own, and returns what it measured."""

import os
import random
import signal
import time
from typing import NamedTuple

import trio

from tests.exactly_once.trial import TIMEOUT
from tests.limits.helpers import most_in
from trioruntime.local import LocalAws

from .fleet import open_fleet, running_counts
from .replica import PERMIT_LIFE, Settings

LIMIT = 2
RATE = 5
HELD_KEYS = 5
BACKLOG_LIMIT = 8


class Restarts(NamedTuple):
    most_at_once: int
    sent: int
    unfinished: int
    cut_short: int


class Takeover(NamedTuple):
    seconds_after_kill: float
    cancelled_on_waking: int
    finished_on_waking: int


class Starts(NamedTuple):
    most_in_a_second: int
    a_second: float


class Backlog(NamedTuple):
    seconds_after_reading: float  # From the quiet message's receive to its start.
    busy_starts_before: int
    dead_letters: int
    calls_per_message: float


class Commands(NamedTuple):
    seconds: dict[str, float]  # Until the last replica has obeyed.
    starts_while_paused: int
    limit_after_restart: int


async def restarts(postgres, directory, *, rounds, seed=0, **settings):
    """End a replica in each round, by SIGTERM and SIGKILL in turn. Restart PostgreSQL once."""
    local, chance, sent = LocalAws(), random.Random(seed), set()
    queue = local.create_queue("jobs", visibility_timeout=5)
    settings = Settings(number=LIMIT, **settings)
    async with open_fleet(postgres, directory, local, [queue] * 3, settings) as fleet:
        for turn in range(rounds):
            # A kill blocks its keys until their permits expire, so each round adds new ones.
            began = time.monotonic()
            keys = [f"{turn}{letter}" for letter in "abc"] * 15
            sent.update(fleet.send(queue, key, chance.uniform(0.05, 0.5)) for key in keys)
            await fleet.until(lambda: fleet.events("start", after=began))  # noqa: B023
            await trio.sleep(chance.random())
            if turn == rounds // 2:
                await trio.to_thread.run_sync(postgres.stop)
                await trio.to_thread.run_sync(postgres.start)
            victim = fleet.replicas[turn % 3]
            await fleet.end(victim, signal.SIGKILL if turn % 2 else signal.SIGTERM)
            await victim.start()

        def unfinished():
            return sent - {each.id for each in fleet.events("finish")}

        with trio.move_on_after(TIMEOUT - 1):
            await fleet.until(lambda: not unfinished())
        return Restarts(
            most_at_once=max(count for _, count in running_counts(fleet.events())),
            sent=len(sent),
            unfinished=len(unfinished()),
            cut_short=len(fleet.events("start")) - len(fleet.events("finish")),
        )


async def takeover(postgres, directory, *, life=PERMIT_LIFE):
    """Freeze one holder and kill another, while a third replica waits for their keys."""
    local = LocalAws()
    # Each replica has its own queue, whose leases outlast the freeze. So only a permit is lost.
    queues = [local.create_queue(name, visibility_timeout=600) for name in "abc"]
    async with open_fleet(postgres, directory, local, queues, Settings(life=life)) as fleet:
        frozen, killed, _ = fleet.replicas
        keys = [[f"{name}{n}" for n in range(HELD_KEYS)] for name in ("frozen", "killed")]
        for queue, held in zip(queues, keys, strict=False):
            for key in held:
                fleet.send(queue, key, life)
        await fleet.until(lambda: len(fleet.events("start")) == 2 * HELD_KEYS)
        os.kill(frozen.pid, signal.SIGSTOP)
        killed_at = time.monotonic()
        await fleet.end(killed, signal.SIGKILL)
        for key in keys[0] + keys[1]:
            fleet.send(queues[2], key, 600)
        await fleet.until(lambda: len(fleet.events("start")) == 4 * HELD_KEYS)
        # The frozen handlers' sleeps are over by then, so only a cancellation can stop them.
        await trio.sleep(max(0, killed_at + life - time.monotonic()))
        woken_at = time.monotonic()
        os.kill(frozen.pid, signal.SIGCONT)
        await fleet.until(lambda: len(fleet.events(after=woken_at)) >= HELD_KEYS)
        return Takeover(
            seconds_after_kill=max(e.at for e in fleet.events("start") if e.key in keys[1])
            - killed_at,
            cancelled_on_waking=len(fleet.events("cancel", after=woken_at)),
            finished_on_waking=len(fleet.events("finish")),
        )


async def rate(postgres, directory, *, seconds, **settings):
    """Count the starts under a backlog."""
    local = LocalAws()
    queue = local.create_queue("jobs")
    settings = Settings(number=RATE, is_rate=True, **settings)
    async with open_fleet(postgres, directory, local, [queue] * 3, settings) as fleet:
        for _ in range(3 * RATE * seconds + 100):
            fleet.send(queue, "any", 0.01)
        began = time.monotonic()
        await trio.sleep(seconds)
        times = [each.at for each in fleet.events("start") if each.at < began + seconds]
        return Starts(most_in(1, times), len(times) / seconds)


async def backlog(postgres, directory, *, size):
    """Send a quiet key's message behind *size* of a busy key, whose handlers wait for it."""
    local = LocalAws()
    dead = local.create_queue("dead")
    queue = local.create_queue("jobs", dead_letter_queue=dead, max_receives=3)
    may_end = directory / f"backlog-{size}"
    settings = Settings(number=BACKLOG_LIMIT, wait_time=20)
    async with open_fleet(postgres, directory, local, [queue] * 3, settings) as fleet:
        local.calls.clear()
        for _ in range(size):
            fleet.send(queue, "busy", 0, waits_for=str(may_end))
        fleet.send(queue, "quiet", 0)
        await queue.wait_for(visible=0, timeout=TIMEOUT)
        read_at = time.monotonic()
        await fleet.until(lambda: fleet.events("finish"))
        starts = fleet.events("start")
        may_end.touch()
        with trio.fail_after(TIMEOUT + size / 10):
            while len({e.id for e in fleet.events("finish")}) + dead.statistics().sent <= size:
                await trio.sleep(1)
        assert len(local.calls) < local.calls.maxlen, "LocalAws has dropped some of its record"
        return Backlog(
            seconds_after_reading=max(0, starts[-1].at - read_at),
            busy_starts_before=len(starts) - 1,
            dead_letters=dead.statistics().sent,
            calls_per_message=len(local.calls) / (size + 1),
        )


async def commands(postgres, directory):
    """Set and pause a limit, restart every replica, and resume it. Each replica has its own key."""
    local, seconds = LocalAws(), {}
    queues = [local.create_queue(name) for name in "abc"]
    async with open_fleet(postgres, directory, local, queues, Settings()) as fleet:

        async def until_each_runs(count, after):
            def times():
                starts = running_counts(fleet.events())
                found = [
                    event for event, running in starts if running >= count and event.at > after
                ]
                return {event.key: event.at for event in reversed(found)}

            await fleet.until(lambda: len(times()) == len(queues))
            return max(times().values()) - after

        for queue in queues * 200:
            fleet.send(queue, queue.name, 1)
        await until_each_runs(1, after=0)
        await fleet.operate("reset")  # The first command imports its modules.
        seconds["set"] = await until_each_runs(3, after=await fleet.operate("set", "3"))
        paused_at = await fleet.operate("pause")
        await trio.sleep(3)
        starts = fleet.events("start", after=paused_at)
        seconds["pause"] = max((each.at - paused_at for each in starts), default=0)
        restarted_at = time.monotonic()
        for each in fleet.replicas:
            await fleet.end(each, signal.SIGTERM)
        await fleet.start()
        for queue in queues:
            await queue.wait_for(visible=0, hidden=0, delayed=0, timeout=TIMEOUT)
        starts_while_paused = len(fleet.events("start", after=restarted_at))
        resumed_at = await fleet.operate("resume")
        seconds["resume"] = await until_each_runs(1, after=resumed_at)
        await until_each_runs(3, after=resumed_at)
        most = max(count for _, count in running_counts(fleet.events()))
        return Commands(seconds, starts_while_paused, most)
