"""Send orders to a Django site, kill its web and worker processes, and count the effects."""

import contextlib
import os
import random
import signal
import socket
from collections import Counter
from dataclasses import dataclass

import trio

from benchmarks.harness import child_environment
from trioruntime.local import LocalAws

from ..replica import RECEIPTS, SHIPMENTS
from ..trial import (
    PRELOAD,
    PROCESSES,
    TIMEOUT,
    Replica,
    query,
    url_of,
    wait_until_empty,
    wait_until_sent,
)
from . import processes

CLIENTS = 4
VISIBILITY = 5
# The clients keep within this many orders of the workers, so that the kills fall throughout.
MAX_LEAD = 300

# Neither effect has a unique key, so nothing but the inbox keeps out a second row.
SCHEMA = """
CREATE TABLE orders (order_id int PRIMARY KEY);
CREATE TABLE shipments (order_id int);
CREATE TABLE receipts (order_id int);
"""

LATE_IMPORTS = [
    "django.db.backends.postgresql.base",
    "sqlalchemy.dialects.postgresql",
    "trioruntime.django",
]
PROCESSES.set_forkserver_preload([*PRELOAD, processes.__name__, *LATE_IMPORTS])


@dataclass(frozen=True)
class Result:
    committed: int
    rolled_back: int
    missing: int  # Shipments and receipts that a committed order did not get.
    repeated: int  # Those that an order got beyond its first.
    unwanted: int  # Those that an order got though it was rolled back.
    requests_cut: int
    redelivered: int

    @property
    def passed(self):
        return not (self.missing or self.repeated or self.unwanted)


class Web(Replica):
    def kill(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return super().kill()


async def run_trial(postgres, log, *, orders, kills, is_control, seed=0):
    """Run the trial in a new database, until *orders* have committed."""
    name = "shop_control" if is_control else "shop_trial"
    query(postgres, "postgres", f"CREATE DATABASE {name}")
    query(postgres, name, SCHEMA)
    local = LocalAws()
    for queue in (SHIPMENTS, RECEIPTS):
        local.create_queue(queue, visibility_timeout=VISIBILITY)
    chance = random.Random(seed)
    numbers = range(orders + round(orders / 9))
    rolled_back = set(chance.sample(numbers, len(numbers) - orders))

    async with local.serving() as endpoint:
        options = child_environment(endpoint), log, url_of(postgres, name, "psycopg"), is_control
        listener = socket.create_server(("127.0.0.1", 0))
        migration = Replica(processes.migrate, options)
        replicas = [Web(processes.web, options, listener) for _ in range(2)]
        replicas += [Replica(processes.worker, options) for _ in range(2)]
        victims = {
            number: replicas[turn % len(replicas)]
            for turn, number in enumerate(chance.sample(numbers, kills))
        }
        try:
            await migration.start()
            async with trio.open_nursery() as nursery:
                for each in replicas:
                    nursery.start_soon(each.start)
            cut = await order_and_kill(listener.getsockname(), local, numbers, rolled_back, victims)
            await wait_until_sent(postgres, name)
            for queue in local.queues.values():
                await wait_until_empty(queue)
        finally:
            codes = [each.kill() for each in replicas]
            migration.kill()
            listener.close()
    assert set(codes) == {-signal.SIGKILL}, f"a process ended by itself: {codes}"

    committed, *effects = (
        Counter(order for (order,) in query(postgres, name, f"SELECT order_id FROM {table}"))
        for table in ("orders", "shipments", "receipts")
    )
    assert committed.keys() == set(numbers) - rolled_back
    totals = [queue.statistics() for queue in local.queues.values()]
    return Result(
        committed=len(committed),
        rolled_back=len(rolled_back),
        missing=sum(len(committed.keys() - counts.keys()) for counts in effects),
        repeated=sum(counts.total() - len(counts) for counts in effects),
        unwanted=sum(len(counts.keys() - committed.keys()) for counts in effects),
        requests_cut=cut,
        redelivered=sum(each.received - each.sent for each in totals),
    )


async def order_and_kill(address, local, numbers, rolled_back, victims):
    """Send each order until it is answered, and return how many requests had no answer.

    Before the order that has a victim, its client kills that process while the others go on.
    """
    pending, one_kill, cut = iter(numbers), trio.Lock(), 0

    async def client():
        nonlocal cut
        for number in pending:
            for queue in local.queues.values():
                await queue.wait_for(acked=max(0, number * 9 // 10 - MAX_LEAD), timeout=TIMEOUT)
            if victim := victims.get(number):
                async with one_kill:
                    code = victim.kill()
                    assert code == -signal.SIGKILL, f"a process ended by itself, with status {code}"
                    await victim.start()
            path = f"/{number}/{'rollback' if number in rolled_back else 'commit'}"
            with trio.fail_after(TIMEOUT):
                while not await post(address, path):
                    cut += 1

    async with trio.open_nursery() as nursery:
        for _ in range(CLIENTS):
            nursery.start_soon(client)
    return cut


async def post(address, path):
    """Say whether the request was answered."""
    try:
        async with await trio.open_tcp_stream(*address) as stream:
            await stream.send_all(f"POST {path} HTTP/1.0\r\n\r\n".encode())
            answer = b"".join([chunk async for chunk in stream])
    except trio.BrokenResourceError:
        return False
    assert not answer or answer.split()[1] == b"200", answer
    return bool(answer)
