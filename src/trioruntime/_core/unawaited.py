"""Finds the sends that a handler called and never awaited, so that its message is not deleted.

A send is forgotten if its coroutine has not started and nothing else refers to it. One that was
given to a nursery or to `asyncio.create_task` may not have started either, but its task holds it.
A thread without an event loop has no such tasks, so its sends are forgotten even if they are held.
"""

import inspect
import sys
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from .threads import is_on_event_loop

T = TypeVar("T")
ArgT = TypeVar("ArgT")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# The most sends that are watched for one handler at a time. A task that outlives the handler keeps
# its context, and could otherwise add to the set without end.
MAX_WATCHED = 1000

# The sends of the running handler that have not started. Its child tasks, its thread and its
# asyncio task have copies of its context, so they all share the one set.
unstarted_sends: ContextVar["set[WatchedSend] | None"] = ContextVar("unstarted_sends", default=None)


class WatchedSend:
    """One call of a publisher's *method*, which is in *unstarted* until its coroutine starts."""

    __slots__ = ("_coroutine", "_may_have_task", "_started", "_unstarted", "method", "publisher")

    def __init__(self, publisher: str, method: str, unstarted: "set[WatchedSend]") -> None:
        self.publisher = publisher
        self.method = method
        self._unstarted = unstarted
        self._may_have_task = is_on_event_loop()
        self._started = False
        self._coroutine: Any = None

    def call(self, fn: Callable[[ArgT], Awaitable[T]], argument: ArgT) -> Coroutine[Any, Any, T]:
        coroutine = self._coroutine = self._send(fn, argument)
        self._unstarted.add(self)
        return coroutine

    def was_forgotten(self) -> bool:
        """Say whether the coroutine has not started, and no task is going to start it."""
        coroutine = self._coroutine
        # A coroutine without a frame was closed or cancelled, which its owner did on purpose.
        if coroutine is None or coroutine.cr_frame is None:
            return False
        if not self._may_have_task:
            # The coroutine refers to this object, so it would wait for the garbage collector.
            self._coroutine = None
            return not self._started
        reference = weakref.ref(coroutine)
        coroutine = self._coroutine = None
        self._coroutine = reference()
        # `_started` is read last, because another thread may have run the coroutine meanwhile.
        return self._coroutine is None and not self._started

    async def _send(self, fn: Callable[[ArgT], Awaitable[T]], argument: ArgT) -> T:
        self._started = True
        self._coroutine = None
        self._unstarted.discard(self)
        return await fn(argument)


def call_watched(
    publisher: str, method: str, fn: Callable[[ArgT], Coroutine[Any, Any, T]], argument: ArgT
) -> Coroutine[Any, Any, T]:
    """Return a coroutine for `fn(argument)`. Inside a handler, note it until it starts."""
    unstarted = unstarted_sends.get()
    if unstarted is None or len(unstarted) >= MAX_WATCHED:
        return fn(argument)
    return WatchedSend(publisher, method, unstarted).call(fn, argument)


def raise_if_send_forgotten() -> None:
    """Raise `RuntimeError` if the running handler has dropped a send without awaiting it."""
    if not (unstarted := unstarted_sends.get()):
        return
    # Another thread may change the set, so the loop runs over a copy.
    if forgotten := [send for send in unstarted.copy() if send.was_forgotten()]:
        unstarted.difference_update(forgotten)
        publisher, method = forgotten[0].publisher, forgotten[0].method
        raise RuntimeError(
            f"{publisher}: {method}() was called but never awaited, so it sent nothing; "
            f"await it, or call {method}_sync() from a def handler"
        )


def mark_async(function: FunctionT) -> FunctionT:
    """Make `inspect` and `unittest.mock` treat a `def` that returns a coroutine as `async def`.

    An `async def` runs no code until it is awaited, so it cannot note that it was called.
    """
    if sys.version_info >= (3, 12):
        return inspect.markcoroutinefunction(function)
    # Python 3.11 has no such mark, and `inspect` reads this flag. The flag does not change what a
    # call does, because a coroutine is made by an instruction that this code does not have.
    code = function.__code__
    function.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)
    return function
