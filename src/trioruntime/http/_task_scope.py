"""The cancel scope that the requests of one task share, since one for each would be slow."""

from contextlib import ExitStack
from typing import Any, Protocol

import trio


class TaskScope(Protocol):
    """Cancels the request that a task is running. The connection then carries no further one.

    A `with` block inside the task absorbs that cancellation, so that the request can clean up.
    """

    relative_deadline: float

    def cancel(self) -> None: ...

    def __enter__(self) -> None: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> bool | None: ...


class TrioTaskScope:
    """A `TaskScope` that lasts as long as *stack*, which must hold nothing else."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._scope = stack.enter_context(trio.CancelScope())

    @property
    def relative_deadline(self) -> float:
        return self._scope.relative_deadline

    @relative_deadline.setter
    def relative_deadline(self, seconds: float) -> None:
        self._scope.relative_deadline = seconds

    def cancel(self) -> None:
        self._scope.cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        # Only leaving a cancel scope ends its cancellation.
        return self._scope.cancel_called and self._stack.__exit__(kind, error, traceback)
