"""One way to run transactions, one after another: `<contender> <url> <count> <statements>`."""

import asyncio
import sys
import time

import sqlalchemy
import trio
from sqlalchemy.ext.asyncio import create_async_engine

from trioruntime.db import BlockingDatabase, Database

from .. import meter

INSERT = sqlalchemy.text("INSERT INTO orders VALUES (:id)")
WARM_UP = 200
STATEMENTS = int(sys.argv[4])


async def measure(transact, count: int) -> None:
    for number in range(WARM_UP):
        await transact({"id": number})
    began, cpu = time.perf_counter(), time.process_time()
    for number in range(count):
        await transact({"id": number})
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    meter.ready(seconds=str(seconds / count), cpu=str(cpu / count))


async def blocking(url: str, count: int, way: str) -> None:
    engine = sqlalchemy.create_engine(url)

    def insert(connection: sqlalchemy.Connection, row: dict[str, int]) -> None:
        for _ in range(STATEMENTS):
            connection.execute(INSERT, row)

    def plain(row: dict[str, int]) -> None:
        with engine.begin() as connection:
            insert(connection, row)

    async def directly(row: dict[str, int]) -> None:
        plain(row)

    async with BlockingDatabase(engine).running() as db:
        ways = {
            "sqlalchemy": directly,
            "sqlalchemy-in-thread": lambda row: trio.to_thread.run_sync(plain, row),
            "BlockingDatabase": lambda row: db.run(insert, row),
        }
        await measure(ways[way], count)


async def on_asyncio(url: str, count: int) -> None:
    engine = create_async_engine(url)

    async def transact(row: dict[str, int]) -> None:
        async with engine.begin() as connection:
            for _ in range(STATEMENTS):
                await connection.execute(INSERT, row)

    await measure(transact, count)
    await engine.dispose()


async def bridged(url: str, count: int) -> None:
    async def transact(row: dict[str, int]) -> None:
        async with db.transaction() as tx:
            for _ in range(STATEMENTS):
                await tx.execute(INSERT, row)

    async with Database(url).running() as db:
        await measure(transact, count)


if __name__ == "__main__":
    way, url, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if way == "sqlalchemy-asyncio":
        asyncio.run(on_asyncio(url, count))
    elif way == "Database":
        trio.run(bridged, url, count)
    else:
        trio.run(blocking, url, count, way)
