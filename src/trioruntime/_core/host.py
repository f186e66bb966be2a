"""Runs the code of one component: each hook as a step, in a task of its own."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import trio

from .errors import (
    ComponentError,
    ComponentFailed,
    ShutdownError,
    ShutdownStuck,
    StartError,
    StartTimeout,
    describe,
    leaves,
)
from .health import Status
from .logs import logger, worth_logging
from .observations import Outcome, Stage
from .states import State, StopReason
from .step import Step

if TYPE_CHECKING:
    from .component import Component
    from .conductor import Conductor

ErrorT = TypeVar("ErrorT", bound=ComponentError)

# A check outlives the probe that began it, or every probe of a frozen database would add another.
CHECK_TIMEOUT = 60
TIMEOUTS = (TimeoutError, trio.TooSlowError)

# The components whose code is running: more than one if a component runs another by itself.
enclosing: ContextVar[tuple[Component, ...]] = ContextVar("enclosing", default=())


@trio.lowlevel.disable_ki_protection
async def _interruptibly(hook: Callable[[], Awaitable[None]]) -> None:
    """Let Ctrl-C break into a component's code, though not into the runtime's around it."""
    await hook()


class Host:
    """One component during its run. The conductor calls the phases, in the order given here.

    A member and its App can be stopping at once, so each phase of the stop may be entered twice.
    """

    def __init__(self, component: Component, conductor: Conductor) -> None:
        self.component = component
        self.conductor = conductor
        self.is_open = False
        self.restarts = 0
        self._lifecycle = component._lifecycle
        self._down = False  # Its work has raised, and has not been restarted.
        self._crashed = False  # A task in the background of `open` has raised.
        self._fatal = False  # That crash stopped the whole run.
        self._failed_checks = 0
        self._stop_began = 0.0
        self._stopping = trio.Event()
        self._may_close = trio.Event()
        self._opening = Step("opening")
        self._working = Step("working")
        self._checking = Step("checking its health")
        self._settling = Step("settling")
        self._closing = Step("closing")

    async def open(self, deadline: float) -> StartError | None:
        """Open the component, and return the error if it failed."""
        began, step = trio.current_time(), self._opening
        step.limit(deadline)
        self._begin(step, self._hold_open)
        await step.wait()
        if step.error is not None:
            return self._error(StartError, f"failed to start: {describe(step.error)}", step.error)
        if step.waiting_at and self.component.state is State.STARTING:
            allowed = f"{deadline - began:.3g} s"
            problem = f"did not start within {allowed}; it was waiting at {step.waiting_at}"
            return self._error(StartTimeout, problem)
        return None

    def begin_work(self) -> None:
        self._begin(self._working, self._supervise)

    async def check(self, timeout: float) -> Status:
        """Wait up to *timeout* for the check in progress, or else for a new one."""
        if self._down or self.component.state is not State.RUNNING:
            return Status.DOWN
        if not self._checking.running:
            self._checking = Step(self._checking.doing)
            self._checking.limit(trio.current_time() + max(CHECK_TIMEOUT, timeout))
            self._begin(self._checking, self._check)
        step = self._checking
        with trio.move_on_after(timeout):
            await step.wait()
        if self._down or self.component.state is not State.RUNNING:
            return Status.DOWN
        if step.running or step.cut_short or isinstance(step.error, TIMEOUTS):
            return Status.TIMEOUT
        return Status.UP if step.error is None else Status.DOWN

    def begin_stop(self, reason: StopReason, timeout: float | None) -> None:
        """Tell the work to stop. A later call can only shorten the drain."""
        now = trio.current_time()
        if self.component.state is not State.STOPPING:
            self._lifecycle.move_to(State.STOPPING)
            self._stop_began = now
            self._stopping.set()
            self._opening.limit(now)
            if not self._checking.running:  # One that was stuck long ago is no fault of the stop.
                self._checking = Step(self._checking.doing)
            self._checking.limit(now)
            drain = self.component.shutdown_timeout if self.component.drains else 0
            self._working.limit(now + drain)
        if self._lifecycle.stop_reason is None or reason is StopReason.CANCELLED:
            self._lifecycle.stop_reason = reason
        if timeout is not None:
            self._working.limit(now + timeout)

    async def wait_drained(self) -> None:
        for step in (self._opening, self._checking, self._working):
            await step.wait()

    def begin_settling(self) -> None:
        if self.is_open and not self._settling.begun:
            self._settling.limit(trio.current_time() + self.component.close_timeout)
            self._begin(self._settling, self.component.settle)

    async def wait_settled(self) -> None:
        await self._settling.wait()

    async def close(self, deadline: float) -> None:
        """Close the component within its own `close_timeout`, and by *deadline*."""
        self._closing.limit(deadline)
        self._may_close.set()
        await self._closing.wait()
        if self.component.state is not State.STOPPED:
            self._report_stop()
            self._lifecycle.move_to(State.STOPPED)

    def _begin(self, step: Step, hook: Callable[[], Awaitable[None]]) -> None:
        step.begun = True
        self.conductor.spawn(self._perform, step, hook, name=f"{self.component.name} {step.doing}")

    async def _perform(self, step: Step, hook: Callable[[], Awaitable[None]]) -> None:
        enclosing.set((*enclosing.get(), self.component))
        self._watch(step)
        try:
            with step.scope:
                await _interruptibly(hook)
        except BaseException as error:  # noqa: ASYNC103 (no Cancelled gets past the shield)
            self.conductor.notice_exit(error)
            step.finish(error)
        step.finish()

    def _watch(self, step: Step) -> None:
        name, task = self.component.name, trio.lowlevel.current_task()
        self.conductor.spawn(step.watch, name, task, self.component.close_timeout)

    async def _hold_open(self) -> None:
        """Take the opening step and, much later, the closing one: `open` needs a single task."""
        step, error = self._closing, None
        try:
            with step.scope:
                async with self.component.open():
                    await self._stay_open()
        except BaseException as raised:
            error = raised
            raise
        finally:
            step.finish(error)

    async def _stay_open(self) -> None:
        # An `open` that got through, though it was being cancelled, still gets a proper close.
        self._closing.scope.shield = True
        self._closing.begun = self.is_open = True
        self._watch(self._closing)
        self._opening.finish()
        try:
            await self._may_close.wait()
        finally:
            self.is_open = False
            allowed = self.component.flush_timeout + self.component.close_timeout
            self._closing.limit(trio.current_time() + allowed)
            if not self._may_close.is_set():  # A task in the background of `open` has crashed.
                self._crashed = True
                self._fatal = self.conductor.escalate(self.component, can_stay_open=False)
                self.conductor.stop(self.component, StopReason.FAILED, timeout=0)

    async def _check(self) -> None:
        try:
            await self.component.check()
        except Exception as error:
            self._failed_checks += 1
            if worth_logging(self._failed_checks):
                logger.warning("%s is not healthy: %s", self.component.name, describe(error))
            raise
        self._failed_checks = 0

    async def _supervise(self) -> None:
        name, supervision = self.component.name, self.component.supervision
        failures = 0
        while True:
            began = trio.current_time()
            try:
                await self.component.work(self._stopping)
                return
            except Exception as error:
                if self._stopping.is_set():
                    raise
                self._down = True
                recovered = trio.current_time() - began >= supervision.reset_after
                failures = 1 if recovered else failures + 1
                if failures > supervision.restarts:
                    problem = f"failed for good after {failures - 1} restarts: {describe(error)}"
                    fatal = self.conductor.escalate(self.component, can_stay_open=True)
                    self._report(self._error(ComponentFailed, problem, error), fatal)
                    return
                delay = supervision.backoff.delay(failures)
                logger.exception("%s crashed; restarting it in %.1f s", name, delay)
            with trio.move_on_after(delay):
                await self._stopping.wait()
                return
            self._down = False
            self.restarts += 1
            self.component.observe(Stage.RESTART, Outcome.SUCCESS, seconds=delay)

    def _report_stop(self) -> None:
        component, seconds = self.component, trio.current_time() - self._stop_began
        errors = list(self._shutdown_errors())
        for error in errors:
            self._report(error, fatal=self._fatal or isinstance(error, ShutdownError))
        overran = self._working.cut_short and component.drains
        if component.stop_reason is StopReason.CANCELLED:
            outcome, remark = Outcome.CANCELLED, " (cancelled)"
        elif errors:
            outcome, remark = Outcome.FAILURE, ", with errors"
        elif overran or self._settling.cut_short:
            cut = "its drain ran out of time" if overran else "it ran out of time to settle"
            outcome, remark = Outcome.TIMEOUT, f"; {cut}, and the rest was cancelled"
        else:
            outcome, remark = Outcome.SUCCESS, ""
        if self._opening.begun:
            component.observe(Stage.SHUTDOWN, outcome, seconds=seconds)
            level = logging.WARNING if outcome is Outcome.TIMEOUT else logging.INFO
            logger.log(level, "%s stopped in %.3f s%s", component.name, seconds, remark)

    def _shutdown_errors(self) -> Iterator[ComponentError]:
        for step in (self._opening, self._checking, self._working, self._settling, self._closing):
            if step.stuck:
                problem = f"ignored its cancellation while {step.doing}, at {step.waiting_at}"
                yield self._error(ShutdownStuck, problem)
        failed = [self._working, self._settling]
        if self._crashed:
            cause = self._closing.error or RuntimeError("its `open` was cancelled from within")
            kind = ComponentFailed if self._lifecycle.has_run else StartError
            yield self._error(kind, f"crashed in the background: {describe(cause)}", cause)
        elif self._closing.begun:
            failed.append(self._closing)
            if self._closing.scope.cancelled_caught and not self._closing.stuck:
                problem = f"did not close in time; it was waiting at {self._closing.waiting_at}"
                yield self._error(ShutdownError, problem)
        for step in failed:
            if step.error is not None:
                yield self._as_shutdown_error(step.error, step.doing)

    def _as_shutdown_error(self, error: BaseException, doing: str) -> ShutdownError:
        own, *others = leaves(error)
        if isinstance(own, ShutdownError) and not others:
            own.component = own.component or self.component.name
            return own
        problem = f"failed to stop cleanly while {doing}: {describe(error)}"
        return self._error(ShutdownError, problem, error)

    def _error(
        self, kind: type[ErrorT], problem: str, cause: BaseException | None = None
    ) -> ErrorT:
        error = kind(f"{self.component.name} {problem}", component=self.component.name)
        if cause is not None:
            error.__cause__, *error.errors = leaves(cause)
        return error

    def _report(self, error: ComponentError, fatal: bool) -> None:
        logger.error("%s", error, exc_info=error.__cause__)
        if fatal:
            self.conductor.errors.append(error)
