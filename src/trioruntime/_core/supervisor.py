"""What a lifecycle needs from the runner, so that it can be run without importing `Runner`."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar, TypeVarTuple

from .errors import ComponentError
from .signals import StopRequest
from .states import StopReason
from .stop_plan import StopPlan

ArgsT = TypeVarTuple("ArgsT")
NodeT = TypeVar("NodeT", contravariant=True)


class Supervisor(Protocol[NodeT]):
    """The part of `Runner` that a lifecycle uses. Its methods are described there."""

    @property
    def plan(self) -> StopPlan: ...

    @property
    def request(self) -> StopRequest: ...

    @property
    def exit_deadline(self) -> float: ...

    @property
    def stuck(self) -> bool: ...

    def spawn(
        self, fn: Callable[[*ArgsT], Awaitable[None]], *args: *ArgsT, name: str | None = None
    ) -> None: ...

    def stop(self, lifecycle: NodeT, reason: StopReason, timeout: float | None = None) -> None: ...

    def request_stop(self, lifecycle: NodeT, timeout: float | None) -> None: ...

    def escalate(self, failed: NodeT, *, can_stay_open: bool) -> bool: ...

    def notice_exit(self, error: BaseException) -> None: ...

    def report(self, error: ComponentError) -> None: ...
