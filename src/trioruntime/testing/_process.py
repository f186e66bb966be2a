"""One life of a replica, which can be killed although it shares the test's process."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import trio

from .._core.stacks import walk_tasks
from .._core.trio_threads import remove_shields
from ..local import Fault
from ..lowlevel import call_in_trio, flatten_group

# Every task and thread of an App has a copy of the context in which the App began.
current_process: "ContextVar[Process | None]" = ContextVar("current_process", default=None)


class Process:
    """Runs an App until it ends or is killed. Make it on Trio's thread.

    A killed App is cancelled, which rolls back its transactions and frees its sockets and threads.
    Meanwhile `Network` keeps it from AWS, and `Watcher` halts the service's own code.
    """

    def __init__(self, name: str = "the process") -> None:
        self.name = name
        self.is_dead = False
        self.has_halted_code = False
        self._token = trio.lowlevel.current_trio_token()
        self._scope = trio.CancelScope()

    async def run(self, serve: Callable[[], Awaitable[object]]) -> None:
        """Await `serve()`. What it raises after a kill is dropped, as nobody would see it."""
        self._task = trio.lowlevel.current_task()
        token = current_process.set(self)
        try:
            with self._scope:
                await serve()
        except BaseException as error:  # noqa: ASYNC103 - a cancellation is raised again below
            is_interrupt = any(isinstance(leaf, KeyboardInterrupt) for leaf in flatten_group(error))
            if is_interrupt or not self.is_dead:
                raise
        finally:
            current_process.reset(token)
        await trio.lowlevel.checkpoint_if_cancelled()

    def kill(self) -> None:
        """Any thread may call this."""
        self.is_dead = True
        call_in_trio(self._token, self._scope.cancel)

    def note_halted_code(self) -> None:
        self.has_halted_code = True

    def end_stuck_tasks(self) -> None:
        """Cancel the shielded tasks too, once the App has given up on them."""
        for task in walk_tasks(self._task):
            remove_shields(task, within=self._scope)


def is_in_dead_process() -> bool:
    process = current_process.get()
    return process is not None and process.is_dead


class Network:
    """An interceptor for `LocalAws` that lets no call of a killed process through."""

    async def choose_fault(self, operation: str, params: dict[str, Any]) -> Fault | None:
        return None

    def is_cut_off(self) -> bool:
        return is_in_dead_process()

    def performed(self, operation: str, params: dict[str, Any], result: dict[str, Any]) -> None:
        pass
