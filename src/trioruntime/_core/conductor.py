"""Drives a tree of components through its phases.

    start:  open, one by one  ->  all work begins
    stop:   all drain  ->  all settle  ->  close, one by one, in reverse

Everything happens in shielded tasks, so the caller's cancellation cannot disturb that order: it
only becomes a request to stop with no time to drain. Each such task waits only for steps, and
every step has a deadline once the stop has begun.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeVarTuple

import trio

from .errors import ComponentError, ComponentFailed, StartError, StartTimeout, leaves
from .host import Host
from .lifecycle import leaving_new
from .logs import logger
from .observations import Outcome, Stage
from .signals import stopping_on_signals
from .states import State, StopReason

if TYPE_CHECKING:
    from .component import Component

ArgsT = TypeVarTuple("ArgsT")

# What a member still gets for closing once a hung sibling has used up the App's close_timeout.
LAST_CHANCE = 0.25


@asynccontextmanager
async def conducting(root: Component, *, signals: bool) -> AsyncIterator[None]:
    """Start *root* beside the block, stop it after the block, and raise how that went."""
    escaped: BaseException | None = None
    async with trio.open_nursery() as nursery:
        conductor = Conductor(root, nursery)
        conductor.spawn(conductor.run, signals)
        # What leaves the block is held back and raised below, or the nursery would group it.
        try:
            with conductor.block:
                yield
        except BaseException as error:  # noqa: ASYNC103
            escaped = error
        if escaped is None or not any(isinstance(leaf, trio.Cancelled) for leaf in leaves(escaped)):
            conductor.stop(root, StopReason.REQUESTED)
            try:
                await root._lifecycle.stopped.wait()
            except BaseException as error:  # noqa: ASYNC103
                escaped = error if escaped is None else escaped
        conductor.stop(root, StopReason.CANCELLED, timeout=0)
    if escaped is not None:
        raise escaped
    await trio.lowlevel.checkpoint_if_cancelled()
    if failure := conductor.failure():
        raise failure


class Conductor:
    """One run of a tree of components."""

    def __init__(self, root: Component, nursery: trio.Nursery) -> None:
        self.root = root
        self.token = trio.lowlevel.current_trio_token()
        self.errors: list[ComponentError] = []
        self.block = trio.CancelScope()
        self._exit: BaseException | None = None
        self._nursery = nursery
        self._context = contextvars.copy_context()
        with leaving_new:
            for each in root._lifecycle.downward():
                if each.state is State.NEW:
                    each.host = Host(each.component, self)
                    each.move_to(State.STARTING)

    def spawn(
        self, fn: Callable[[*ArgsT], Awaitable[None]], *args: *ArgsT, name: str | None = None
    ) -> None:
        # A KeyboardInterrupt here would leave the other tasks waiting for good, behind shields.
        @trio.lowlevel.enable_ki_protection
        async def shielded() -> None:
            with trio.CancelScope(shield=True):
                await fn(*args)

        # Whoever asks for a stop, a handler say, must not lend its context variables to it.
        start_soon = partial(self._nursery.start_soon, name=name or f"{self.root.name} conductor")
        self._context.copy().run(start_soon, shielded)

    async def run(self, signals: bool) -> None:
        stop = partial(self.stop, self.root, StopReason.REQUESTED)
        async with stopping_on_signals(stop) if signals else nullcontext():
            await self._open(self.root, math.inf)
            for host in self._live_hosts(self.root):
                if host.component.state is State.STARTING:
                    host.component._lifecycle.move_to(State.RUNNING)
                    host.begin_work()
            await self.root._lifecycle.stopped.wait()

    @trio.lowlevel.enable_ki_protection
    def stop(self, component: Component, reason: StopReason, timeout: float | None = None) -> None:
        """Begin to stop *component* and all that is in it, or hurry a stop that has begun."""
        first = component.state in (State.STARTING, State.RUNNING)
        for host in self._live_hosts(component):
            host.begin_stop(reason, timeout)
        if first:
            self.spawn(self._shut_down, component)

    def escalate(self, failed: Component, *, can_stay_open: bool) -> bool:
        """Stop what cannot go on without *failed*, and return whether that is everything."""
        if not failed.supervision.critical and (can_stay_open or failed is not self.root):
            return False
        victim = failed.app or failed
        while victim.app and victim.supervision.critical:
            victim = victim.app
        self.stop(victim, StopReason.FAILED)
        if victim is self.root:
            self.block.cancel()
        return victim is self.root

    def notice_exit(self, error: BaseException) -> None:
        """Stop if *error* holds a `SystemExit` or the like, which is then raised as it is."""
        for leaf in leaves(error):
            if not isinstance(leaf, Exception):
                self._exit = self._exit or leaf
                self.stop(self.root, StopReason.FAILED)
                self.block.cancel()

    def failure(self) -> BaseException | None:
        """Return the error that says best what went wrong, with the rest attached."""
        if self._exit or not self.errors:
            return self._exit
        first, *others = sorted(
            self.errors, key=lambda error: not isinstance(error, StartError | ComponentFailed)
        )
        first.errors = (*first.errors, *others)
        return first

    def _live_hosts(self, component: Component) -> list[Host]:
        tree = component._lifecycle.downward()
        return [each.host for each in tree if each.host and each.state is not State.STOPPED]

    async def _open(self, component: Component, deadline: float) -> None:
        lifecycle, began = component._lifecycle, trio.current_time()
        if lifecycle.host is None or component.state is not State.STARTING:
            return
        deadline = min(deadline, began + lifecycle.given.get("start_timeout", math.inf))
        error = await lifecycle.host.open(min(deadline, began + component.start_timeout))
        if error:
            logger.error("%s", error)
            self.errors.append(error)
            outcome = Outcome.TIMEOUT if isinstance(error, StartTimeout) else Outcome.FAILURE
            component.observe(Stage.START, outcome, seconds=trio.current_time() - began)
            self.stop(self.root, StopReason.FAILED)
        for member in lifecycle.members:
            await self._open(member, deadline)
        if lifecycle.state is State.STARTING:
            seconds = trio.current_time() - began
            component.observe(Stage.START, Outcome.SUCCESS, seconds=seconds)
            logger.info("%s started in %.3f s", component.name, seconds)

    async def _shut_down(self, component: Component) -> None:
        hosts = self._live_hosts(component)
        for host in hosts:
            await host.wait_drained()
        for host in hosts:
            host.begin_settling()
        for host in hosts:
            await host.wait_settled()
        await self._close(component, math.inf)

    async def _close(self, component: Component, deadline: float) -> None:
        lifecycle = component._lifecycle
        if lifecycle.host is None:
            return
        if lifecycle.members and "close_timeout" in lifecycle.given:
            deadline = min(deadline, trio.current_time() + component.close_timeout)
        for member in reversed(lifecycle.members):
            await self._close(member, deadline)
        last_chance = trio.current_time() + LAST_CHANCE
        await lifecycle.host.close(max(deadline, last_chance) + component.flush_timeout)
