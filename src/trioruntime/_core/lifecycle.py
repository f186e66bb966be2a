"""The state of one component, and the runs of its hooks from the start to the close."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVarTuple

import trio

from . import stop_report
from .context import hook_deadline, running_components
from .errors import ComponentError, ShutdownError, StartError, StartTimeout, describe_error
from .hook_run import HookRun, Limit
from .hooks import Hooks, backend_error, observe_safely
from .logs import RepeatedFault, logger
from .observations import Outcome, Stage
from .restarts import Restarter
from .signals import StopRequest
from .states import NEXT_STATES, State, Status, StopReason
from .stop_plan import StopPlan
from .stop_report import component_error
from .tree import Observers, TreeNode

ArgsT = TypeVarTuple("ArgsT")

# The seconds after which a health check is cancelled. A check outlives the probe that began it,
# and later probes share it. Otherwise every probe of a frozen database would add another check.
CHECK_TIMEOUT = 60
TIMEOUT_ERRORS = (TimeoutError, trio.TooSlowError)

# Another thread may ask for a stop just as the run begins. Whichever takes this lock first moves
# the whole tree out of NEW, so that the tree either starts or stops unstarted, and never half.
_leaving_new = threading.RLock()


@trio.lowlevel.disable_ki_protection
async def _call_unprotected(hook: Callable[[], Awaitable[None]]) -> None:
    """Let Ctrl-C break into a component's code, though not into the runtime's around it."""
    await hook()


class Supervisor(Protocol):
    """The part of `Runner` that a lifecycle uses. Its methods are described there."""

    @property
    def plan(self) -> StopPlan: ...

    @property
    def request(self) -> StopRequest: ...

    @property
    def exit_deadline(self) -> float: ...

    @property
    def stuck(self) -> bool: ...

    def spawn(
        self, fn: Callable[[*ArgsT], Awaitable[None]], *args: *ArgsT, name: str | None = None
    ) -> None: ...

    def stop(
        self, lifecycle: Lifecycle, reason: StopReason, timeout: float | None = None
    ) -> None: ...

    def request_stop(self, lifecycle: Lifecycle, timeout: float | None) -> None: ...

    def escalate(self, failed: Lifecycle, *, can_stay_open: bool) -> bool: ...

    def notice_exit(self, error: BaseException) -> None: ...

    def report(self, error: ComponentError) -> None: ...


class Lifecycle(TreeNode):
    """Runs the hooks of one component, each in a task of its own.

    It is kept apart from `Component`, so that a subclass is free to name its own attributes.
    The runner calls `start`, `open`, `mark_running`, `begin_stop`, `wait_drained`,
    `begin_settling`, `wait_settled` and `close`, in that order. A member and its App can be
    stopping at once, so each phase of the stop may be entered twice.
    """

    # This is set by `start`, and only a lifecycle that has started runs any hook.
    _runner: Supervisor

    def __init__(self, component: Hooks, given: Mapping[str, Any], observers: Observers) -> None:
        super().__init__(component, given, observers)
        self.state = State.NEW
        self.stop_reason: StopReason | None = None
        self.has_started = False  # It has been STARTING.
        self.has_run = False  # It has been RUNNING.
        self._restarter = Restarter(component)
        self._abandoned = False
        self._is_open = False
        self._crashed = False  # A task in the background of `open` has raised.
        self._crash_was_fatal = False  # That crash stopped the whole run.
        self._failed_checks = RepeatedFault(logger)
        self._stop_began = 0.0
        self._start_ended = trio.Event()
        self._stopping = trio.Event()
        self._may_close = trio.Event()
        self._stopped = trio.Event()
        self._opening = HookRun("opening")
        self._working = HookRun("working")
        self._checking = HookRun("checking its health")
        self._settling = HookRun("settling")
        self._closing = HookRun("closing")

    @property
    def restarts(self) -> int:
        return self._restarter.count

    @property
    def run_is_stuck(self) -> bool:
        """Whether any component of this run has ignored its cancellation."""
        return self.has_started and self._runner.stuck

    @property
    def grace_period(self) -> float:
        return self._runner.plan.grace_period

    @property
    def exit_deadline(self) -> float:
        """When the process must have ended, by `time.monotonic`. Any thread may read it."""
        return self._runner.exit_deadline if self.has_started else math.inf

    def drain_is_over(self, now: float) -> bool:
        """Say whether the work is past the deadline of a stop. Any thread may ask.

        The component must have started. *now* is the time on the clock of its run.
        """
        if self.state in (State.STOPPING, State.STOPPED):
            return now >= self._working.deadline()
        # Trio's thread has not seen a request, but the watchdog or another thread may have.
        made_at = self._runner.request.made_at
        return made_at is not None and time.monotonic() - made_at >= self.component.shutdown_timeout

    def describe_hooks(self) -> list[str]:
        """Say which hooks are running, and at which lines."""
        # The closing run lasts for as long as the component is open, and only waits until then.
        waiting = self._closing if self._is_open else None
        return [run.describe() for run in self._runs() if run.running and run is not waiting]

    async def wait_start_ended(self) -> None:
        """Wait until the component is RUNNING, or has stopped without getting there."""
        await self._start_ended.wait()

    async def wait_stopped(self) -> None:
        await self._stopped.wait()

    def start(self, runner: Supervisor) -> None:
        """Attach this component and all under it to *runner*, and become STARTING if NEW."""
        with _leaving_new:
            if self.state is State.NEW:
                self._runner = runner
                self.has_started = True
                self._move_to(State.STARTING)
            for member in self.members:
                member.start(runner)

    def request_stop(self, timeout: float | None) -> None:
        """Stop this component and all under it. Any thread may call this."""
        self._stop_unstarted()
        # The component has now left NEW, one way or the other, so `has_started` cannot change.
        if self.has_started:
            self._runner.request_stop(self, timeout)

    async def open(self, deadline: float) -> StartError | None:
        """Open the component, and return the error if it failed."""
        name = self.component.name
        run = self._opening
        allowed = deadline - trio.current_time()
        run.limit(deadline)
        self._begin(run, self._hold_open)
        await run.wait()
        # `open` may have set `backend`, so it is checked again.
        bad_backend = backend_error(self.component)
        if bad_backend:
            self.component._forget_backend()
        if error := run.error or bad_backend:
            problem = f"failed to start: {describe_error(error)}"
            return component_error(StartError, name, problem, error)
        # A stop also cancels the opening, and that is no timeout.
        if run.waiting_at and self.state is State.STARTING:
            problem = f"did not start within {allowed:.3g} s; it was waiting at {run.waiting_at}"
            return component_error(StartTimeout, name, problem)
        return None

    def mark_running(self) -> None:
        """Become RUNNING, and begin the work."""
        self._move_to(State.RUNNING)
        self._begin(self._working, self._work)

    async def check(self, timeout: float) -> Status:
        """Wait up to *timeout* for the check in progress, or else for a new one."""
        if self._restarter.is_down or self.state is not State.RUNNING:
            return Status.DOWN
        if not self._checking.running:
            self._checking = HookRun(self._checking.doing)
            self._checking.limit(trio.current_time() + max(CHECK_TIMEOUT, timeout))
            self._begin(self._checking, self._check)
        run = self._checking
        with trio.move_on_after(timeout):
            await run.wait()
        # The work may have failed, or the stop begun, during the wait.
        if self._restarter.is_down or self.state is not State.RUNNING:
            return Status.DOWN
        if run.running or run.cut_short or isinstance(run.error, TIMEOUT_ERRORS):
            return Status.TIMEOUT
        return Status.UP if run.error is None else Status.DOWN

    def begin_stop(self, reason: StopReason, timeout: float | None) -> None:
        """Tell the work to stop. A later call can only shorten the drain."""
        now = trio.current_time()
        if self.state is not State.STOPPING:
            self._move_to(State.STOPPING)
            self._stop_began = now
            self._stopping.set()
            self._opening.limit(now)
            # A check that was stuck long ago, and has since ended, is no fault of this stop.
            if not self._checking.running:
                self._checking = HookRun(self._checking.doing)
            self._checking.limit(now)
            self._working.limit(*self._runner.plan.drain(self, now))
        # This component may have begun to stop alone, before the stop of the whole tree began.
        for run in (self._opening, self._checking, self._working):
            run.limit(*self._runner.plan.drain_end())
        if self.stop_reason is None or reason is StopReason.CANCELLED:
            self.stop_reason = reason
        if timeout is not None:
            self._working.limit(now + timeout)

    async def wait_drained(self) -> None:
        for run in (self._opening, self._checking, self._working):
            await run.wait()

    def begin_settling(self) -> None:
        self._settling.limit(*self._runner.plan.settle(self, trio.current_time()))
        if self._is_open and not self._settling.begun:
            self._begin(self._settling, self.component.settle)

    async def wait_settled(self) -> None:
        await self._settling.wait()

    async def close(self, limit: Limit) -> None:
        """Close the component within its own `close_timeout`, and within *limit*."""
        # A component that is stuck in its opening may close long after *limit* has passed.
        if self._closing.begun:
            self._closing.limit(*limit)
        self._may_close.set()
        await self._closing.wait()
        if self.state is not State.STOPPED:
            self._report_stop()
            self._move_to(State.STOPPED)

    def abandon(self) -> None:
        """Cancel every hook at once and become STOPPED. This calls none of the component's code."""
        self._abandoned = True
        self.stop_reason = StopReason.FAILED
        self._stopping.set()
        self._may_close.set()
        for run in self._runs():
            run.abandon()
        if self.state is not State.STOPPING:
            self._move_to(State.STOPPING)
        self._move_to(State.STOPPED)

    def _runs(self) -> tuple[HookRun, ...]:
        return self._opening, self._checking, self._working, self._settling, self._closing

    def _move_to(self, state: State) -> None:
        assert state in NEXT_STATES[self.state], f"{self.state} cannot become {state}"
        self.state = state
        if state is State.RUNNING:
            self.has_run = True
        if state in (State.RUNNING, State.STOPPED):
            self._start_ended.set()
        if state is State.STOPPED:
            self._stopped.set()

    def _stop_unstarted(self) -> None:
        with _leaving_new:
            if self.state is State.NEW:
                self.stop_reason = StopReason.REQUESTED
                self._move_to(State.STOPPED)
            for member in self.members:
                member._stop_unstarted()

    def _begin(self, run: HookRun, hook: Callable[[], Awaitable[None]]) -> None:
        run.begin()
        self._runner.spawn(self._run_hook, run, hook, name=f"{self.component.name} {run.doing}")

    async def _run_hook(self, run: HookRun, hook: Callable[[], Awaitable[None]]) -> None:
        running_components.set((*running_components.get(), self.component))
        hook_deadline.set(self._open_deadline if run is self._opening else run.deadline)
        self._start_watcher(run)
        try:
            with run.scope:
                await _call_unprotected(hook)
        except BaseException as error:  # noqa: ASYNC103
            # Only once the run is abandoned can a Cancelled get past the task's shield.
            if self._abandoned:
                raise
            self._runner.notice_exit(error)
            run.finish(error)
        run.finish()

    def _open_deadline(self) -> float:
        """Return the deadline of the code in `open`, its background tasks included."""
        return self._closing.deadline() if self._closing.begun else self._opening.deadline()

    def _start_watcher(self, run: HookRun) -> None:
        task = trio.lowlevel.current_task()
        timeout = self._runner.plan.unwind_timeout(self)
        self._runner.spawn(run.watch, self.component.name, task, timeout)

    async def _hold_open(self) -> None:
        """Enter `open` and, much later, leave it. Both must happen in one task.

        The closing run's scope has to enclose the context manager, so it lies inside the opening
        run's scope for the whole life of the component.
        """
        error = None
        try:
            with self._closing.scope:
                async with self.component.open():
                    await self._stay_open()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._closing.finish(error)

    async def _stay_open(self) -> None:
        # `open` may get through although its run was being cancelled. It still gets a proper close,
        # because this shield keeps that cancellation out. The closing run's deadline bounds it.
        self._closing.shield()
        self._closing.begin()
        self._is_open = True
        self._start_watcher(self._closing)
        self._opening.finish()
        try:
            await self._may_close.wait()
        finally:
            self._is_open = False
            plan, now = self._runner.plan, trio.current_time()
            self._closing.limit(plan.own_close_deadline(self, now))
            if self.state is State.STOPPED:
                self._closing.limit(plan.late_close_deadline(self, now))
            # Only a nursery inside `open` can cancel the wait, and it does when a task has raised.
            if not self._may_close.is_set():
                self._crashed = True
                self._crash_was_fatal = self._runner.escalate(self, can_stay_open=False)
                self._runner.stop(self, StopReason.FAILED, timeout=0)

    async def _check(self) -> None:
        try:
            await self.component.check()
        except Exception as error:
            name = self.component.name
            self._failed_checks.warning("%s is not healthy: %s", name, describe_error(error))
            raise

    async def _work(self) -> None:
        if failure := await self._restarter.run(self._stopping):
            self._report(failure, fatal=self._runner.escalate(self, can_stay_open=True))

    def _report_stop(self) -> None:
        seconds = trio.current_time() - self._stop_began
        name = self.component.name
        errors = list(stop_report.stuck_errors(name, self._runs()))
        may_have_raised = [self._working, self._settling]
        if self._crashed:
            errors.append(stop_report.crash_error(name, self._closing, has_run=self.has_run))
        elif self._closing.begun:
            may_have_raised.append(self._closing)
            errors += stop_report.overrun_errors(name, self._closing)
        errors += stop_report.raised_errors(name, may_have_raised)
        for error in errors:
            self._report(error, fatal=self._crash_was_fatal or isinstance(error, ShutdownError))
        drain_overran = self._working.cut_short and self.component.drains
        outcome, remark = stop_report.summarize_stop(
            self.stop_reason, errors, self._settling, self._closing, drain_overran=drain_overran
        )
        # A component whose turn to open never came has nothing to report.
        if self._opening.begun:
            observe_safely(self.component, Stage.SHUTDOWN, outcome, seconds)
            level = logging.WARNING if outcome is Outcome.TIMEOUT else logging.INFO
            logger.log(level, "%s stopped in %.3f s%s", name, seconds, remark)

    def _report(self, error: ComponentError, fatal: bool) -> None:
        logger.error("%s", error, exc_info=error.cause)
        if fatal:
            self._runner.report(error)
