"""One worker process, as the parent sees it."""

import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import trio

from ..._core.runner import MIN_GRACE_PERIOD
from ..._core.workers import Milestone
from ...lowlevel import Notifier
from . import wire
from .guard import Guard
from .launch import Launch

# A worker takes the parent's path and arguments, which `manage.py` may have changed.
PROGRAM = """\
import json, sys
sys.path[:], sys.argv[:], arguments = json.loads(sys.argv[1])
from trioruntime.cli._workers.worker import main
main(*arguments)
"""

# A worker ends itself a second before the grace period does. If it has not, it is killed this many
# seconds before, which leaves the parent time to exit.
KILL_LEAD_TIME = 0.6

# The seconds to wait for a dead worker's last reports, if a fork of it holds the lifeline open.
LAST_REPORTS_TIMEOUT = 0.1


class Child:
    """Spawns a worker. *changed* is notified of each report and of the exit.

    Attributes:
        settings: They are known once the App has begun to start.
        status: The exit status, or the negative number of a signal, or `None` while it runs.
        was_killed: Whether it outlasted its grace period.
        addresses: Those of the listeners that it has asked for.
    """

    def __init__(
        self,
        launch: Launch,
        slot: int,
        environment: Mapping[str, str],
        changed: Notifier,
        guard: Guard,
    ) -> None:
        self.settings: wire.AppSettings | None = None
        self.milestones: set[Milestone] = set()
        self.status: int | None = None
        self.was_killed = False
        self.addresses: set[tuple[str, int, int]] = set()
        self._changed = changed
        self._guard = guard
        self._stop_began = math.inf
        self._grace_scope = trio.CancelScope()
        self._lifeline, lifeline = socket.socketpair()
        self._door, door = socket.socketpair()
        self._lifeline.setblocking(False)
        self._door.setblocking(False)
        with lifeline, door:
            lifeline.set_inheritable(True)
            door.set_inheritable(True)
            arguments = [dataclasses.asdict(launch), slot, lifeline.fileno(), door.fileno()]
            # This is how `multiprocessing` passes on such options as -O and -W.
            options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            options += ["-u"] if getattr(sys.stdout, "write_through", False) else []
            command = ["-P", *options, "-c", PROGRAM, json.dumps([sys.path, sys.argv, arguments])]
            # In its own session it gets no Ctrl-C, and a debugger can still read the terminal.
            # `os.posix_spawn` cannot begin a session in Pythons that were built for an old glibc.
            self._process = subprocess.Popen(
                [sys.executable, *command], env=environment, close_fds=False, start_new_session=True
            )
        self.pid = self._process.pid
        guard.watch(self.pid, self._time_to_stop())

    @property
    def has_started(self) -> bool:
        return Milestone.STARTED in self.milestones

    @property
    def is_leaving(self) -> bool:
        """Whether the parent or a signal has told it to stop."""
        return self._stop_began < math.inf

    @property
    def ends_run(self) -> bool:
        """Whether the user's code has asked for a stop, which is then that of every worker."""
        is_excused = self.is_leaving or Milestone.FINISHED in self.milestones
        return Milestone.REQUESTED in self.milestones and not is_excused

    def describe_end(self) -> str:
        assert self.status is not None
        if self.was_killed:
            return f"process {self.pid} was killed at the end of its grace period"
        if self.status < 0:
            name = signal.strsignal(-self.status)
            return f"process {self.pid} was ended by signal {-self.status} ({name})"
        return f"process {self.pid} exited with status {self.status}"

    def stop(self, order: bytes = wire.STOP) -> None:
        with suppress(OSError):
            self._lifeline.send(order)
        self._begin_grace_period()

    def send_signal(self, number: int) -> None:
        # Once the process has been reaped, its ID may be another's.
        if self.status is None:
            os.kill(self.pid, number)

    def note_exit(self, status: int) -> None:
        self.status = status
        self._process.poll()  # The parent has reaped it, which `Popen` must learn.
        self._guard.forget(self.pid)
        self._changed.notify()

    async def ask(self, question: bytes) -> bytes | None:
        """Return the worker's answer, or `None` if its App is not running."""
        if self.settings is None:
            return None
        try:
            with wire.open_call(self._door) as call:
                await wire.send(call, question)
                answer: bytes = await wire.receive(call)
                return answer
        except BlockingIOError:
            # The worker has left so many calls unanswered that its door is full.
            await trio.sleep_forever()
        except OSError:
            return None

    async def supervise(self, answer: Callable[[socket.socket], Awaitable[None]]) -> None:
        """Give the worker's calls to *answer* until it has exited. If cancelled, it is orphaned."""
        with self._lifeline, self._door:
            async with trio.open_nursery() as calls:
                calls.start_soon(wire.answer_calls, self._door, answer)
                async with trio.open_nursery() as reports:
                    reports.start_soon(self._read_reports)
                    await self._wait_or_kill()
                    reports.cancel_scope.deadline = trio.current_time() + LAST_REPORTS_TIMEOUT
                calls.cancel_scope.cancel()

    async def _wait_or_kill(self) -> None:
        with self._grace_scope:
            await self._changed.wait_until(lambda: self.status is not None)
        if self.status is None:
            self.was_killed = True
            self.send_signal(signal.SIGKILL)
            await self._changed.wait_until(lambda: self.status is not None)

    async def _read_reports(self) -> None:
        with suppress(ConnectionError):
            while True:
                report = await wire.receive(self._lifeline)
                if isinstance(report, wire.AppSettings):
                    self.settings = report
                    if self.status is None:
                        self._guard.watch(self.pid, self._time_to_stop())
                else:
                    self.milestones.add(report)
                if self.is_leaving or report is Milestone.SIGNALLED:
                    self._begin_grace_period()
                self._changed.notify()

    def _begin_grace_period(self) -> None:
        """Set the time of the kill. A later call only takes newly known settings into account."""
        self._stop_began = min(self._stop_began, trio.current_time())
        self._grace_scope.deadline = self._stop_began + self._time_to_stop()

    def _time_to_stop(self) -> float:
        # A worker that has not reported has opened nothing.
        seconds = self.settings.grace_period if self.settings else MIN_GRACE_PERIOD
        return seconds - KILL_LEAD_TIME
