"""Lets a handler that is an object take part in its consumer's start and stop."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from .. import Need
from .wire import MAX_VISIBILITY

# This is an attribute of the handler, so that a decorator with `functools.wraps` keeps it.
MARK = "_handler_hooks"


@dataclass(frozen=True, kw_only=True)
class HandlerHooks:
    """What a handler asks of its consumer.

    Attributes:
        open: Takes the queue's name. The consumer is inside its block for as long as it is open.
        max_visibility: With the heartbeat, a longer visibility timeout of the queue is cut to this.
        postpones: Whether it gives the verdict `Postpone`, for which the consumer sends a copy.
        needs: Takes the consumer's need of its queue, and returns the handler's own needs.
    """

    open: Callable[[str], AbstractAsyncContextManager[object]] = nullcontext
    max_visibility: int = MAX_VISIBILITY
    postpones: bool = False
    needs: Callable[[Need], Iterable[Need]] = lambda queue: ()


def hooks_of(handler: object) -> HandlerHooks:
    """Return the hooks of *handler*. Those of an ordinary function do nothing."""
    hooks = getattr(handler, MARK, None)
    return hooks if isinstance(hooks, HandlerHooks) else HandlerHooks()


def set_hooks(handler: object, hooks: HandlerHooks) -> None:
    setattr(handler, MARK, hooks)
