"""One way to run transactions: `<contender> <url> <count> <statements> <at once>`."""

import asyncio
import statistics
import sys
import time

import sqlalchemy
import trio
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import BlockingDatabase, Database

from .. import meter
from .floor_crossing import LoopThread

INSERT = sqlalchemy.text("INSERT INTO orders VALUES (:id)")
WARM_UP = 200
WAY, URL = sys.argv[1:3]
COUNT, STATEMENTS, AT_ONCE = map(int, sys.argv[3:6])
POOL = {"pool_size": AT_ONCE}


def insert(connection, row):
    for _ in range(STATEMENTS):
        connection.execute(INSERT, row)


def in_block(begin):
    async def transact(row):
        async with begin() as tx:
            for _ in range(STATEMENTS):
                await tx.execute(INSERT, row)

    return transact


def in_run_sync(begin):
    async def transact(row):
        async with begin() as tx:
            await tx.run_sync(insert, row)

    return transact


async def gather_in_asyncio(work):
    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


async def gather_in_trio(work):
    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(work)


async def measure(transact, gather):
    async def work():
        for number in numbers:
            began = time.perf_counter()
            await transact({"id": number})
            latencies.append(time.perf_counter() - began)

    numbers, latencies = iter(range(WARM_UP)), []
    await gather(work)
    numbers, latencies = iter(range(COUNT)), []
    cpu = time.process_time()
    await gather(work)
    cpu = time.process_time() - cpu
    meter.ready(cpu=str(cpu / COUNT), p99=str(statistics.quantiles(latencies, n=100)[-1]))


async def in_thread(run_sync, gather):
    engine = sqlalchemy.create_engine(URL, **POOL)

    def transact(row):
        with engine.begin() as connection:
            insert(connection, row)

    await measure(lambda row: run_sync(transact, row), gather)


async def peer_async():
    engine = create_async_engine(URL, **POOL)
    ways = {
        "engine.begin": in_block(engine.begin),
        "sessionmaker.begin": in_block(async_sessionmaker(engine).begin),
        "connection.run_sync": in_run_sync(engine.begin),
    }
    await measure(ways[WAY], gather_in_asyncio)
    await engine.dispose()


async def floor_on_a_loop():
    """Cross to a loop in a thread once for each statement, and once for the commit."""
    engine, thread = create_async_engine(URL, **POOL), LoopThread()

    async def begin(row):
        connection = await engine.connect()
        await connection.execute(INSERT, row)
        return connection

    async def commit(connection):
        await connection.commit()
        await connection.close()

    async def transact(row):
        connection = await thread.run(begin(row))
        for _ in range(STATEMENTS - 1):
            await thread.run(connection.execute(INSERT, row))
        await thread.run(commit(connection))

    await measure(transact, gather_in_trio)
    await thread.run(engine.dispose())


async def blocking():
    async with BlockingDatabase(URL, engine_options=POOL).running() as db:
        await measure(lambda row: db.run(insert, row), gather_in_trio)


async def from_trio():
    async with Database(URL, engine_options=POOL).running() as db:
        ways = {
            "db.transaction": in_block(db.transaction),
            "db.session": in_block(db.session),
            "tx.run_sync": in_run_sync(db.transaction),
        }
        await measure(ways[WAY], gather_in_trio)


async def beside_a_bridge():
    bridge = AsyncioBridge()
    db = Database(URL, engine_options=POOL, bridge=bridge if WAY == "bridge=" else None)
    transact = in_block(db.transaction)
    async with App(bridge, db).running():
        if WAY == "bridge=":
            await measure(transact, gather_in_trio)
        else:
            await bridge.run(
                measure, lambda row: bridge.call_trio(transact, row), gather_in_asyncio
            )


if __name__ == "__main__":
    if WAY == "to_thread":
        asyncio.run(in_thread(asyncio.to_thread, gather_in_asyncio))
    elif WAY == "floor.blocking":
        trio.run(in_thread, trio.to_thread.run_sync, gather_in_trio)
    elif WAY == "floor.async":
        trio.run(floor_on_a_loop)
    elif WAY in ("engine.begin", "sessionmaker.begin", "connection.run_sync"):
        asyncio.run(peer_async())
    elif WAY == "blocking.run":
        trio.run(blocking)
    elif WAY in ("bridge=", "call_trio"):
        trio.run(beside_a_bridge)
    else:
        trio.run(from_trio)
