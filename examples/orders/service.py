"""The whole service. From examples/: trioruntime run orders.service:create_app --local"""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import environ

from trioruntime import App, Backoff
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.db import BlockingDatabase
from trioruntime.http import HttpServer
from trioruntime.sqs import Consumer, DeadLetter, Publisher
from trioruntime.telemetry import PrometheusMetrics

from . import store
from .api import create_api

log = logging.getLogger("orders")
log.setLevel(logging.INFO)


def create_app() -> App:
    queue = environ.get("QUEUE", "orders")
    host = environ.get("HTTP_HOST", "127.0.0.1")
    logs = CloudWatchLogs(environ.get("LOG_GROUP", "/shop/orders"), socket.gethostname())
    db = BlockingDatabase(environ.get("DATABASE_URL", "sqlite:///orders.db"), name="db")
    publisher = Publisher(queue, name="publisher")

    async def ship(order: store.Order) -> None:
        # SQS may deliver an order twice, so the row decides whether there is anything to do.
        if await db.run(store.mark_shipped, order.id):
            log.info("shipped order %s", order.id)

    # Members open from the top and close from the bottom, so each can use those above it.
    return App(
        logs,
        logging_to(logs),
        PrometheusMetrics(),
        HttpServer(name="probes", host=host, port=int(environ.get("PROBE_PORT", 8080))),
        db,
        table_in(db),
        publisher,
        Consumer(
            queue,
            ship,
            name="shipping",
            requires=[db],
            retry=Backoff(2),
            dead_letter=DeadLetter(environ.get("DEAD_LETTER_QUEUE", "orders-dead"), max_receives=5),
            wait_time=int(environ.get("WAIT_TIME", 5)),
        ),
        HttpServer(
            create_api(db, publisher),
            name="api",
            host=host,
            port=int(environ.get("HTTP_PORT", 8000)),
            drain_delay=float(environ.get("DRAIN_DELAY", 0)),
        ),
        name="orders",
        shutdown_timeout=15,
        close_timeout=5,
    )


@asynccontextmanager
async def logging_to(logs: CloudWatchLogs) -> AsyncIterator[None]:
    handler = logs.handler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@asynccontextmanager
async def table_in(db: BlockingDatabase) -> AsyncIterator[None]:
    await db.run(store.create_table)
    yield
