"""The demo's program: a real App, with a handler that only pretends to work."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

import click
import trio

from .. import App, Component, Job, Outcome, Stage, Supervision
from .._core.logs import logger
from ..local import LocalAws, QueueStatistics
from ..sqs import Consumer, Message, Publisher
from ._screen import Screen
from ._summary import Summary
from ._text import counted, messages

QUEUE = "demo"
CONCURRENCY = 100
RETRY_DELAY = 1
WAIT_TIME = 1  # A graceful stop lets the open poll end.
LONGEST_WORK = 0.1  # The mean, for one message. Many messages get less, to fit in ALL_WORK.
ALL_WORK = 2.0
SENT_TOGETHER = 500


class StagedFailure(Exception):
    """The demo reports this in one line, in place of the traceback that would be logged."""


class Tour(Component):
    """Publishes *bodies* and consumes them, failing one once, and stops during the last ones."""

    def __init__(self, bodies: Sequence[str], source: str) -> None:
        super().__init__()
        self._bodies = bodies
        self._source = source
        self._work_time = min(LONGEST_WORK, ALL_WORK * CONCURRENCY / len(bodies))
        self._screen = Screen()
        self._summary = Summary()
        self._failed_id: str | None = None
        self._begun: set[str] = set()
        self._handled = Counter[str]()
        self._handled_before_stop = 0
        self._stop_shown = trio.Event()
        self._publisher = Publisher(QUEUE, observers=[self._summary])
        consumer = Consumer(
            QUEUE,
            self._handle,
            concurrency=CONCURRENCY,
            retry=RETRY_DELAY,
            wait_time=WAIT_TIME,
            observers=[self._summary],
        )
        publishing = Job(self._publish, supervision=Supervision(restarts=0))
        self._app = App(self._publisher, consumer, self, publishing, signals=True)

    async def run(self) -> None:
        """Play the whole demo. SIGINT and SIGTERM bring its graceful stop forward."""
        local, total = LocalAws(), len(self._bodies)
        queue = local.create_queue(QUEUE)
        logger.addFilter(_is_unexpected)
        async with local.serving() as url:
            subject = f"{self._source}, on a local SQS at {url}"
            with local.standing_in(url), self._screen.showing(subject, total):
                await self._app.serve()
        self._show_drain()
        self._show_summary(queue.statistics())

    async def work(self, stopping: trio.Event) -> None:
        self._screen.say("started", f"a Publisher, and a Consumer of concurrency {CONCURRENCY}")
        await stopping.wait()
        running = len(self._begun) - len(self._handled)
        self._handled_before_stop = self._handled.total()
        text = f"no new work; {counted(running, 'handler')} running"
        self._screen.say("stopping", text, "yellow")
        self._stop_shown.set()

    async def _publish(self) -> None:
        sent = 0
        for at in range(0, len(self._bodies), SENT_TOGETHER):
            sent += len(await self._publisher.send_many(self._bodies[at : at + SENT_TOGETHER]))
        size = sum(len(body.encode()) for body in self._bodies)
        self._screen.say("published", f"{messages(sent)}, {counted(size, 'byte')}")

    async def _handle(self, message: Message[str]) -> None:
        if self._failed_id is None:
            self._failed_id = message.id
            text = f"one handler raises on purpose; its message returns in {RETRY_DELAY} s"
            self._screen.say("failed", text, "red")
            raise StagedFailure
        self._begun.add(message.id)
        if len(self._begun) == len(self._bodies):
            self._app.request_stop()
            await self._stop_shown.wait()
        await trio.sleep(self._work_time * random.uniform(0.5, 1.5))
        self._handled[message.id] += 1
        if message.id == self._failed_id:
            text = f"that message succeeded on delivery {message.receive_count}"
            self._screen.say("retried", text)
        self._screen.advance(1)

    def _show_drain(self) -> None:
        finished = self._handled.total() - self._handled_before_stop
        cancelled = self._summary.counts[Stage.INVOKE, Outcome.CANCELLED]
        self._screen.say("stopped", f"{finished:,} finished in the drain, {cancelled:,} cancelled")

    def _show_summary(self, queue: QueueStatistics) -> None:
        heading, *rows = self._summary.table()
        click.secho(f"\n  {heading}", bold=True)
        for row in rows:
            click.echo(f"  {row}")
        repeats = self._handled.total() - len(self._handled)
        click.secho(
            f"\n{queue.sent:,} sent, {queue.acked:,} acknowledged, {repeats:,} repeated, "
            f"{queue.visible:,} still queued, {queue.hidden:,} left hidden",
            bold=True,
        )


def _is_unexpected(record: logging.LogRecord) -> bool:
    return not (record.exc_info and record.exc_info[0] is StagedFailure)
