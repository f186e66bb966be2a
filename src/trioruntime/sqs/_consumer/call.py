"""One call of the handler, from the fetch of its payloads to the ending of each of its messages."""

import math
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import trio

from ... import Outcome, Stage
from ..._core.context import current_message_id
from ..._core.unawaited import (
    WatchedCall,
    check_finished_handler,
    raise_if_unfinished,
    unstarted_calls,
)
from ..._messaging.message import Message
from ..._messaging.routes import Route
from ...aws import AwsError
from ...lowlevel import split_failure
from .backlog import Backlog
from .content import Decoded, Deferred, Undecodable
from .context import ConsumerContext
from .endings import EndingRecorder
from .failures import FailurePolicy
from .fifo_batch import FifoBatch, fifo_messages
from .gates import Permit
from .lease import Lease
from .middleware import Chain
from .threads import HandlerThreads
from .verdicts import SUCCESS, Cause, Ending


class Call(msgspec.Struct, eq=False):
    """The messages that were taken for one call, and how far that has got.

    Attributes:
        runs_in_drain: Whether the handler begins even if the stop has begun by then.
        is_last_chance: Whether it was started during the drain, as its messages cannot go back.
        admitted: Under limits, the messages that have their permits.
        running: The messages that the handler has, from when it begins.
        began: When the handler began.
        waits: How many waits for its payloads or for a thread it is in.
        endings: How each message's try ended. A message that had no try is missing.
    """

    batch: list[Lease]
    permit: Permit
    runs_in_drain: bool
    is_last_chance: bool
    admitted: Container[Lease] | None = None
    running: Sequence[Lease] = ()
    began: float = math.inf
    waits: int = 0
    endings: dict[Lease, Ending] = msgspec.field(default_factory=dict)

    def shrink(self, batch: list[Lease]) -> None:
        self.batch = batch

    def admit(self, admitted: Container[Lease]) -> None:
        self.admitted = admitted

    def begin(self, running: Sequence[Lease], now: float) -> None:
        self.running = running
        self.began = now

    def count_wait(self, change: int) -> None:
        self.waits += change


Run = Callable[[Call, trio.lowlevel.Task, trio.CancelScope], Awaitable[None]]


class Caller:
    """Makes the calls of one consumer, each in the task and the cancel scope that it is given.

    Attributes:
        running: The call in each task whose handler has begun, oldest first.
        waiting: The cancel scope of each call that waits for its payloads or for a thread.
        progress_at: When a handler last began.
        threads: Runs the blocking handlers.
    """

    def __init__(
        self,
        context: ConsumerContext,
        backlog: Backlog,
        failures: FailurePolicy,
        threads: HandlerThreads,
        stopping: trio.Event,
    ) -> None:
        self.running: dict[trio.lowlevel.Task, Call] = {}
        self.waiting: dict[Call, trio.CancelScope | None] = {}
        self.progress_at = context.now()
        self._context = context
        self._backlog = backlog
        self._failures = failures
        self._recorder = EndingRecorder(context, failures, stopping)
        self.threads = threads
        self._stopping = stopping
        self._fifo = context.queue.address.fifo
        self._takes_list = context.options.batching.takes_list
        self._timeout = context.options.handler_timeout
        self._middleware = context.options.middleware or ()

    async def prepare(self, call: Call) -> None:
        """Fetch and decode the bodies that the convert stage has left, side by side."""
        with self.counted_as_waiting(call, None):
            async with trio.open_nursery() as nursery:
                for lease in call.batch:
                    if isinstance(lease.content, Deferred) and lease.may_run(self._context.now()):
                        name = f"{self._context.name} fetch"
                        nursery.start_soon(self._resolve, call, lease, lease.content, name=name)

    def note_progress(self) -> None:
        self.progress_at = self._context.now()

    def cancel_waits(self, *, every: bool) -> None:
        """Cancel each fetch, and each wait for a thread unless its call runs in the drain."""
        for call, scope in self.waiting.items():
            if scope is None:
                for lease in call.batch:
                    if isinstance(lease.content, Deferred):
                        lease.content.cancel()
            elif every or not call.runs_in_drain:
                scope.cancel()

    async def run_with_limiter(
        self, run: Run, call: Call, task: trio.lowlevel.Task, scope: trio.CancelScope
    ) -> None:
        """Call *run*, but a `def` handler first waits for a token of the user's `limiter`."""
        limiter = self.threads.limiter
        routes = (each.content.route for each in call.batch if type(each.content) is Decoded)
        if limiter is None or all(route.is_async for route in routes):
            await run(call, task, scope)
            return
        with self.counted_as_waiting(call, scope):
            await limiter.acquire()
        try:
            if not scope.cancel_called:
                await run(call, task, scope)
        finally:
            limiter.release()

    async def run(self, call: Call, task: trio.lowlevel.Task, scope: trio.CancelScope) -> None:
        """Call the handler, if any message can run. However this ends, `endings` is filled in."""
        # The stop may have begun since this task was woken, or during a fetch or a wait.
        if self._stopping.is_set() and not call.runs_in_drain:
            return
        batch = call.batch
        began = self._context.now()
        if len(batch) > 1 or not (type(batch[0].content) is Decoded and batch[0].may_run(began)):
            batch = self._judge_unrunnable(call)
            if not batch:
                return
        self.progress_at = began
        call.begin(batch, began)
        for lease in batch:
            lease.begin(scope)
        if self._timeout:
            scope.deadline = began + self._timeout
        self.running[task] = call
        unstarted: set[WatchedCall] = set()
        unstarted_calls.set(unstarted)
        returned = False
        failure = chain = None
        try:
            content = batch[0].content
            assert type(content) is Decoded
            route = content.route
            if not self._takes_list:
                current_message_id.set(batch[0].received.first_id)
            if self._middleware:
                handle = partial(self._call_route, call, scope, route)
                chain = Chain(self._middleware, handle, batch)
                await chain.run(self._messages(batch, chain.failures))
            else:
                if self._takes_list:
                    result = await self._call_route(call, scope, route, self._messages(batch))
                else:
                    # This is the common case, so there is no coroutine in between.
                    argument = Message(batch[0]) if route.wants_message else content.body
                    if route.is_async:
                        result = await route.handler(argument)
                    else:
                        result = await self._call_handler(call, scope, route, argument)
                if result is not None:
                    raise_if_unfinished(result)
                    result = None
                if unstarted:
                    await check_finished_handler()
            returned = True
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is raised again below
            # An exception group may hold both the handler's own failure and a cancellation.
            to_propagate, failure = split_failure(raised)
            if to_propagate is not None:
                raise to_propagate from to_propagate.__cause__  # noqa: ASYNC104
        finally:
            del self.running[task]
            absorbed = chain.failures if chain else None
            self._recorder.record(
                call.endings, batch, task, call.began, returned, failure, absorbed
            )
            # An error's traceback refers to this frame. The cycle would keep the message in memory.
            failure = to_propagate = None
            if chain:
                chain.failures.clear()
            if self._timeout:
                # The scope is reused, and this deadline must not cancel the next handler.
                scope.deadline = math.inf

    async def _resolve(self, call: Call, lease: Lease, deferred: Deferred) -> None:
        if self._stopping.is_set() and not call.is_last_chance:
            return
        began = self._context.now()
        outcome = Outcome.CANCELLED  # It stays so unless the body is decoded or fails.
        try:
            if content := await deferred.resolve(lease.received):
                lease.converted(content)
                outcome = Outcome.SUCCESS
                if isinstance(content, Undecodable) and content.is_failure:
                    error = content.error
                    outcome = error.outcome if isinstance(error, AwsError) else Outcome.FAILURE
        finally:
            self._context.observe(Stage.CONVERT, outcome, seconds=self._context.now() - began)

    def _judge_unrunnable(self, call: Call) -> list[Lease]:
        """Give an ending to each message that cannot run and need not wait. Return the runnable."""
        now = self._context.now()

        def can_run(lease: Lease) -> bool:
            if call.admitted is not None and lease not in call.admitted:
                return False
            return type(lease.content) is Decoded and lease.may_run(now)

        runnable, refused = self._backlog.runnable(call.batch, can_run)
        for lease in refused:
            content = lease.content
            if lease.expires_at <= now:
                lease.replace_given(None)
                call.endings[lease] = Ending(Cause.LEASE_LOST)
            elif lease.given is not None or lease.verdict is not None:
                # It was rejected in an earlier call, and has waited for its turn in its group.
                call.endings[lease] = SUCCESS
            elif lease.is_convicted:
                call.endings[lease] = Ending(Cause.KILLED)
            elif isinstance(content, Undecodable) and content.is_failure:
                self._failures.report([lease], content.error)
                lease.clear_suspicion()
                call.endings[lease] = Ending(Cause.FAILURE, content.error)
            elif isinstance(content, Undecodable):
                call.endings[lease] = SUCCESS
        return runnable

    def _messages(self, batch: list[Lease], failed: Container[Lease] = ()) -> Any:
        if not self._takes_list:
            return Message(batch[0])
        return fifo_messages(batch, failed) if self._fifo else [Message(lease) for lease in batch]

    def _call_route(self, call: Call, scope: trio.CancelScope, route: Route, given: Any) -> Any:
        """Call the handler with the message or list that the innermost middleware has *given*."""
        if self._fifo and isinstance(given, list):
            given = FifoBatch(given)
            if not given:
                return _skip()
        if call.began == math.inf and not call.waits:
            # Middleware has cancelled an earlier wait for a thread, and is trying again.
            self._start_timeout(call, scope)
        return self._call_handler(call, scope, route, route.argument(given))

    def _call_handler(
        self, call: Call, scope: trio.CancelScope, route: Route, argument: Any
    ) -> Any:
        """Return the awaitable that runs the handler."""
        if route.is_async:
            return route.handler(argument)
        return self.threads.run(route.handler, argument, partial(self._held_back, call, scope))

    @contextmanager
    def counted_as_waiting(self, call: Call, scope: trio.CancelScope | None) -> Iterator[None]:
        # Middleware may run the members of a batch side by side, so a call can have several waits.
        self.waiting[call] = scope
        call.count_wait(+1)
        try:
            yield
        finally:
            call.count_wait(-1)
            if not call.waits:
                del self.waiting[call]

    @contextmanager
    def _held_back(self, call: Call, scope: trio.CancelScope) -> Iterator[None]:
        """Keep a wait for a thread from counting towards the handler's timeout."""
        scope.deadline = math.inf
        if self._stopping.is_set() and not call.runs_in_drain:
            scope.cancel()
        call.begin(call.running, math.inf)
        with self.counted_as_waiting(call, scope):
            yield
        if not call.waits:
            self._start_timeout(call, scope)

    def _start_timeout(self, call: Call, scope: trio.CancelScope) -> None:
        call.begin(call.running, self._context.now())
        if self._timeout:
            scope.deadline = call.began + self._timeout


async def _skip() -> None:
    """Take the place of a handler whose messages are all held back."""
