"""A consumer whose handler does nothing, under one limit that never makes a message wait.

Its arguments are the database's URL, the kind of limit, and the concurrency.
"""

import sys
import uuid

import trio

from trioruntime import App
from trioruntime.db import BlockingDatabase, Database
from trioruntime.limits import Concurrency, Rate
from trioruntime.sqs import Consumer

from ..workload import QUEUE, Order
from .ours import SayReady, observe


async def handle(order: Order) -> None:
    pass


def new_key(message: object) -> uuid.UUID:
    return uuid.uuid4()


async def main(url: str, kind: str, concurrency: int) -> None:
    db = Database(url) if "asyncpg" in url else BlockingDatabase(url)
    limits: dict[str, list[Concurrency | Rate]] = {
        "none": [],
        "local": [Concurrency(1, key=new_key)],
        "keyed": [Concurrency(1, key=new_key, db=db, name="keyed", create=True)],
        "rate": [Rate(1_000_000, burst=1000, db=db, name="rate", create=True)],
    }
    consumer = Consumer(QUEUE, handle, limits=limits[kind], concurrency=concurrency)
    await App(db, consumer, observers=[observe]).serve(task_status=SayReady())


if __name__ == "__main__":
    trio.run(main, sys.argv[1], sys.argv[2], int(sys.argv[3]))
