"""The consumer: joins the stages, and fits them to the lifecycle.

    +------- free slots -----+
    v                        |
  poll ==> convert ==> invoke ==> ack          ==> is a memory channel
    +--> leases: the heartbeat extends each until its verdict has reached SQS

The first three stages are the `work`. The heartbeat and the ack stage live in `open`.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Unpack

import trio

from .._core.component import Component, ComponentOptions
from .._core.errors import ConfigError
from .._core.health import Statistics
from .._core.logs import logger
from .._core.settings import Settings
from .._core.threads import call_in_trio
from ..aws import AwsClient, AwsComponent, AwsError
from ._ack import Acknowledger
from ._bodies import Decoder
from ._convert import convert
from ._dead_letters import DeadLetter, Forwarder
from ._gate import Gate
from ._handlers import Handler, Route, route_to
from ._heartbeat import Heartbeat
from ._invoke import Invoker
from ._leases import Lease, Phase
from ._middleware import Middleware
from ._options import OnInterrupt, OnLeaseLost, Options, Retry
from ._overdue import warn_of_overdue
from ._pipeline import Pipeline
from ._poll import Poller
from ._queue import Address
from ._router import Router
from ._threads import Threads

FALLBACK_VISIBILITY = 30


@dataclass(frozen=True, kw_only=True)
class ConsumerStatistics(Statistics):
    """`active_jobs` counts running handlers, and `buffered_events` messages that wait for one.

    Attributes:
        unsent_verdicts: Deletes and releases that have not reached SQS yet.
        oldest_age: The seconds for which the oldest message with no verdict has been held.
    """

    unsent_verdicts: int = 0
    oldest_age: float = 0
    paused: bool = False


class Consumer(AwsComponent):
    """Calls *handler* for each message of *queue*: a name, URL or ARN.

    The annotation of the handler's one parameter says how the body is decoded. Returning
    acknowledges the message, and raising fails it. A plain `def` handler runs in a thread.

    Args:
        aws: A client to borrow. Without one, the consumer makes and closes its own.
        concurrency: How many handlers may run at once.
        prefetch: How many more messages may be received, to wait for a free handler.
        wait_time: The length of a long poll, and so the most that one delays a graceful stop.
        finish_polls: Whether a graceful stop lets open polls end. SQS can give a message to an
            aborted poll, which hides it for a whole visibility timeout.
        visibility_timeout: The seconds for which a receive or a heartbeat hides a message; by
            default the queue's own.
        heartbeat: Whether held messages are kept hidden for as long as they need.
        on_lease_lost: Whether to `"cancel"` a handler whose heartbeats failed, or let it
            `"continue"`.
        handler_timeout: Seconds after which a handler is cancelled and its message fails.
        limiter: The threads for a `def` handler; by default *concurrency* of its own.
        retry: When a failed message returns: seconds, a `Backoff` over its receive count, or
            `fn(message, error)` giving seconds. With `None`, when its visibility runs out.
        on_interrupt: For a message whose handler the stop cancelled: `"release"` it at once,
            let it `"expire"`, or `"fail"` it.
        dead_letter: Where a message goes once it has failed too often, or is rejected.
        decode: Turns a body into the handler's argument, in place of the annotation.
        rate_limit: The most messages a second to receive.
        warn_after: The seconds after which a handler that still runs is logged.
        middleware: Each an `async fn(message, call_next)` around the handler; the first outermost.
        requires: Components without which it must not poll, such as a database.
    """

    backend = "sqs"
    _invoker_type = Invoker

    def __init__(
        self,
        queue: str,
        handler: Handler | Router,
        *,
        aws: AwsClient | None = None,
        concurrency: int = 10,
        prefetch: int = 0,
        wait_time: int = 5,
        finish_polls: bool = True,
        visibility_timeout: int | None = None,
        heartbeat: bool = True,
        on_lease_lost: OnLeaseLost | str = OnLeaseLost.CANCEL,
        handler_timeout: float | None = None,
        limiter: trio.CapacityLimiter | None = None,
        retry: Retry = None,
        on_interrupt: OnInterrupt | str = OnInterrupt.RELEASE,
        dead_letter: DeadLetter | None = None,
        decode: Callable[[str], Any] | None = None,
        middleware: Sequence[Middleware] = (),
        rate_limit: float | None = None,
        warn_after: float | None = 900,
        requires: Sequence[Component] = (),
        **options: Unpack[ComponentOptions],
    ) -> None:
        self._address = Address.parse(type(self).__name__, queue)
        self.default_name = self._address.name
        super().__init__(aws=aws, **options)
        self._settings = settings = Settings.of(self)
        self._options = Options(
            concurrency=concurrency,
            prefetch=prefetch,
            wait_time=wait_time,
            finish_polls=finish_polls,
            visibility_timeout=visibility_timeout,
            heartbeat=heartbeat,
            on_lease_lost=on_lease_lost,
            handler_timeout=handler_timeout,
            limiter=limiter,
            retry=retry,
            on_interrupt=on_interrupt,
            middleware=middleware,
            requires=requires,
            dead_letter=dead_letter,
            rate_limit=rate_limit,
            warn_after=warn_after,
        )
        self._options.check(settings)
        if dead_letter and Address.parse(self.name, dead_letter.queue).could_be(self._address):
            settings.refuse("dead_letter", "another queue than the one consumed", dead_letter)
        self._route = self._choose_route(handler, decode)
        self._gate = Gate(self.name, self._options.requires)
        self._threads = Threads(limiter or trio.CapacityLimiter(self._options.concurrency))
        self._pipeline: Pipeline | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with self.open_client(region=self._address.region) as aws:
            queue = await self._address.resolve(aws)
            given = self._options.visibility_timeout
            attributes = await (queue.attributes_if_allowed() if given else queue.attributes())
            visibility = self._choose_visibility(attributes)
            forwarder = await Forwarder.choose(
                self.name, queue, self._options.dead_letter, attributes
            )
            self._pipeline = Pipeline(
                self.name, self._options, queue, visibility, self.observe, self._gate, forwarder
            )
            self._acknowledger = Acknowledger(self._pipeline)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._acknowledger.run, name=f"{self.name} ack")
                if self._options.heartbeat:
                    nursery.start_soon(Heartbeat(self._pipeline).run, name=f"{self.name} heartbeat")
                if after := self._options.warn_after:
                    nursery.start_soon(warn_of_overdue, self._pipeline, after)
                yield
                nursery.cancel_scope.cancel()

    async def work(self, stopping: trio.Event) -> None:
        pipeline = self._pipeline
        assert pipeline is not None
        pipeline.stopping = stopping
        poller = Poller(pipeline)
        invoker = self._invoker_type(pipeline, self._threads, poller.free)
        # An item is a whole receive, which holds a slot at least, so neither channel can fill up.
        to_convert, received = trio.open_memory_channel[list[Lease]](self._options.capacity)
        to_invoke, converted = trio.open_memory_channel[list[Lease]](self._options.capacity)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(poller.run, to_convert, name=f"{self.name} poll")
                stage = (pipeline, self._route, received, to_invoke)
                nursery.start_soon(convert, *stage, name=f"{self.name} convert")
                nursery.start_soon(invoker.run, converted, name=f"{self.name} invoke")
                nursery.start_soon(pipeline.gate.watch, stopping, name=f"{self.name} requires")
                await stopping.wait()
                poller.stop()
                self._acknowledger.hurry()
        finally:
            pipeline.failures.hand_back()

    async def settle(self) -> None:
        pipeline = self._pipeline
        assert pipeline is not None
        pipeline.failures.hand_back()  # A stuck handler keeps `work` from doing so.
        self._threads.abandon()
        self._acknowledger.hurry()
        try:
            with trio.move_on_after(self.close_timeout / 2):
                await pipeline.leases.wait_until_sent()
            pipeline.queue.abort_batches()  # One that hangs must leave time for another try.
            await pipeline.leases.wait_until_sent()
        finally:
            if unsent := pipeline.leases.unsent:
                text = "%s could not settle %d messages; they reappear when the visibility runs out"
                logger.error(text, self.name, unsent)

    def pause(self) -> None:
        """Take on no more messages, until `resume`. Running handlers finish. Any thread may ask."""
        self._set_paused(True)

    def resume(self) -> None:
        """Take on messages again."""
        self._set_paused(False)

    async def check(self) -> None:
        """Raise if the latest poll failed."""
        if self._pipeline and self._pipeline.poll_error:
            raise AwsError(self._pipeline.poll_error)

    def statistics(self) -> ConsumerStatistics:
        base, pipeline = super().statistics(), self._pipeline
        idle = ConsumerStatistics(
            state=base.state, restarts=base.restarts, paused=self._gate.paused
        )
        if pipeline is None:
            return idle
        undecided = [lease for lease in pipeline.leases if lease.verdict is None]
        return replace(
            idle,
            active_jobs=pipeline.active,
            buffered_events=sum(lease.phase is Phase.WAITING for lease in undecided),
            unsent_verdicts=pipeline.leases.unsent,
            oldest_age=max((pipeline.now() - lease.received_at for lease in undecided), default=0),
        )

    def _set_paused(self, paused: bool) -> None:
        self._gate.paused = paused
        if pipeline := self._pipeline:
            react = pipeline.release_if_paused if paused else self._gate.on_open
            call_in_trio(pipeline.token, react)

    def _choose_route(self, handler: Handler | Router, decode: Decoder | None) -> Route | Router:
        settings, batch = self._settings, self._invoker_type is not Invoker
        if decode is not None and (not callable(decode) or inspect.iscoroutinefunction(decode)):
            settings.refuse("decode", "a plain function", decode)
        if not isinstance(handler, Router):
            return route_to(handler, settings, decode=decode, batch=batch)
        if decode or batch:
            raise ConfigError(f"{settings.subject}: a Router goes with neither decode nor batches")
        return handler

    def _choose_visibility(self, attributes: dict[str, str]) -> int:
        visibility = self._options.visibility_timeout or int(attributes.get("VisibilityTimeout", 0))
        if not visibility:
            text = "%s: the queue's visibility timeout is 0, which hides nothing; using %d s"
            logger.warning(text, self.name, FALLBACK_VISIBILITY)
            visibility = FALLBACK_VISIBILITY
        if not self._options.heartbeat and self._options.batch_wait >= visibility:
            raise ConfigError(
                f"{self._settings.subject}: a part-filled batch would always expire, because "
                f"batch_wait is not below the visibility of {visibility} s; lower it, or turn the "
                "heartbeat on"
            )
        return visibility
