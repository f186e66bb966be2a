"""The parent process: an App with a member for each worker, and the signals that steer it."""

import logging
import os
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import closing, suppress

import trio

from ... import App, ComponentFailed, Job
from ..._core.runner import GRACE_PERIOD_VARIABLE
from ..._core.workers import Answer
from ...lowlevel import Notifier, get_logger
from .._serve import EXIT_FAILED_COMPONENT
from . import wire
from .child import Child
from .guard import Guard
from .launch import Launch
from .shared import Address, Listeners, Values
from .slot import Slot, WorkerDied

logger = get_logger("trioruntime.workers")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
SIGNALS = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD)

# The App's own deadline must never come first. Only a worker knows the grace period of the user's
# App, so each `Child` enforces that.
NO_DEADLINE = 365 * 24 * 3600


class Parent:
    """One run of the workers that *launch* describes.

    Attributes:
        changed: Notified when a worker reports or exits, and when a slot ends.
        reloads: Whether source files are watched. A worker that fails then waits for a change.
    """

    def __init__(self, launch: Launch, *, reloads: bool) -> None:
        self.changed = Notifier()
        self.reloads = reloads
        self._launch = launch
        self._environment = dict(os.environ)
        # The variable is meant for the workers, and would give this App a deadline.
        os.environ.pop(GRACE_PERIOD_VARIABLE, None)
        self._status = 0
        self._wants_restart = False
        self._had_terminal = os.isatty(2)
        self._slots = [Slot(number, self) for number in range(1, launch.count + 1)]
        self._listeners = Listeners(self._addresses_in_use)
        self._values = Values()
        self._app = App(
            self._listeners,
            *self._slots,
            Job(self._restart_in_turn),
            name="parent",
            signals=False,
            shutdown_timeout=NO_DEADLINE,
        )
        if reloads:
            from .reload import Reloader

            self._app.add(Reloader(launch.target, self._replace_all))
        self._guard = Guard()

    async def run(self) -> int:
        """Return the exit status, once every worker has ended."""
        logging.getLogger("trioruntime").addFilter(_tidy_record)
        with closing(self._guard), trio.open_signal_receiver(*SIGNALS) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handle_signals, signals)
                try:
                    await self._app.serve()
                except ComponentFailed:
                    self._status = EXIT_FAILED_COMPONENT
                nursery.cancel_scope.cancel()
        return self._status

    def spawn(self, slot: int) -> Child:
        return Child(self._launch, slot, self._environment, self.changed, self._guard)

    async def answer(self, child: Child, call: socket.socket) -> None:
        """Answer one of the calls that `WorkerProcess` makes."""
        match await wire.receive(call):
            case "listen", address:
                child.addresses.add(address)
                await self._listeners.answer(call, address)
            case "share", key:
                await self._values.answer(call, key)
            case "ask", question, timeout:
                await wire.send(call, await self._ask_all(question, timeout))

    def note_start(self) -> None:
        self._listeners.close_unused()

    def stop(self) -> None:
        self._app.request_stop()

    def note_end(self, status: int, *, ends_run: bool) -> None:
        """Record that a slot has ended. The first status that is not 0 is that of the run."""
        self._status = self._status or status
        self.changed.notify()
        if ends_run or all(slot.has_ended for slot in self._slots):
            self.stop()

    def _children(self) -> list[Child]:
        return [slot.child for slot in self._slots if slot.child]

    def _addresses_in_use(self) -> set[Address]:
        return {address for child in self._children() for address in child.addresses}

    async def _ask_all(self, question: bytes, timeout: float) -> list[Answer[bytes]]:
        answers: list[Answer[bytes]] = []

        async def ask(slot: Slot) -> None:
            answers.append(await slot.ask(question, timeout))

        async with trio.open_nursery() as nursery:
            for slot in self._slots:
                nursery.start_soon(ask, slot)
        return sorted(answers, key=lambda answer: answer.slot)

    async def _handle_signals(self, signals: AsyncIterator[int]) -> None:
        was_signalled = False
        async for number in signals:
            name = signal.Signals(number).name
            if number == signal.SIGCHLD:
                self._reap()
            elif number == signal.SIGUSR1:
                # The signal would kill a worker that has no handler for it yet.
                for child in self._children():
                    if child.has_started:
                        child.send_signal(number)
            elif number == signal.SIGHUP and self._had_terminal == os.isatty(2):
                logger.info("Received SIGHUP: restarting the workers one by one")
                self._wants_restart = True
                self.changed.notify()
            elif was_signalled and number in STOP_SIGNALS:
                logger.info("Received %s: cutting every drain short", name)
                for child in self._children():
                    child.stop(wire.END_DRAIN)
            else:
                # This includes the SIGHUP of a terminal that has closed.
                logger.info("Received %s: stopping gracefully", name)
                was_signalled = True
                self.stop()

    def _reap(self) -> None:
        """Collect every process that has exited. As PID 1, that includes the workers' orphans."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._children():
                    if child.pid == ended[0]:
                        child.note_exit(os.waitstatus_to_exitcode(ended[1]))

    async def _restart_in_turn(self) -> None:
        while True:
            await self.changed.wait_until(lambda: self._wants_restart)
            self._wants_restart = False
            for slot in self._slots:
                old = slot.child
                slot.replace()
                await slot.wait_replaced(old)
            logger.info("Every worker has been restarted")

    def _replace_all(self) -> None:
        for slot in self._slots:
            slot.replace()


def _tidy_record(record: logging.LogRecord) -> bool:
    """Leave out the parent App's progress, which would be taken for that of the user's App."""
    # The worker has logged its own traceback, and the parent's says nothing.
    if record.exc_info and isinstance(record.exc_info[1], WorkerDied):
        vars(record).update(exc_info=None)
    return record.levelno > logging.INFO
