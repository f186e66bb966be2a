"""The demo's program: a real App, with a handler that sleeps in place of doing work."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

import click
import trio

from .. import App, Component, Job, Outcome, Stage, Supervision
from ..local import LocalAws, QueueStatistics
from ..sqs import Consumer, Message, Publisher
from ..testing import Observations
from ._screen import Screen
from ._summary import summary_table
from ._text import counted, messages

logger = logging.getLogger("trioruntime")

QUEUE = "demo"
CONCURRENCY = 100

# The seconds after which the message that fails is delivered again.
RETRY_DELAY = 1

# The seconds that a poll waits. A graceful stop waits for the open poll to end, so this is short.
WAIT_TIME = 1

# The mean seconds that a handler sleeps. With many messages it sleeps for less, so that handling
# all of them takes no longer than about `MAX_TOTAL_WORK_TIME`.
MAX_WORK_TIME = 0.1
MAX_TOTAL_WORK_TIME = 2.0

# How many messages are given to each `send_many`.
PUBLISH_CHUNK_SIZE = 500


class DeliberateFailure(Exception):
    """The demo reports this in one line, in place of the traceback that would be logged."""


class DemoApp(Component):
    """Publishes *bodies* and consumes them, failing one once, and stops during the last ones.

    It is itself a member of the App that it runs, so that its `work` sees the start and the stop.
    """

    def __init__(self, bodies: Sequence[str], source: str) -> None:
        super().__init__()
        self._bodies = bodies
        self._source = source
        self._work_time = min(MAX_WORK_TIME, MAX_TOTAL_WORK_TIME * CONCURRENCY / len(bodies))
        self._screen = Screen()
        self._observed = Observations()
        # The ID of the one message whose first delivery fails.
        self._failed_id: str | None = None
        # The IDs of the messages whose handler has begun, not counting that failure.
        self._begun: set[str] = set()
        # How many times each message has been handled to the end, by ID.
        self._handled = Counter[str]()
        self._handled_before_stop = 0
        self._stop_shown = trio.Event()
        self._publisher = Publisher(QUEUE, observers=[self._observed])
        consumer = Consumer(
            QUEUE,
            self._handle,
            concurrency=CONCURRENCY,
            retry=RETRY_DELAY,
            wait_time=WAIT_TIME,
            observers=[self._observed],
        )
        publishing = Job(self._publish, supervision=Supervision(restarts=0))
        self._app = App(self._publisher, consumer, self, publishing, signals=True)

    async def run(self) -> None:
        """Run the whole demo. SIGINT or SIGTERM begins its graceful stop early."""
        local = LocalAws()
        queue = local.create_queue(QUEUE)
        logger.addFilter(_is_unexpected)
        async with local.serving() as url:
            subject = f"{self._source}, on a local SQS at {url}"
            with local.standing_in(url), self._screen.showing(subject, len(self._bodies)):
                await self._app.serve()
        self._show_drain()
        self._show_summary(queue.statistics())

    async def work(self, stopping: trio.Event) -> None:
        self._screen.print_event(
            "started", f"a Publisher, and a Consumer of concurrency {CONCURRENCY}"
        )
        await stopping.wait()
        running = len(self._begun) - len(self._handled)
        self._handled_before_stop = self._handled.total()
        text = f"no new work; {counted(running, 'handler')} running"
        self._screen.print_event("stopping", text, "yellow")
        self._stop_shown.set()

    async def _publish(self) -> None:
        sent = 0
        for start in range(0, len(self._bodies), PUBLISH_CHUNK_SIZE):
            chunk = self._bodies[start : start + PUBLISH_CHUNK_SIZE]
            message_ids = await self._publisher.send_many(chunk)
            sent += len(message_ids)
        size = sum(len(body.encode()) for body in self._bodies)
        self._screen.print_event("published", f"{messages(sent)}, {counted(size, 'byte')}")

    async def _handle(self, message: Message[str]) -> None:
        if self._failed_id is None:
            self._failed_id = message.id
            text = f"one handler raises on purpose; its message returns in {RETRY_DELAY} s"
            self._screen.print_event("failed", text, "red")
            raise DeliberateFailure
        self._begun.add(message.id)
        if len(self._begun) == len(self._bodies):
            # The last handler asks for the stop, and waits until `work` has reported it. So at
            # least one handler is always running at the stop, and there is a drain to show.
            self._app.request_stop()
            await self._stop_shown.wait()
        await trio.sleep(self._work_time * random.uniform(0.5, 1.5))
        self._handled[message.id] += 1
        if message.id == self._failed_id:
            text = f"that message succeeded on delivery {message.receive_count}"
            self._screen.print_event("retried", text)
        self._screen.advance(1)

    def _show_drain(self) -> None:
        finished = self._handled.total() - self._handled_before_stop
        cancelled = self._observed.total(Stage.INVOKE, Outcome.CANCELLED)
        self._screen.print_event(
            "stopped", f"{finished:,} finished in the drain, {cancelled:,} cancelled"
        )

    def _show_summary(self, queue: QueueStatistics) -> None:
        heading, *rows = summary_table(self._observed)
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
    """A logging filter that leaves out the record of the `DeliberateFailure`."""
    return not (record.exc_info and record.exc_info[0] is DeliberateFailure)
