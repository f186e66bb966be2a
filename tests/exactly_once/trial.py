"""Feed orders to three replicas, kill them, restart PostgreSQL, and count the effects."""

import multiprocessing
import os
import random
import signal
from collections import Counter, defaultdict
from dataclasses import dataclass

import psycopg
import trio

from benchmarks.harness import child_environment
from trioruntime.local import LocalAws

from . import replica
from .replica import DIE_AFTER_COMMIT, ORDERS, RECEIPTS, SCHEMA, SHIPMENTS

# One replica for each. The first uses `Database`, and the others `BlockingDatabase`.
DRIVERS = ("asyncpg", "psycopg", "psycopg")
CUSTOMERS = 50
VISIBILITY = 2
# The seconds after which a replica's start, or a wait for the queues, fails the trial.
TIMEOUT = 100
# A replica that is to die after its next commit is killed anyway if it has none for this long.
COMMIT_TIMEOUT = 15
ANY_UNSENT = "SELECT 1 FROM trioruntime_outbox LIMIT 1"

# A replica is forked from a process that has done the imports, which take most of a start's time.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOAD = [replica.__name__, "asyncpg", "psycopg"]
PROCESSES.set_forkserver_preload(PRELOAD)


@dataclass(frozen=True)
class Result:
    missing: int  # Payments, shipments and receipts that an order did not get.
    repeated: int  # Those that an order got beyond its first.
    disordered: int  # Customers whose shipments did not first arrive in the order written.
    kills_after_commit: int
    redelivered: int
    receipts_sent: int

    @property
    def passed(self):
        return not (self.missing or self.repeated or self.disordered)


class Replica:
    def __init__(self, main, *arguments):
        self._main = main
        self._arguments = arguments
        self._process = None

    async def start(self):
        started, child_end = PROCESSES.Pipe(duplex=False)
        with started:
            with child_end:
                process = PROCESSES.Process(target=self._main, args=(*self._arguments, child_end))
                process.start()
                self._process = process
            with trio.fail_after(TIMEOUT):
                await trio.lowlevel.wait_readable(started)
            started.recv()  # This raises if the replica ended instead.

    @property
    def pid(self):
        return self._process.pid

    def doom(self):
        os.kill(self._process.pid, DIE_AFTER_COMMIT)

    async def ends_within(self, seconds):
        with trio.move_on_after(seconds) as waiting:
            await trio.lowlevel.wait_readable(self._process.sentinel)
        return not waiting.cancelled_caught

    def kill(self):
        """Kill the replica if it still runs, and return its exit code."""
        if (process := self._process) is None:
            return None
        self._process = None
        process.kill()
        process.join()
        code = process.exitcode
        process.close()
        return code


async def run_trial(postgres, log, *, orders, kills, is_control, seed=0):
    """Run the trial in a new database. The replicas' warnings go to the file *log*."""
    name = "control" if is_control else "trial"
    query(postgres, "postgres", f"CREATE DATABASE {name}")
    query(postgres, name, SCHEMA)
    local = LocalAws()
    for queue in (ORDERS, SHIPMENTS, RECEIPTS):
        local.create_queue(queue, visibility_timeout=VISIBILITY)

    async with local.serving() as endpoint:
        environment = child_environment(endpoint)
        replicas = [
            Replica(replica.main, environment, log, url_of(postgres, name, driver), is_control)
            for driver in DRIVERS
        ]
        try:
            async with trio.open_nursery() as nursery:
                for each in replicas:
                    nursery.start_soon(each.start)
            kills_after_commit = await feed_and_kill(
                local.queues[ORDERS], replicas, postgres, orders, kills, random.Random(seed)
            )
            # Work moves only forwards through these, so none fills again once it is empty.
            with trio.fail_after(TIMEOUT):
                await wait_until_empty(local.queues[ORDERS])
                if not is_control:
                    await wait_until_sent(postgres, name)
                await wait_until_empty(local.queues[SHIPMENTS])
                await wait_until_empty(local.queues[RECEIPTS])
        finally:
            codes = [each.kill() for each in replicas]
    assert set(codes) == {-signal.SIGKILL}, f"a replica ended by itself: {codes}"

    effects = [
        Counter(order for (order,) in query(postgres, name, f"SELECT order_id FROM {table}"))
        for table in ("payments", "shipments", "receipts")
    ]
    arrivals = query(postgres, name, "SELECT customer, position FROM shipments ORDER BY arrival")
    totals = [queue.statistics() for queue in local.queues.values()]
    return Result(
        missing=sum(order not in counts for counts in effects for order in range(orders)),
        repeated=sum(counts.total() - len(counts) for counts in effects),
        disordered=count_disordered(arrivals),
        kills_after_commit=kills_after_commit,
        redelivered=sum(each.received - each.sent for each in totals),
        receipts_sent=local.queues[RECEIPTS].statistics().sent,
    )


async def feed_and_kill(queue, replicas, postgres, orders, kills, chance):
    """Send the orders in rounds, with a kill in each. Return how many kills followed a commit."""
    kills_after_commit = 0
    for turn in range(kills):
        victim = replicas[turn % len(replicas)]
        is_doomed = turn % 2 == 0
        numbers = range(orders * turn // kills, orders * (turn + 1) // kills)
        received = queue.statistics().received
        for number in numbers:
            queue.send({"id": number, "customer": chance.randrange(CUSTOMERS)})
        # The kill falls at a random point of the round, or in its first half if it needs a commit.
        share = chance.random() / (2 if is_doomed else 1)
        await queue.wait_for(received=received + int(len(numbers) * share), timeout=TIMEOUT)
        if turn == kills // 2:
            await trio.to_thread.run_sync(postgres.stop)
            await trio.to_thread.run_sync(postgres.start)
        if is_doomed:
            victim.doom()
            kills_after_commit += await victim.ends_within(COMMIT_TIMEOUT)
        code = victim.kill()
        assert code == -signal.SIGKILL, f"a replica ended by itself, with status {code}"
        await victim.start()
        await queue.wait_for(visible=0, timeout=TIMEOUT)
    return kills_after_commit


def count_disordered(arrivals):
    positions = defaultdict(list)
    for customer, position in dict.fromkeys(arrivals):  # A repeat is counted elsewhere.
        positions[customer].append(position)
    return sum(each != sorted(each) for each in positions.values())


async def wait_until_sent(postgres, database):
    with trio.fail_after(TIMEOUT):
        while query(postgres, database, ANY_UNSENT):
            await trio.sleep(0.2)


async def wait_until_empty(queue):
    await queue.wait_for(visible=0, hidden=0, timeout=TIMEOUT)


def url_of(postgres, database, driver):
    return f"{postgres.url(driver).rpartition('/')[0]}/{database}"


def query(postgres, database, sql):
    url = url_of(postgres, database, "psycopg").replace("+psycopg", "")
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []
