"""What a component can ask of the other worker processes of `trioruntime run --workers`."""

import enum
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Milestone(enum.Enum):
    """What a worker tells its parent."""

    # Everything has opened, and the work is about to begin.
    STARTED = enum.auto()
    # It was sent a stop signal, and another process takes its slot.
    SIGNALLED = enum.auto()
    # Its code, or the parent, has called `request_stop`.
    REQUESTED = enum.auto()
    # It has no more work, and the run ends when that is true of every worker.
    FINISHED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Answer(Generic[T]):
    """What the worker in one slot answered.

    Attributes:
        value: `None` if it gave no answer, because it is not running or has `timed_out`.
        is_excused: Whether it is away on purpose: it has finished, or is being replaced.
    """

    slot: int
    value: T | None
    timed_out: bool
    is_excused: bool


class Worker(Protocol):
    """This process, which is in *slot* of the slots 1 to *count*."""

    slot: int
    count: int

    def listening(self, host: str, port: int) -> AbstractAsyncContextManager[list[socket.socket]]:
        """Yield the listening sockets that all the workers share. The caller closes its copies."""

    async def ask_all(
        self, fn: Callable[..., Awaitable[T]], components: Sequence[Any], timeout: float
    ) -> list[Answer[T]]:
        """Run `fn(*components)` in every worker, on its own copy of each component.

        *fn* and its result are pickled. The list is empty if a component is not part of the App
        that the command runs, or if the parent cannot be reached. This also works from asyncio.
        """

    def sharing(self, key: str, initial: T) -> AbstractAsyncContextManager[T]:
        """Yield a value that the parent keeps, to one worker at a time, and store its changes.

        Raises `ConnectionError` if the parent is gone, or if the block takes over 10 seconds.
        """

    def note(self, milestone: Milestone, component: object) -> None:
        """Tell the parent, if *component* is what the command runs and is not yet stopping."""


class ThisProcess:
    """Holds the process's `Worker`, which is `None` unless a parent supervises it."""

    def __init__(self) -> None:
        self.worker: Worker | None = None

    def become(self, worker: Worker) -> None:
        self.worker = worker

    def note(self, milestone: Milestone, component: object) -> None:
        if self.worker:
            self.worker.note(milestone, component)


this_process = ThisProcess()
