"""The base of everything that runs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Self, TypedDict, cast

import trio

from .conductor import conducting
from .errors import LifecycleError, StartError
from .health import Health, Statistics, Status, worst
from .host import enclosing
from .lifecycle import Lifecycle, leaving_new
from .logs import logger, worth_logging
from .observations import OUTCOMES, STAGES, Observation, Observer, Outcome, Stage
from .settings import Settings
from .signals import in_main_task, in_main_thread
from .states import State, StopReason
from .supervision import Supervision
from .threads import call_in_trio

if TYPE_CHECKING:
    from .app import App

MAX_NAME = 128
NAME_RULE = f"1 to {MAX_NAME} printable characters, with no '/'"
PROBE_OUTCOMES = {
    Status.UP: Outcome.SUCCESS,
    Status.DOWN: Outcome.FAILURE,
    Status.TIMEOUT: Outcome.TIMEOUT,
}


def is_name(name: object) -> bool:
    if not isinstance(name, str):
        return False
    return 0 < len(name) <= MAX_NAME and name.isprintable() and "/" not in name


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

    A subclass overrides any of `open`, `work`, `settle`, `check` and `statistics`. A timeout or
    *supervision* left at `None` takes the enclosing App's, or else the default.

    Args:
        name: The label for logs, metrics and health. It must not vary with the data.
        start_timeout: Seconds for `open` to reach its `yield`; 30 by default.
        shutdown_timeout: Seconds for `work` to drain before it is cancelled; 15 by default.
        close_timeout: Seconds for `settle`, and again for closing; 5 by default.
        supervision: What happens when `work` raises.
        readiness: Whether this component's health counts towards its App's.
        observers: Callables that receive each `Observation`.

    Attributes:
        default_name: For subclasses: the name if none is given.
        default_readiness: For subclasses: *readiness* if none is given.
        backend: For subclasses: the constant `backend` tag of their observations.
        drains: For subclasses: if false, `work` is cancelled as soon as the stop begins.
        flush_timeout: For subclasses: seconds for a last flush, which add to `close_timeout`.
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
        settings = Settings.of(self)
        if not is_name(self.name):
            settings.refuse("name", NAME_RULE, name)
        settings.instance("readiness", self.readiness, bool)
        given: dict[str, Any] = {}
        if start_timeout is not None:
            given["start_timeout"] = settings.positive("start_timeout", start_timeout)
        if shutdown_timeout is not None:
            given["shutdown_timeout"] = settings.between("shutdown_timeout", shutdown_timeout, 0)
        if close_timeout is not None:
            given["close_timeout"] = settings.positive("close_timeout", close_timeout)
        if supervision is not None:
            given["supervision"] = settings.instance("supervision", supervision, Supervision)
        observers = settings.observers("observers", observers)
        self._lifecycle = Lifecycle(self, given, observers, name_is_given=name is not None)
        self._lifecycle.gather_observers()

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
        return self._lifecycle.app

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
        """
        lifecycle = self._lifecycle

        async def report_start() -> None:
            await lifecycle.start_ended.wait()
            if lifecycle.has_run:
                task_status.started(self)

        if self.state in (State.NEW, State.STOPPED):  # `_conducting` refuses the latter.
            async with self._conducting(may_take_signals=True):
                await report_start()
                await lifecycle.stopped.wait()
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
        async with self._conducting(may_take_signals=False):
            await self._lifecycle.start_ended.wait()
            if self._lifecycle.has_run:
                yield self
        self._require_started()

    def request_stop(self, *, timeout: float | None = None) -> None:
        """Begin a graceful stop, from any thread. *timeout* shortens the drain."""
        if timeout is not None:
            Settings(f"{self.name}.request_stop").between("timeout", timeout, 0)
        with leaving_new:
            for each in self._lifecycle.downward():
                if each.state is State.NEW:
                    each.stop_reason = StopReason.REQUESTED
                    each.move_to(State.STOPPED)
        if host := self._lifecycle.host:
            conductor = host.conductor
            call_in_trio(conductor.token, conductor.stop, self, StopReason.REQUESTED, timeout)

    async def stop(self) -> None:
        """Request a stop and wait until the component is STOPPED. Errors go to `serve`."""
        inside = any(self._lifecycle in each._lifecycle.upward() for each in enclosing.get())
        if inside and self.state is not State.STOPPED:
            raise LifecycleError(
                f"{self.name} cannot wait for its own stop from inside; call request_stop() instead"
            )
        self.request_stop()
        await self._lifecycle.stopped.wait()

    async def health(self, *, timeout: float = 1.0) -> Health:
        """Join the state with `check`, waiting up to *timeout*. Only RUNNING can be UP."""
        Settings(f"{self.name}.health").positive("timeout", timeout)
        await trio.lowlevel.checkpoint_if_cancelled()
        began, host, members = trio.current_time(), self._lifecycle.host, self._lifecycle.members
        found: dict[str, Health] = {}

        async def probe(member: Component) -> None:
            found[member.name] = await member.health(timeout=timeout)

        async with trio.open_nursery() as nursery:
            for member in members:
                nursery.start_soon(probe, member)
            own = await host.check(timeout) if host else Status.DOWN
        if self.state is not State.RUNNING:
            own = Status.DOWN
        status = worst([own, *(found[each.name].status for each in members if each.readiness)])
        self.observe(Stage.READINESS, PROBE_OUTCOMES[status], seconds=trio.current_time() - began)
        components = {member.name: found[member.name] for member in members}
        return Health(status=status, state=self.state, components=components)

    def statistics(self) -> Statistics:
        """Return a snapshot of what the component holds."""
        host = self._lifecycle.host
        return Statistics(state=self.state, restarts=host.restarts if host else 0)

    def observe(self, stage: str, outcome: str, *, seconds: float = 0.0, count: int = 1) -> None:
        """Tell the observers. *stage* must be a `Stage`, and *outcome* an `Outcome`."""
        lifecycle = self._lifecycle
        if not lifecycle.observers:
            return
        observation = Observation(
            self.name,
            self.backend,
            STAGES.get(stage) or Settings(self.name).choice("stage", stage, Stage),
            OUTCOMES.get(outcome) or Settings(self.name).choice("outcome", outcome, Outcome),
            seconds,
            count,
        )
        for observer in lifecycle.observers:
            try:
                observer(observation)
            except Exception:
                lifecycle.observer_errors += 1
                if worth_logging(lifecycle.observer_errors):
                    logger.exception("An observer of %s failed", self.name)

    def open(self) -> AbstractAsyncContextManager[None]:
        """Hold this component's resources. The exit is shielded, within `close_timeout`."""
        return contextlib.nullcontext()

    async def work(self, stopping: trio.Event) -> None:
        """Take in work until *stopping* is set, then finish what has begun and return."""

    async def settle(self) -> None:
        """Hand back unfinished work. This runs after every drain, and before anything closes."""

    async def check(self) -> None:
        """Raise if the component is not fit for work."""

    def _conducting(self, *, may_take_signals: bool) -> AbstractAsyncContextManager[None]:
        if not trio.lowlevel.in_trio_task():
            raise LifecycleError(
                f"{self.name} runs on Trio; from asyncio, use trioruntime.bridge.running_in_asyncio"
            )
        if self.state is not State.NEW:
            raise LifecycleError(f"{self.name} is {self.state}, and runs only once; make a new one")
        if self.app is not None:
            raise LifecycleError(f"{self.name} is a member of {self.app.name}; run that instead")
        signals = self._lifecycle.signals
        if signals and not in_main_thread():
            raise LifecycleError(f"{self.name} has signals=True, which needs the main thread")
        if signals is None:
            signals = may_take_signals and in_main_thread() and in_main_task()
        return conducting(self, signals=signals)

    def _require_started(self) -> None:
        if not self._lifecycle.has_run:
            raise StartError(f"{self.name} stopped before it had started", component=self.name)


def require_component(subject: str, given: object) -> None:
    if not isinstance(given, Component):
        hint = "; call the factory, as in create_app()" if callable(given) else ""
        raise TypeError(
            f"{subject} takes an App or a Component, not a {type(given).__name__}{hint}"
        )
