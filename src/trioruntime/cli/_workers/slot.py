"""The member of the parent's App that keeps one worker running."""

import dataclasses
import signal
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import trio

from ... import Component, State, Supervision
from ..._core.workers import Answer, Milestone
from ...lowlevel import Notifier, get_logger
from .._exit import EXIT_STUCK
from .._serve import EXIT_FAILED_SHUTDOWN, EXIT_FAILED_START
from .child import Child

logger = get_logger("trioruntime.workers")


class WorkerDied(Exception):
    """A worker ended without being asked to. The App restarts its slot, after a backoff."""


class Run(Protocol):
    """The part of `Parent` that a slot uses. Its members are described there."""

    changed: Notifier
    reloads: bool

    def spawn(self, slot: int) -> Child: ...

    def answer(self, child: Child, call: socket.socket) -> Awaitable[None]: ...

    def note_start(self) -> None: ...

    def stop(self) -> None: ...

    def note_end(self, status: int, *, ends_run: bool) -> None: ...


class Slot(Component):
    """Runs one process after another as worker *number*.

    Attributes:
        child: The present process, if there is one.
        has_ended: Whether the slot will run no further process.
    """

    def __init__(self, number: int, run: Run) -> None:
        super().__init__(name=f"worker-{number}")
        self.child: Child | None = None
        self.has_ended = False
        self._number = number
        self._run = run
        self._supervision = Supervision()
        self._has_started = False
        # Whether the present process is the successor of one that was asked to stop.
        self._is_successor = False
        self._replace_scope = trio.CancelScope()

    @property
    def supervision(self) -> Supervision:
        """That of the user's App, except that the run never goes on without a slot."""
        return dataclasses.replace(self._supervision, critical=True)

    async def work(self, stopping: trio.Event) -> None:
        self._is_successor = False
        while not stopping.is_set():
            self._replace_scope = trio.CancelScope()
            child = await self._run_child(stopping)
            assert child.status is not None
            has_finished = Milestone.FINISHED in child.milestones
            self._is_successor = child.is_leaving
            if stopping.is_set() or has_finished:
                self._end(_status_of_stop(child), ends_run=False)
                return
            if child.is_leaving:
                continue
            if child.status in (0, EXIT_FAILED_SHUTDOWN):
                self._end(child.status, ends_run=True)
                return
            if self._run.reloads and (child.status > 0 or not child.has_started):
                logger.warning("Waiting for a source file to change")
                with self._replace_scope:
                    await stopping.wait()
            elif self._has_started:
                raise WorkerDied(child.describe_end())
            else:
                self._end(child.status if child.status > 0 else EXIT_FAILED_START, ends_run=True)
                return

    def replace(self) -> None:
        """Stop the present process gracefully, and then start another."""
        self._replace_scope.cancel()
        if self.child:
            self.child.stop()

    async def wait_replaced(self, old: Child | None) -> None:
        await self._run.changed.wait_until(
            lambda: (
                self.has_ended or (self.child and self.child is not old and self.child.has_started)
            )
        )

    async def ask(self, question: bytes, timeout: float) -> Answer[bytes]:
        child, value = self.child, None
        was_away = self._is_away()
        with trio.move_on_after(timeout) as scope:
            value = await child.ask(question) if child else None
        is_excused = (was_away or self._is_away()) and self.state is State.RUNNING
        return Answer(
            slot=self._number, value=value, timed_out=scope.cancelled_caught, is_excused=is_excused
        )

    def _is_away(self) -> bool:
        if (child := self.child) is None:
            return self.has_ended or self._is_successor
        is_arriving = self._is_successor and not child.has_started
        return is_arriving or child.is_leaving or Milestone.FINISHED in child.milestones

    async def _run_child(self, stopping: trio.Event) -> Child:
        self.child = child = self._run.spawn(self._number)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_call_after, stopping.wait, child.stop)
            nursery.start_soon(self._announce_start, child)
            nursery.start_soon(self._pass_on_request_to_stop, child)
            await child.supervise(partial(self._run.answer, child))
            nursery.cancel_scope.cancel()
        self.child = None
        self._has_started |= child.has_started
        if child.settings:
            self._supervision = child.settings.supervision
        (logger.warning if child.status else logger.info)("The %s", child.describe_end())
        return child

    async def _announce_start(self, child: Child) -> None:
        await self._run.changed.wait_until(lambda: child.has_started)
        self._run.note_start()
        logger.info("The process %d has started", child.pid)

    async def _pass_on_request_to_stop(self, child: Child) -> None:
        await self._run.changed.wait_until(lambda: child.ends_run)
        self._run.stop()

    def _end(self, status: int, *, ends_run: bool) -> None:
        self.has_ended = True
        self._run.note_end(status, ends_run=ends_run)


async def _call_after(wait: Callable[[], Awaitable[None]], fn: Callable[[], None]) -> None:
    await wait()
    fn()


def _status_of_stop(child: Child) -> int:
    """Return the exit status that a worker's stop gives the run."""
    assert child.status is not None
    if child.was_killed:
        return EXIT_STUCK
    # A platform may signal every process, and a worker that is importing has no handler yet.
    if child.status in (-signal.SIGTERM, -signal.SIGINT):
        return 0
    return child.status if child.status >= 0 else EXIT_FAILED_SHUTDOWN
