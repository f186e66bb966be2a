"""The consumer, which creates the stages and their shared state, and fits them to the lifecycle.

The poll, convert and invoke stages run in `work`, which a stop cancels and a failure restarts. The
acknowledge and heartbeat stages run in `open`, so that verdicts still reach SQS after that.
"""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Unpack

import trio

from ... import Component, ConfigError, Need, State, Statistics, gauge
from ..._core.component import lifecycle_of, members_of
from ..._core.workers import Milestone, this_process
from ..._messaging.decoders import Decoder
from ..._messaging.gate import Gate
from ..._messaging.hooks import hooks_of
from ..._messaging.routes import Handler, Route, Router, route_to
from ...aws import AwsComponent, AwsError
from ...lowlevel import Validator, current_deadline, get_logger
from .._queue import Address
from .acknowledge import Acknowledger
from .capacity import Slots
from .convert import Converter
from .gates import Gates, Pause
from .idle import IdleWatch
from .invoke import Invoker
from .lease import Lease
from .lease_states import HandlerState
from .needs import consumer_needs
from .options import OPTION_NAMES, ConsumerOptions, Options
from .overdue import warn_of_overdue
from .parts import ConsumerParts, create_parts
from .poll import Poller
from .threads import HandlerThreads

logger = get_logger("trioruntime")


@dataclass(frozen=True, kw_only=True)
class ConsumerStatistics(Statistics):
    """`active_jobs` counts running handlers, and `buffered_events` messages that wait for one.

    Attributes:
        unsent_verdicts: Deletes and releases that have not reached SQS yet.
        oldest_age: The seconds for which the oldest message with no verdict has been held.
        waiting_messages: How many wait in memory for a limit. It is `None` without limits.
        parked_messages: How many of the queue's are in the limits' table, up to 100,000. Every
            replica reports the same number. It is `None` without a shared limit.
    """

    unsent_verdicts: int = 0
    oldest_age: float = 0
    paused: bool = False
    waiting_messages: int | None = gauge(description="Messages that wait in memory for a limit")
    parked_messages: int | None = gauge(description="Messages that are parked in the limits' table")


class Consumer(AwsComponent):
    """Calls *handler* for each message of *queue*: a name, URL or ARN.

    The annotation of the handler's one parameter says how the body is decoded. Returning
    acknowledges the message, and raising fails it. A plain `def` handler runs in a thread.
    A handler that is cancelled, or reads `message.stopping` as true, must call `message.ack()` if
    it finishes all the same. `ConsumerOptions` describes the *options*.
    """

    backend = "sqs"
    _takes_list = False
    _acknowledger: Acknowledger

    def __init__(
        self, queue: str, handler: Handler | Router, **options: Unpack[ConsumerOptions]
    ) -> None:
        self._address = Address.parse(type(self).__name__, queue)
        self.default_name = self._address.name
        self.queue_name = self._address.name
        inherited: dict[str, Any] = dict(options)
        own = {name: inherited.pop(name) for name in options if name in OPTION_NAMES}
        super().__init__(**inherited)
        self._validator = Validator(self)
        self._options = Options.checked(self._validator, own)
        dead_letter, limiter = self._options.dead_letter, self._options.limiter
        if dead_letter and Address.parse(self.name, dead_letter.queue).could_be(self._address):
            expected = "another queue than the one consumed"
            self._validator.refuse("dead_letter", expected, dead_letter)
        self._route = self._choose_route(handler, self._options.decode)
        self._handler_hooks = hooks_of(handler)
        if limiter is not None and all(route.is_async for route in self._route._leaves()):
            text = "%s: limiter has no effect, because no handler is a plain def; use concurrency"
            logger.warning(text, self.name)
        self._pause = Pause()
        self._gates = Gates()
        self._gates.add(self._pause)
        self._threads = HandlerThreads(limiter)
        self._parts: ConsumerParts | None = None
        self._invoker: Invoker | None = None
        self._idle: IdleWatch | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._fit_polls_into_grace_period()
        hooks = self._handler_hooks
        async with (
            hooks.open(self.queue_name),
            self.open_client(region=self._address.region) as aws,
        ):
            parts = self._parts = await create_parts(
                self, self._address, self._options, hooks, self._gates, self._pause, aws
            )
            self._acknowledger = Acknowledger(parts)
            if seconds := self._options.stop_when_idle:
                self._idle = IdleWatch(seconds, parts, self._stop_if_all_idle)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._acknowledger.run, name=f"{self.name} ack")
                if parts.limiter is not None:
                    nursery.start_soon(parts.limiter.run, name=f"{self.name} limits")
                if parts.heartbeat is not None:
                    nursery.start_soon(parts.heartbeat.run, name=f"{self.name} heartbeat")
                if warn_after := self._options.warn_after:
                    nursery.start_soon(warn_of_overdue, parts.context, parts.leases, warn_after)
                with self._gates.watching(self._reset_idle_if_closed):
                    yield
                parts.failures.log.flush(everything=True)
                nursery.cancel_scope.cancel()

    async def work(self, stopping: trio.Event) -> None:
        parts = self._parts
        assert parts is not None
        context = parts.context
        # Every part gets the lifecycle's own `stopping` event. A copy would be set one scheduler
        # tick later, and a poll or a handler could begin in between.
        parts.leases.link_handlers(parts.handler_link(stopping))
        self._acknowledger.follow_stop(stopping)
        slots = Slots(self._options.slots, on_released=parts.may_poll_changed)
        converter = Converter(context, self._route)
        invoker = Invoker(parts, slots, self._threads, converter.convert_now, stopping)
        self._invoker = invoker
        poller = Poller(
            parts,
            slots=slots,
            idle=self._idle,
            screen=invoker.screen,
            on_closed_poll=invoker.dispatch,
            stopping=stopping,
        )
        # A channel item is a whole receive, which holds at least one slot. So a channel with room
        # for an item for each message is never full, and the stages use `send_nowait`.
        to_convert, received = trio.open_memory_channel[list[Lease]](self._options.max_held)
        to_invoke, converted = trio.open_memory_channel[list[Lease]](self._options.max_held)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(poller.run, to_convert, name=f"{self.name} poll")
                nursery.start_soon(converter.run, received, to_invoke, name=f"{self.name} convert")
                nursery.start_soon(invoker.run, converted, name=f"{self.name} invoke")
                nursery.start_soon(parts.requirements.run, stopping, name=f"{self.name} requires")
                await stopping.wait()
                # The poller closes its channel after its last poll, and each later stage ends when
                # its input does. The nursery then waits for the running handlers.
                invoker.stop()
                poller.stop()
                self._acknowledger.send_now()
        finally:
            parts.failures.decide_remaining()
            if self._idle is not None:
                self._idle.reset(context.now())

    async def settle(self) -> None:
        parts = self._parts
        assert parts is not None
        # `work` does this as it ends, but a stuck handler keeps it from ending.
        parts.failures.decide_remaining()
        if parts.limiter is not None:
            parts.limiter.keep_permits()
        self._threads.abandon()
        self._acknowledger.send_now()
        try:
            with trio.move_on_at((trio.current_time() + current_deadline()) / 2):
                await parts.leases.wait_until_sent()
            # A call that hangs is aborted halfway, which leaves time for another attempt.
            parts.context.queue.abort_batches()
            await parts.leases.wait_until_sent()
            if parts.limiter is not None:
                await parts.limiter.finish()
                await parts.leases.wait_until_sent()
        finally:
            if unsent := parts.leases.unsent:
                text = "%s could not settle %d messages; they reappear when the visibility runs out"
                logger.error(text, self.name, unsent)

    def pause(self) -> None:
        """Take on no more messages, until `resume`. Running handlers finish. Any thread may ask."""
        self._pause.set(paused=True)

    def resume(self) -> None:
        """Take on messages again."""
        self._pause.set(paused=False)

    async def check(self) -> None:
        """Raise if the latest poll or use of a limit failed, or if no handler ends or begins."""
        if self._parts and self._parts.limiter and self._parts.limiter.error:
            raise RuntimeError(f"its limits cannot be reached: {self._parts.limiter.error}")
        if self._parts and self._parts.polls.error:
            raise AwsError(self._parts.polls.error)
        warn_after = self._options.warn_after
        if self._invoker and warn_after and (seconds := self._invoker.stalled_for()) >= warn_after:
            raise RuntimeError(f"every handler's slot has been held for {seconds:.0f} s")

    def describe_work(self) -> Iterable[str]:
        """Return each running handler's message ID, age and current line, oldest first."""
        return self._invoker.describe_handlers() if self._invoker else ()

    def describe_needs(self) -> Iterator[Need | Component]:
        return consumer_needs(self._address, self._client_region, self._route, self._options)

    def statistics(self) -> ConsumerStatistics:
        base = super().statistics()
        idle = ConsumerStatistics(
            state=base.state,
            restarts=base.restarts,
            paused=self._gates.is_paused,
            waiting_messages=None,
            parked_messages=None,
        )
        parts = self._parts
        if parts is None:
            return idle
        if limiter := parts.limiter:
            idle = replace(
                idle, waiting_messages=limiter.lines.count, parked_messages=limiter.parked
            )
        undecided = [lease for lease in parts.leases if lease.verdict is None]
        now = parts.context.now()
        return replace(
            idle,
            active_jobs=parts.concurrency.active - (self._invoker.waiting if self._invoker else 0),
            buffered_events=sum(each.handler_state is HandlerState.WAITING for each in undecided),
            unsent_verdicts=parts.leases.unsent,
            oldest_age=max((now - lease.received_at for lease in undecided), default=0),
        )

    def _reset_idle_if_closed(self) -> None:
        if self._idle is not None and not self._gates.allow_polls:
            self._idle.reset(trio.current_time())

    def _stop_if_all_idle(self) -> None:
        root = _root_of(self)
        if root.state is State.RUNNING and all(idle.is_idle for idle in _idle_watches(root)):
            logger.info("%s is stopping, because its queues are empty", root.name)
            this_process.note(Milestone.FINISHED, root)
            root.request_stop()

    def _fit_polls_into_grace_period(self) -> None:
        """Keep the stop from aborting a poll, which could leave messages hidden."""
        drain = self.shutdown_timeout
        fitting = self._options.with_polls_within(drain)
        if fitting is not self._options:
            self._options = fitting
            text = "%s: wait_time is shortened to %d s, because the drain has only %.1f s"
            logger.info(text, self.name, self._options.wait_time, drain)

    def _choose_route(self, handler: Handler | Router, decode: Decoder | None) -> Route | Router:
        validator = self._validator
        batch = self._takes_list
        if not isinstance(handler, Router):
            return route_to(handler, validator, decode=decode, batch=batch)
        if decode or batch:
            raise ConfigError(f"{validator.subject}: a Router goes with neither decode nor batches")
        return handler


def gated_by(consumer: Consumer, gate: Gate) -> AbstractContextManager[None]:
    """Within the block, *consumer* polls and begins a handler only if *gate* allows it."""
    return consumer._gates.adding(gate)


def _root_of(component: Component) -> Component:
    *_, root = lifecycle_of(component).upward()
    assert isinstance(root.component, Component)
    return root.component


def _idle_watches(component: Component) -> Iterator[IdleWatch]:
    """Yield the watch of each consumer at or under *component* that has `stop_when_idle`."""
    if isinstance(component, Consumer) and component._idle and component.state is not State.STOPPED:
        yield component._idle
    for member in members_of(component):
        yield from _idle_watches(member)
