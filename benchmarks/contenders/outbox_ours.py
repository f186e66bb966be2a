"""An outbox on PostgreSQL, with an observer.

Its arguments are the database's URL, the job, and a count of messages. The job `delay` commits one
message at a time, and waits for each to be sent. The others send a backlog.
"""

import sys
import time
from functools import partial

import trio
from sqlalchemy import Connection

from trioruntime import App, Observation, Outcome, Stage
from trioruntime.db import BlockingDatabase, Database
from trioruntime.outbox import Outbox
from trioruntime.sqs import Publisher

from .. import meter
from ..workload import QUEUE, Workload, order_body

GROUPS = 400
SPACING = 0.025  # After each message, so that the next finds the relay idle again.


class Service:
    def __init__(self, url: str, queue: str) -> None:
        self.db = Database(url) if "asyncpg" in url else BlockingDatabase(url)
        self.publisher = Publisher(queue)
        self.outbox = Outbox(self.db, self.publisher, create=True, observers=[self._observe])
        self._accepted = 0
        self._observed = trio.Event()

    async def commit(self, count: int, *, grouped: bool = False) -> float:
        """Add *count* messages, and return the time just before their inserts and the commit."""
        add = partial(self._add, count=count, grouped=grouped)
        if isinstance(self.db, BlockingDatabase):
            return await self.db.run(add)
        async with self.db.transaction() as tx:
            return await tx.run_sync(add)

    async def wait_accepted(self, count: int) -> None:
        while self._accepted < count:
            await self._observed.wait()

    async def wait_settled(self) -> None:
        while self.outbox.statistics().active_jobs:
            await self._observed.wait()

    def _add(self, connection: Connection, count: int, grouped: bool) -> float:
        for number in range(count):
            body = order_body(number, Workload.body_size)
            group = str(number % GROUPS) if grouped else None
            self.outbox.add(connection, self.publisher, body, group=group)
        return time.perf_counter()

    def _observe(self, observation: Observation) -> None:
        if (observation.stage, observation.outcome) == (Stage.FORWARD, Outcome.SUCCESS):
            self._accepted += observation.count
        self._observed.set()
        self._observed = trio.Event()


async def measure_delays(service: Service, count: int) -> None:
    delays = []
    async with service.outbox.running():
        meter.ready()
        for number in range(count):
            await trio.sleep(SPACING)
            committing_at = await service.commit(1)
            await service.wait_accepted(number + 1)
            delays.append(time.perf_counter() - committing_at)
    meter.report(delays=delays)


async def measure_backlog(service: Service, count: int, *, grouped: bool) -> None:
    async with service.outbox.open():
        await service.commit(count, grouped=grouped)
    meter.ready()
    began = time.perf_counter()
    async with service.outbox.running():
        await service.wait_accepted(count)
        await service.wait_settled()
        seconds = time.perf_counter() - began
    meter.report(seconds=seconds)


async def main(url: str, job: str, count: int) -> None:
    service = Service(url, f"{QUEUE}.fifo" if job == "fifo" else QUEUE)
    async with App(service.db, service.publisher).running():
        if job == "delay":
            await measure_delays(service, count)
        else:
            await measure_backlog(service, count, grouped=job == "fifo")
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, sys.argv[1], sys.argv[2], int(sys.argv[3]))
