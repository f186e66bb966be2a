"""Finds the work that a handler described and never ran, so that its message is not deleted.

A call of one of our coroutine methods is forgotten if its coroutine has not started and nothing
else refers to it. One that was given to a nursery or to `asyncio.create_task` may not have started
either, but its task holds it. A thread without an event loop has no such tasks, so its calls are
forgotten even if they are held.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import trio

from .threads import is_on_event_loop

T = TypeVar("T")
ArgT = TypeVar("ArgT")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
MethodT = TypeVar("MethodT", bound=Callable[..., Coroutine[Any, Any, Any]])

# The most calls that are watched for one handler at a time. A task that outlives the handler keeps
# its context, and could otherwise add to the set without end.
MAX_WATCHED = 1000

# The calls of the running handler that have not started. Its child tasks, its thread and its
# asyncio task have copies of its context, so they all share the one set.
unstarted_calls: ContextVar["set[WatchedCall] | None"] = ContextVar("unstarted_calls", default=None)

# A check lets go of a coroutine for a moment, to see whether anything else holds it. Another
# thread's check must not see that. Letting go can run any finalizer, so the lock is reentrant.
_check_lock = threading.RLock()


class WatchedCall:
    """One call of a *method* of *owner*, which is in *unstarted* until its coroutine starts."""

    __slots__ = ("_coroutine", "_may_have_task", "_started", "_unstarted", "method", "owner")

    def __init__(self, owner: object, method: str, unstarted: "set[WatchedCall]") -> None:
        self.owner = owner
        self.method = method
        self._unstarted = unstarted
        self._may_have_task = is_on_event_loop()
        self._started = False
        # This is `None` once the coroutine has started, or has been found to be forgotten.
        self._coroutine: Any = None

    def watch(self, fn: Callable[[], Awaitable[T]]) -> Coroutine[Any, Any, T]:
        """Return a coroutine that awaits `fn()`."""
        coroutine = self._coroutine = self._run(fn)
        # Python's own warning, and `raise_if_unfinished`, call a coroutine by this name.
        self._coroutine.__qualname__ = f"{type(self.owner).__name__}.{self.method}"
        self._unstarted.add(self)
        return coroutine

    def was_forgotten(self, *, even_if_held: bool = False) -> bool:
        """Say whether the coroutine has not started, and no task is going to start it."""
        with _check_lock:
            if (coroutine := self._coroutine) is None:
                return not self._started
            # A coroutine without a frame was closed or cancelled, which its owner did on purpose.
            if coroutine.cr_frame is None:
                return False
            reference = weakref.ref(coroutine)
            coroutine = self._coroutine = None
            if self._may_have_task and not even_if_held:
                self._coroutine = reference()
            # `_started` is read last, because another thread may have run the coroutine meanwhile.
            return self._coroutine is None and not self._started

    def describe_mistake(self) -> str:
        subject = getattr(self.owner, "name", type(self.owner).__name__)
        text = f"{subject}: {self.method}() was called but never awaited, so it did nothing"
        if hasattr(self.owner, f"{self.method}_sync"):
            return f"{text}; await it, or call {self.method}_sync() from a def handler"
        return f"{text}; await it in an async def handler"

    async def _run(self, fn: Callable[[], Awaitable[T]]) -> T:
        self._started = True
        self._coroutine = None
        self._unstarted.discard(self)
        return await fn()


def watched(method: MethodT) -> MethodT:
    """Decorate a public `async def` method, so that a handler that never awaits it fails."""

    @functools.wraps(method)
    def call(self: object, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        unstarted = unstarted_calls.get()
        if unstarted is None or len(unstarted) >= MAX_WATCHED:
            return method(self, *args, **kwargs)
        fn = functools.partial(method, self, *args, **kwargs)
        return WatchedCall(self, method.__name__, unstarted).watch(fn)

    return cast(MethodT, mark_async(call))


def call_watched(
    owner: object, method: str, fn: Callable[[ArgT], Coroutine[Any, Any, T]], argument: ArgT
) -> Coroutine[Any, Any, T]:
    """Return a coroutine for `fn(argument)`, which is watched as *method* of *owner*."""
    unstarted = unstarted_calls.get()
    if unstarted is None or len(unstarted) >= MAX_WATCHED:
        return fn(argument)
    return WatchedCall(owner, method, unstarted).watch(functools.partial(fn, argument))


def raise_if_await_forgotten() -> None:
    """Raise `RuntimeError` if the running handler has dropped a watched call without an await."""
    if not (unstarted := unstarted_calls.get()):
        return
    # Another thread may change the set, so the loop runs over a copy.
    if forgotten := [call for call in unstarted.copy() if call.was_forgotten()]:
        unstarted.difference_update(forgotten)
        raise RuntimeError(forgotten[0].describe_mistake())


async def check_finished_handler() -> None:
    """Do as `raise_if_await_forgotten` does, in the Trio task whose handler has just returned.

    Trio keeps the error with which it woke a task until the task's next step. Its traceback keeps
    the handler's variables, so a call that seems to be held is checked again after that step.
    """
    raise_if_await_forgotten()
    if unstarted_calls.get():
        await trio.lowlevel.cancel_shielded_checkpoint()
        raise_if_await_forgotten()


@contextlib.contextmanager
def checking_awaits(ending: object = None) -> Iterator[None]:
    """Raise `RuntimeError` at the end of the block, if a call that was made in it is forgotten.

    This works outside a handler too. Inside one, the handler fails even if it catches the error.

    Args:
        ending: An object that ends with the block, so that its calls cannot be awaited later.
    """
    unstarted = outer = unstarted_calls.get()
    if unstarted is None:
        unstarted = set()
        unstarted_calls.set(unstarted)
    earlier = unstarted.copy()
    try:
        yield
        for call in unstarted.copy() - earlier:
            if call.was_forgotten(even_if_held=call.owner is ending):
                raise RuntimeError(call.describe_mistake())
    finally:
        # A token would not do, because a framework may end the block in another context.
        if outer is None and unstarted_calls.get() is unstarted:
            unstarted_calls.set(None)


def raise_if_unfinished(result: object, subject: str = "the handler") -> None:
    """Raise `TypeError` if the *result* of *subject* shows that its work has not been done."""
    if result is None:
        return
    if isinstance(result, Coroutine):
        result.close()
        raise TypeError(
            f"{subject} returned a coroutine, so {_name_of(result)}() never ran; "
            "an `await` is missing"
        )
    if isinstance(result, Generator | AsyncGenerator):
        kind = "a generator" if isinstance(result, Generator) else "an async generator"
        raise TypeError(
            f"{subject} returned {kind}, so the code of {_name_of(result)} never ran; "
            "loop over it, or remove its `yield`"
        )
    if isinstance(result, BaseException):
        # The exception's own text may quote a body, so it is only chained.
        raise TypeError(
            f"{subject} returned an exception, {type(result).__name__}; use `raise`, not `return`"
        ) from result


def _name_of(result: object) -> str:
    return getattr(result, "__qualname__", type(result).__name__)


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
