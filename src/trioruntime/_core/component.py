"""The base of everything that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Self, TypedDict, cast

import trio

from .context import running_components
from .errors import LifecycleError, StartError
from .hooks import observe_safely
from .lifecycle import Lifecycle
from .needs import Need
from .observations import OUTCOMES, STAGES, Observation, Observer, Outcome, Stage
from .runner import RunOptions, grace_period_from_environment, open_runner, plan_stop
from .signals import in_main_task, in_main_thread
from .states import Health, State, Statistics, Status, StopReason
from .supervision import Supervision
from .validation import MAX_NAME, NAME_RULE, Validator, is_name

if TYPE_CHECKING:
    from .app import App

PROBE_OUTCOMES = {
    Status.UP: Outcome.SUCCESS,
    Status.DOWN: Outcome.FAILURE,
    Status.TIMEOUT: Outcome.TIMEOUT,
}


class ComponentOptions(TypedDict, total=False):
    """The options that every component takes, for `**options: Unpack[ComponentOptions]`."""

    name: str | None
    start_timeout: float | None
    shutdown_timeout: float | None
    close_timeout: float | None
    supervision: Supervision | None
    readiness: bool | None
    observers: Iterable[Observer]


class Component:
    """Something that opens, works, drains and closes, once.

    A subclass overrides any of `open`, `work`, `settle`, `check`, `check_timeouts`, `statistics`,
    `describe_work` and `describe_needs`. A timeout or *supervision* left at `None` takes the
    enclosing App's, or else the default.

    Args:
        name: The label for logs, metrics and health. It must not vary with the data.
        start_timeout: Seconds for `open` to reach its `yield`; 30 by default.
        shutdown_timeout: Seconds for `work` to drain before it is cancelled. By default it is all
            that the grace period leaves, which is 19 of 30 seconds.
        close_timeout: Seconds for `settle`, and again for closing. By default they share what the
            drain leaves of the grace period.
        supervision: What happens when `work` raises.
        readiness: Whether this component's health counts towards its App's.
        observers: Callables that receive each `Observation`.

    Attributes:
        default_name: For subclasses: the name if none is given.
        default_readiness: For subclasses: *readiness* if none is given.
        backend: For subclasses: the constant `backend` tag of their observations.
        drains: For subclasses: if false, `work` is cancelled as soon as the stop begins.
        flush_timeout: For subclasses: seconds for a last flush, which add to `close_timeout`.
            Set on the class, it is a default, which shrinks to fit the grace period.
        app_observers: For subclasses: observers to add to the App that this component joins.
    """

    default_name = ""
    default_readiness = True
    backend = "runtime"
    drains = True
    flush_timeout = 0.0
    app_observers: Sequence[Observer] = ()

    def __init__(
        self,
        *,
        name: str | None = None,
        start_timeout: float | None = None,
        shutdown_timeout: float | None = None,
        close_timeout: float | None = None,
        supervision: Supervision | None = None,
        readiness: bool | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        default_name = re.sub(r"[^\w.-]", "", self.default_name) or type(self).__name__.lower()
        self.name = default_name[:MAX_NAME] if name is None else name
        self.readiness = self.default_readiness if readiness is None else readiness
        if not is_name(self.name):
            Validator(type(self).__name__).refuse("name", NAME_RULE, name)
        validator = Validator(self)
        validator.instance("readiness", self.readiness, bool)
        given: dict[str, Any] = {} if name is None else {"name": name}
        if start_timeout is not None:
            given["start_timeout"] = validator.positive("start_timeout", start_timeout)
        if shutdown_timeout is not None:
            given["shutdown_timeout"] = validator.between("shutdown_timeout", shutdown_timeout, 0)
        if close_timeout is not None:
            given["close_timeout"] = validator.positive("close_timeout", close_timeout)
        if supervision is not None:
            given["supervision"] = validator.instance("supervision", supervision, Supervision)
        observers = validator.observers("observers", observers)
        self._lifecycle = Lifecycle(self, given, observers)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.state}>"

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the component is stopping; `None` until it is."""
        return self._lifecycle.stop_reason

    @property
    def app(self) -> App | None:
        """The App of which this is a member."""
        parent = self._lifecycle.parent
        return None if parent is None else cast("App", parent.component)

    @property
    def start_timeout(self) -> float:
        return cast(float, self._lifecycle.setting("start_timeout"))

    @property
    def shutdown_timeout(self) -> float:
        return cast(float, self._lifecycle.setting("shutdown_timeout"))

    @property
    def close_timeout(self) -> float:
        return cast(float, self._lifecycle.setting("close_timeout"))

    @property
    def supervision(self) -> Supervision:
        return cast(Supervision, self._lifecycle.setting("supervision"))

    async def serve(self, *, task_status: trio.TaskStatus[Self] = trio.TASK_STATUS_IGNORED) -> None:
        """Start, run until stopped, and close. As the main task, stop on SIGTERM and SIGINT.

        If cancelled, it skips the drain, still settles and closes, and then lets the cancellation
        through. A second call starts nothing, and returns once the first has started.

        Raises:
            StartError: Something failed to open, or did not in time.
            ComponentFailed: A critical component failed for good.
            ShutdownError: Something failed to stop cleanly.
            LifecycleError: The component has already stopped.
            ConfigError: A setting or a subclass's attribute is not allowed. Nothing has opened.
        """
        lifecycle = self._lifecycle

        async def report_start() -> None:
            await lifecycle.wait_start_ended()
            if lifecycle.has_run:
                task_status.started(self)

        # `_open_runner` refuses a component that is STOPPED.
        if self.state in (State.NEW, State.STOPPED):
            async with self._open_runner(may_take_signals=True):
                await report_start()
                await lifecycle.wait_stopped()
        else:
            await report_start()
        if task_status is not trio.TASK_STATUS_IGNORED or self.stop_reason is StopReason.FAILED:
            self._require_started()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Start on entry and stop gracefully on exit, raising what `serve` would.

        An exception from the block passes through unchanged. If the component fails, the block
        is cancelled.
        """
        async with self._open_runner(may_take_signals=False):
            await self._lifecycle.wait_start_ended()
            if self._lifecycle.has_run:
                yield self
        self._require_started()

    def request_stop(self, *, timeout: float | None = None) -> None:
        """Begin a graceful stop, from any thread. *timeout* shortens the drain."""
        if timeout is not None:
            Validator(f"{self.name}.request_stop").between("timeout", timeout, 0)
        self._lifecycle.request_stop(timeout)

    async def stop(self) -> None:
        """Request a stop and wait until the component is STOPPED. Errors go to `serve`."""
        inside = any(
            self._lifecycle in each._lifecycle.upward() for each in running_components.get()
        )
        if inside and self.state is not State.STOPPED:
            raise LifecycleError(
                f"{self.name} cannot wait for its own stop from inside; call request_stop() instead"
            )
        self.request_stop()
        await self._lifecycle.wait_stopped()

    async def health(self, *, timeout: float = 1.0) -> Health:
        """Join the state with `check`, waiting up to *timeout*. Only RUNNING can be UP."""
        Validator(f"{self.name}.health").positive("timeout", timeout)
        await trio.lowlevel.checkpoint_if_cancelled()
        began = trio.current_time()
        members = members_of(self)
        found: dict[str, Health] = {}

        async def probe(member: Component) -> None:
            found[member.name] = await member.health(timeout=timeout)

        async with trio.open_nursery() as nursery:
            for member in members:
                nursery.start_soon(probe, member)
            own = await self._lifecycle.check(timeout)
        # The stop may have begun while the members were being probed.
        if self.state is not State.RUNNING:
            own = Status.DOWN
        status = Status.worst(
            [own, *(found[each.name].status for each in members if each.readiness)]
        )
        observe_safely(self, Stage.READINESS, PROBE_OUTCOMES[status], trio.current_time() - began)
        components = {member.name: found[member.name] for member in members}
        return Health(status=status, state=self.state, components=components)

    def statistics(self) -> Statistics:
        """Return a snapshot of what the component holds."""
        return Statistics(state=self.state, restarts=self._lifecycle.restarts)

    @property
    def is_observed(self) -> bool:
        """Whether it has any observer. If not, the work of making a tag can be skipped."""
        return bool(self._lifecycle.observers)

    def observe(
        self, stage: str, outcome: str, *, seconds: float = 0.0, count: int = 1, route: str = ""
    ) -> None:
        """Tell the observers. *stage* must be a `Stage`, and *outcome* an `Outcome`."""
        # The tags are checked even with no observer, or a mistake would show only in production.
        known_stage = STAGES.get(stage) or Validator(self.name).choice("stage", stage, Stage)
        known_outcome = OUTCOMES.get(outcome) or Validator(self.name).choice(
            "outcome", outcome, Outcome
        )
        if self._lifecycle.observers:
            self._lifecycle.notify_observers(
                Observation(
                    self.name, self.backend, known_stage, known_outcome, seconds, count, route
                )
            )

    def open(self) -> AbstractAsyncContextManager[None]:
        """Hold this component's resources. The exit is shielded, within `close_timeout`."""
        return contextlib.nullcontext()

    async def work(self, stopping: trio.Event) -> None:
        """Take in work until *stopping* is set, then finish what has begun and return."""

    async def settle(self) -> None:
        """Hand back unfinished work. This runs after every drain, and before anything closes."""

    async def check(self) -> None:
        """Raise if the component is not fit for work."""

    def check_timeouts(self) -> None:
        """Raise `ConfigError` if a setting does not fit the timeouts that the grace period leaves.

        This is called before anything opens. If no grace period was given, the error is only
        logged, as a warning.
        """

    def describe_work(self) -> Iterable[str]:
        """Return a line for each piece of work in progress, for the report that SIGUSR1 logs.

        The lines go into the log, so they must hold no secret and no message body.
        """
        return ()

    def describe_needs(self) -> Iterable[Need | Component]:
        """Yield a `Need` for each thing that it uses outside the process, and each member it uses.

        `trioruntime describe` and `run --local` call this before anything opens, so it must do no
        I/O.
        """
        return ()

    def _open_runner(self, *, may_take_signals: bool) -> AbstractAsyncContextManager[None]:
        if not trio.lowlevel.in_trio_task():
            raise LifecycleError(
                f"{self.name} runs on Trio; from asyncio, use trioruntime.bridge.running_in_asyncio"
            )
        if self.state is not State.NEW:
            raise LifecycleError(f"{self.name} is {self.state}, and runs only once; make a new one")
        if self.app is not None:
            raise LifecycleError(f"{self.name} is a member of {self.app.name}; run that instead")
        options = self._run_options()
        if options.signals and not in_main_thread():
            raise LifecycleError(f"{self.name} has signals=True, which needs the main thread")
        if options.signals is None:
            signals = may_take_signals and in_main_thread() and in_main_task()
            options = dataclasses.replace(options, signals=signals)
        # The operator knows what the platform was given, so the variable outranks the argument.
        # It is not meant for an App that another component runs by itself.
        if not running_components.get() and (seconds := grace_period_from_environment()):
            options = dataclasses.replace(options, grace_period=seconds)
        return open_runner(self._lifecycle, options)

    def _run_options(self) -> RunOptions:
        return RunOptions()

    def _forget_backend(self) -> None:
        """Keep a `backend` that was refused out of the observations of the failed start."""
        self.backend = Component.backend

    def _take_name(self, name: str) -> None:
        self.name = name

    def _require_started(self) -> None:
        if not self._lifecycle.has_run:
            raise StartError(f"{self.name} stopped before it had started", component=self.name)


def require_component(subject: str, given: object) -> None:
    if not isinstance(given, Component):
        hint = "; call the factory, as in create_app()" if callable(given) else ""
        raise TypeError(
            f"{subject} takes an App or a Component, not a {type(given).__name__}{hint}"
        )


def current_component() -> Component | None:
    """Return the component whose hook, or a task or thread under it, is running this code."""
    components: tuple[Component, ...] = running_components.get()
    return components[-1] if components else None


def members_of(component: Component) -> tuple[Component, ...]:
    return tuple(cast(Component, member.component) for member in component._lifecycle.members)


def lifecycle_of(component: Component) -> Lifecycle:
    """Return the lifecycle of *component*, for the command line, the fixtures and the bridge."""
    return component._lifecycle


def describe_stop(root: Component) -> tuple[str, dict[str, float]]:
    """Return the plan of the stop as a line and in seconds, or raise as `serve` would."""
    options = root._run_options()
    grace_period = grace_period_from_environment() or options.grace_period
    plan = plan_stop(root._lifecycle, dataclasses.replace(options, grace_period=grace_period))
    return plan.describe(), {"grace_period": plan.grace_period, **plan.phases()}


def is_initialized(component: Component) -> bool:
    """Say whether the constructor of *component* has called `super().__init__()`."""
    return hasattr(component, "_lifecycle")
