"""Context variables that say which component, and which message, the running code belongs to."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The components whose hooks enclose the running code, outermost first. There is more than one only
# if a component runs another by itself. The items are `Component`s, which this module cannot name
# because `component.py` imports it.
running_components: ContextVar[tuple[Any, ...]] = ContextVar("running_components", default=())

current_message_id: ContextVar[str | None] = ContextVar("current_message_id", default=None)

# This holds a function because a hook's deadline moves, as when a second signal ends the drain.
hook_deadline: ContextVar[Callable[[], float]] = ContextVar(
    "hook_deadline", default=lambda: math.inf
)


def current_deadline() -> float:
    """Return the time on Trio's clock at which the enclosing hook will be cancelled.

    It is infinite outside a hook, and in `work` until the stop begins. It can move closer later.
    `trio.current_effective_deadline()` does not show it. Use it to bound a shield, so that
    cleanup which must outlast a cancellation still ends in time.
    """
    return hook_deadline.get()()
