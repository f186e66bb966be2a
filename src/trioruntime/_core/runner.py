"""Drives a tree of components through its phases.

    start:  open, one by one  ->  all work begins
    stop:   all drain  ->  all settle  ->  close, one by one, in reverse

Everything happens in shielded tasks, so the caller's cancellation cannot disturb that order. It
only becomes a request to stop with no time to drain. Each such task waits only for runs of hooks,
and every run has a deadline once the stop has begun. Those deadlines are what bounds the shields.
"""

import contextvars
import itertools
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVarTuple

import trio

from .errors import (
    ComponentError,
    ComponentFailed,
    ConfigError,
    ShutdownStuck,
    StartError,
    StartTimeout,
    describe_error,
    flatten_group,
)
from .hooks import Hooks, check_attributes, observe_safely
from .lifecycle import Lifecycle
from .logs import logger
from .observations import Outcome, Stage
from .reporting import reporting
from .signals import StopRequest, handling_signals
from .states import State, StopReason
from .stop_plan import StopPlan
from .stop_report import component_error
from .threads import call_in_trio
from .validation import Validator
from .watchdog import open_watchdog
from .workers import Milestone, this_process

ArgsT = TypeVarTuple("ArgsT")

GRACE_PERIOD_VARIABLE = "TRIORUNTIME_GRACE_PERIOD"
# One second of a grace period is left for the process to exit, and the stop needs one too.
MIN_GRACE_PERIOD = 2
DEFAULT_STALL_AFTER = 5.0

# The most lines that one component may add to SIGUSR1's report, so that it cannot flood the log.
MAX_WORK_LINES = 1000


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of `App` that are described there. Any other component has the defaults."""

    signals: bool | None = None
    grace_period: float | None = None
    stall_after: float | None = DEFAULT_STALL_AFTER


def grace_period_from_environment() -> float | None:
    """Return the grace period that the operator set, if any.

    Raises:
        ConfigError: The variable is not a number of seconds that is allowed.
    """
    text = os.environ.get(GRACE_PERIOD_VARIABLE, "").strip()
    if not text:
        return None
    validator = Validator("The environment")
    try:
        seconds = float(text)
    except ValueError:
        validator.refuse(GRACE_PERIOD_VARIABLE, "a number of seconds, such as 30", text)
    return validator.between(GRACE_PERIOD_VARIABLE, seconds, MIN_GRACE_PERIOD)


def plan_stop(root: Lifecycle, options: RunOptions) -> StopPlan:
    """Make the plan of the stop, and give *root* and all under it the timeouts that follow."""
    for lifecycle in root.downward():
        check_attributes(lifecycle.component)
        lifecycle.note_flush_timeout()
    plan = StopPlan(root, options.grace_period)
    root.replace_defaults(plan.defaults())
    for lifecycle in root.downward():
        _check_timeouts(lifecycle.component, options)
    return plan


@asynccontextmanager
async def open_runner(root: Lifecycle, options: RunOptions) -> AsyncIterator[None]:
    """Start *root* beside the block, stop it after the block, and raise how that went."""
    plan = plan_stop(root, options)
    escaped: BaseException | None = None
    async with trio.open_nursery() as nursery:
        runner = Runner(root, nursery, options, plan)
        runner.spawn(runner.run)
        # What leaves the block is held back and raised below, or the nursery would group it.
        try:
            with runner.block_scope:
                yield
        except BaseException as error:  # noqa: ASYNC103
            escaped = error
        if escaped is None or not _is_cancellation(escaped):
            runner.stop(root, StopReason.REQUESTED)
            try:
                await root.wait_stopped()
            except BaseException as error:  # noqa: ASYNC103
                escaped = error if escaped is None else escaped
        # This does nothing after a graceful stop. After a cancellation it skips the drain, and the
        # nursery then waits for the shielded tasks to settle and close.
        runner.stop(root, StopReason.CANCELLED, timeout=0)
    if escaped is not None:
        raise escaped
    await trio.lowlevel.checkpoint_if_cancelled()
    if failure := runner.failure():
        raise failure


def _check_timeouts(component: Hooks, options: RunOptions) -> None:
    try:
        component.check_timeouts()
    except ConfigError as error:
        if options.grace_period is not None:
            raise
        # The default is a guess at what the platform allows, which is no ground for a refusal.
        logger.warning("%s does not fit the default grace period: %s", component.name, error)


def _is_cancellation(error: BaseException) -> bool:
    return any(isinstance(leaf, trio.Cancelled) for leaf in flatten_group(error))


def _live(top: Lifecycle) -> list[Lifecycle]:
    """Return *top* and all under it, without those that never started or have stopped."""
    return [each for each in top.downward() if each.has_started and each.state is not State.STOPPED]


def _describe_tree(root: Lifecycle) -> str:
    """Return a line for each component, and an indented line for each thing that it is doing."""
    lines = []
    for lifecycle in root.downward():
        indent = "  " * (len(list(lifecycle.upward())) - 1)
        lines.append(f"{indent}{lifecycle.component.name}: {lifecycle.state}")
        lines.extend(f"{indent}  - {line}" for line in _describe_work(lifecycle))
    return "\n".join(lines)


def _describe_work(lifecycle: Lifecycle) -> Iterator[str]:
    yield from lifecycle.describe_hooks()
    try:
        work = iter(lifecycle.component.describe_work())
        yield from itertools.islice(work, MAX_WORK_LINES)
        if more := sum(1 for _ in work):
            yield f"and {more} more"
    except Exception as error:
        yield f"could not describe its work: {describe_error(error)}"


class Runner:
    """One run of a tree of components.

    Attributes:
        block_scope: Encloses the caller's block. It is cancelled when the whole run fails.
    """

    def __init__(
        self, root: Lifecycle, nursery: trio.Nursery, options: RunOptions, plan: StopPlan
    ) -> None:
        self.plan = plan
        self._options = options
        self._token = trio.lowlevel.current_trio_token()
        self.request = StopRequest()
        self.block_scope = trio.CancelScope()
        self._root = root
        self._errors: list[ComponentError] = []
        self._exit: BaseException | None = None
        self._nursery = nursery
        self._shields: set[trio.CancelScope] = set()
        self._abandoned = False
        self._context = contextvars.copy_context()
        root.start(self)

    @property
    def exit_deadline(self) -> float:
        """When the process must have ended, by `time.monotonic`. Any thread may read it."""
        return self.plan.exit_deadline(self.request.made_at)

    @property
    def stuck(self) -> bool:
        """Whether a task or thread has ignored its cancellation, so that the run may never end."""
        return any(isinstance(error, ShutdownStuck) for error in self._errors)

    def spawn(
        self, fn: Callable[[*ArgsT], Awaitable[None]], *args: *ArgsT, name: str | None = None
    ) -> None:
        """Run `fn(*args)` in a task that the caller's cancellation does not reach."""

        # A KeyboardInterrupt here would leave the other tasks waiting for good, behind shields.
        @trio.lowlevel.enable_ki_protection
        async def shielded() -> None:
            shield = trio.CancelScope(shield=True)
            self._shields.add(shield)
            if self._abandoned:
                shield.cancel()
            try:
                with shield:
                    await fn(*args)
            except BaseException as error:  # noqa: ASYNC103 - no Cancelled gets past the shield
                self._abandon(error)
            self._shields.remove(shield)

        # A handler may be the one that asks for a stop. Its context variables must not reach the
        # tasks of that stop, so each task gets a copy of the context in which the run began.
        name = name or f"{self._root.component.name} runner"
        self._context.copy().run(partial(self._nursery.start_soon, name=name), shielded)

    async def run(self) -> None:
        """Open everything, begin the work, and wait for the stop to end."""
        logger.info("%s %s", self._root.component.name, self.plan.describe())
        async with AsyncExitStack() as stack:
            if self._options.signals:
                await self._take_signals(stack)
            await self._open(self._root, math.inf)
            this_process.note(Milestone.STARTED, self._root.component)
            for lifecycle in _live(self._root):
                # A component is STOPPING here if the start failed, or a stop came during it.
                if lifecycle.state is State.STARTING:
                    lifecycle.mark_running()
            await self._root.wait_stopped()
            if (reporter := reporting.reporter) and reporter.needs_flush():
                # The default limiter may be used up by the threads of stuck handlers.
                limiter = trio.CapacityLimiter(1)
                await trio.to_thread.run_sync(reporter.flush, self.exit_deadline, limiter=limiter)

    def request_stop(self, lifecycle: Lifecycle, timeout: float | None) -> None:
        """Call `stop` from any thread."""
        this_process.note(Milestone.REQUESTED, lifecycle.component)
        if lifecycle is self._root and not trio.lowlevel.in_trio_task():
            self.request.note()
        call_in_trio(self._token, self.stop, lifecycle, StopReason.REQUESTED, timeout)

    @trio.lowlevel.enable_ki_protection
    def stop(self, lifecycle: Lifecycle, reason: StopReason, timeout: float | None = None) -> None:
        """Begin to stop a component and all that is in it, or hurry a stop that has begun."""
        is_first_request = lifecycle.state in (State.STARTING, State.RUNNING)
        if lifecycle is self._root:
            self.plan.begin(trio.current_time() - self.request.begin())
        # The caller may be a callback from another thread, where an error would crash Trio.
        try:
            for each in _live(lifecycle):
                each.begin_stop(reason, timeout)
        except Exception as error:
            self._abandon(error)
        if is_first_request:
            self.spawn(self._shut_down, lifecycle)

    def escalate(self, failed: Lifecycle, *, can_stay_open: bool) -> bool:
        """Stop what cannot go on without *failed*, and return whether that is everything."""
        critical = failed.component.supervision.critical
        if not critical and (can_stay_open or failed is not self._root):
            return False
        to_stop = failed.parent or failed
        while to_stop.parent and to_stop.component.supervision.critical:
            to_stop = to_stop.parent
        self.stop(to_stop, StopReason.FAILED)
        if to_stop is self._root:
            self.block_scope.cancel()
        return to_stop is self._root

    def notice_exit(self, error: BaseException) -> None:
        """Stop if *error* holds a `SystemExit` or the like, which is then raised as it is."""
        for leaf in flatten_group(error):
            if not isinstance(leaf, Exception):
                self._exit = self._exit or leaf
                self.stop(self._root, StopReason.FAILED)
                self.block_scope.cancel()

    def report(self, error: ComponentError) -> None:
        """Record *error*, to be raised once everything has stopped."""
        self._errors.append(error)

    def failure(self) -> BaseException | None:
        """Return the error that says best what went wrong, with the rest attached."""
        if self._exit or not self._errors:
            return self._exit
        # What caused the stop comes before what went wrong during it.
        first, *others = sorted(
            self._errors, key=lambda error: not isinstance(error, StartError | ComponentFailed)
        )
        first._add_errors(others)
        return first

    async def _take_signals(self, stack: AsyncExitStack) -> None:
        def stop(timeout: float | None) -> None:
            this_process.note(Milestone.SIGNALLED, self._root.component)
            self.stop(self._root, StopReason.REQUESTED, timeout)

        await stack.enter_async_context(handling_signals(stop, partial(_describe_tree, self._root)))
        stack.enter_context(open_watchdog(self._options.stall_after, self.request))

    def _abandon(self, cause: BaseException) -> None:
        """End the run at once, because one of the runtime's own tasks has raised *cause*.

        The other tasks may be waiting for that one, behind their shields. Without this they would
        wait for good, and the process would ignore SIGTERM.
        """
        problem = f"was cancelled without an orderly stop, after {describe_error(cause)}"
        error = component_error(ComponentFailed, self._root.component.name, problem, cause)
        logger.error("%s", error, exc_info=cause)
        self.report(error)
        self._abandoned = True
        self.request.begin()
        for lifecycle in _live(self._root):
            lifecycle.abandon()
        for shield in self._shields:
            shield.cancel()
        self.notice_exit(cause)
        self.block_scope.cancel()

    async def _open(self, lifecycle: Lifecycle, deadline: float) -> None:
        """Open a component and then its members, all by *deadline*."""
        if lifecycle.state is not State.STARTING:
            return
        component = lifecycle.component
        began = trio.current_time()
        # Only a timeout that was given to an App bounds its members together. The default does not.
        deadline = min(deadline, began + lifecycle.given.get("start_timeout", math.inf))
        error = await lifecycle.open(min(deadline, began + component.start_timeout))
        if error:
            logger.error("%s", error)
            self.report(error)
            outcome = Outcome.TIMEOUT if isinstance(error, StartTimeout) else Outcome.FAILURE
            observe_safely(component, Stage.START, outcome, trio.current_time() - began)
            self.stop(self._root, StopReason.FAILED)
        for member in lifecycle.members:
            await self._open(member, deadline)
        if lifecycle.state is State.STARTING:
            seconds = trio.current_time() - began
            observe_safely(component, Stage.START, Outcome.SUCCESS, seconds)
            logger.info("%s started in %.3f s", component.name, seconds)

    async def _shut_down(self, top: Lifecycle) -> None:
        # Nothing settles until everything has drained, and nothing closes until everything has
        # settled. A handler can therefore use any component for as long as it runs.
        lifecycles = _live(top)
        for lifecycle in lifecycles:
            await lifecycle.wait_drained()
        for lifecycle in lifecycles:
            lifecycle.begin_settling()
        for lifecycle in lifecycles:
            await lifecycle.wait_settled()
        await self._close(top, math.inf)

    async def _close(self, lifecycle: Lifecycle, deadline: float) -> None:
        """Close a component's members in reverse, and then the component."""
        if not lifecycle.has_started:
            return
        deadline = self.plan.shared_close_deadline(lifecycle, trio.current_time(), deadline)
        for member in reversed(lifecycle.members):
            await self._close(member, deadline)
        await lifecycle.close(self.plan.close(lifecycle, trio.current_time(), deadline))
