"""The whole service. From examples/: trioruntime run orders.service:create_app --local"""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import environ

from trioruntime import App, Backoff
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.db import Database, Transaction
from trioruntime.http import HttpServer
from trioruntime.outbox import Inbox, Outbox, Schedule
from trioruntime.sqs import Consumer, DeadLetter, Publisher
from trioruntime.telemetry import PrometheusMetrics

from . import store
from .api import create_api

log = logging.getLogger("orders")
log.setLevel(logging.INFO)


async def ship(order: store.Order, tx: Transaction) -> None:
    await store.add_parcel(tx, order.id)
    log.info("shipped order %s", order.id)


async def report(day: str, tx: Transaction) -> None:
    log.info("report of %s: %d parcels so far", day, await store.count_parcels(tx))


def create_app() -> App:
    report_queue = environ.get("REPORT_QUEUE", "orders-reports")
    host = environ.get("HTTP_HOST", "127.0.0.1")
    logs, db = create_logs(), create_database()
    publisher = Publisher(environ.get("QUEUE", "orders"), name="publisher")
    reports = Publisher(report_queue, name="reports")
    outbox = Outbox(db, publisher, reports, metadata=store.metadata)
    inbox = Inbox(db, metadata=store.metadata)

    # Members open from the top and close from the bottom, so each can use those above it.
    return App(
        logs,
        logging_to(logs),
        PrometheusMetrics(),
        HttpServer(name="probes", host=host, port=int(environ.get("PROBE_PORT", 8080))),
        db,
        tables_in(db),
        publisher,
        reports,
        outbox,
        inbox,
        shipping(db, inbox),
        Schedule(
            outbox,
            environ.get("REPORT_CRON", "0 6 * * *"),
            reports,
            lambda tick: tick.date().isoformat(),
            name="daily-report",
        ),
        Consumer(
            report_queue, inbox.once(report), name="reporting", requires=[db], wait_time=wait_time()
        ),
        HttpServer(
            create_api(db, outbox, publisher),
            name="api",
            host=host,
            port=int(environ.get("HTTP_PORT", 8000)),
        ),
        name="orders",
    )


def create_job() -> App:
    """Ship the orders that are in the queue, and exit once it has been empty for 10 seconds."""
    logs, db = create_logs(), create_database()
    inbox = Inbox(db, metadata=store.metadata)
    consumer = shipping(db, inbox, stop_when_idle=10)
    return App(logs, logging_to(logs), db, tables_in(db), inbox, consumer, name="orders-job")


def create_logs() -> CloudWatchLogs:
    return CloudWatchLogs(environ.get("LOG_GROUP", "/shop/orders"), socket.gethostname())


def create_database() -> Database:
    return Database(environ.get("DATABASE_URL", "sqlite:///orders.db"), name="db")


def shipping(db: Database, inbox: Inbox, stop_when_idle: float | None = None) -> Consumer:
    return Consumer(
        environ.get("QUEUE", "orders"),
        inbox.once(ship),  # SQS may deliver an order twice, and it still gets one parcel.
        name="shipping",
        requires=[db],
        retry=Backoff(2),
        dead_letter=DeadLetter(environ.get("DEAD_LETTER_QUEUE", "orders-dead"), max_receives=5),
        wait_time=wait_time(),
        stop_when_idle=stop_when_idle,
    )


def wait_time() -> int:
    return int(environ.get("WAIT_TIME", 5))


@asynccontextmanager
async def logging_to(logs: CloudWatchLogs) -> AsyncIterator[None]:
    handler = logs.handler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@asynccontextmanager
async def tables_in(db: Database) -> AsyncIterator[None]:
    """Create the tables, the outbox's and the inbox's among them, as a migration would."""
    async with db.transaction() as tx:
        await tx.run_sync(store.metadata.create_all)
    yield
