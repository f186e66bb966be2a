"""A service of over 20 members in nested Apps, in which everything hangs at the stop."""

import os
import threading
from contextlib import asynccontextmanager

import trio
from sqlalchemy import text

from trioruntime import App, Component
from trioruntime.cloudwatch import CloudWatchLogs, CloudWatchMetrics
from trioruntime.db import BlockingDatabase, Database
from trioruntime.http import HttpServer
from trioruntime.sqs import Consumer
from trioruntime.telemetry import PrometheusMetrics


class Hung(Component):
    @asynccontextmanager
    async def open(self):
        yield
        await trio.sleep_forever()

    async def work(self, stopping):
        await trio.sleep_forever()

    async def settle(self):
        await trio.sleep_forever()


class StuckThread(Component):
    async def work(self, stopping):
        await trio.to_thread.run_sync(threading.Event().wait)


class BlocksTrio(Component):
    @asynccontextmanager
    async def open(self):
        yield
        if os.environ["BLOCK_TRIO"] == "True":
            threading.Event().wait()


async def never_shuts_down(scope, receive, send):
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await trio.sleep_forever()


def create_app():
    def say(observation):
        print("flush", observation.outcome, flush=True)

    shipping = {"flush_interval": 600, "shutdown_observers": [say]}
    logs, metrics = (
        CloudWatchLogs("shop", "hung", **shipping),
        CloudWatchMetrics("Shop", **shipping),
    )
    blocking = BlockingDatabase(os.environ["DATABASE_URL"], name="blocking")
    db = Database(os.environ["DATABASE_URL"], name="db")

    @asynccontextmanager
    async def last_words():
        print("ready", flush=True)
        yield
        logs.append("last words")

    async def handle(body: str):
        metrics.record("Begun", 1)
        print("handling", flush=True)
        if body == "blocking":
            await blocking.run(lambda connection: connection.execute(text("SELECT 1")))
        elif body == "async":
            async with db.transaction() as tx:
                await tx.execute(text("SELECT 1"))
        await trio.sleep_forever()

    inner = App(*(Hung() for _ in range(6)), StuckThread(name="thread"), name="inner")
    middle = App(*(Hung() for _ in range(6)), inner, name="middle")
    return App(
        BlocksTrio(),  # It closes last, so the rest of the stop comes first.
        logs,
        metrics,
        PrometheusMetrics(),
        blocking,
        db,
        middle,
        HttpServer(never_shuts_down, port=0, drain_delay=1),
        Consumer("orders", handle, wait_time=1),
        last_words(),
    )
