"""Finds the tasks and threads that bridged calls start.

asyncio does not record who started them. So two methods of the loop are replaced by ones that look
for a bridged call in the context, and that change nothing for any other code. A task factory would
not do, because the service or its host may set one of its own.
"""

import asyncio
import inspect
import sys
import weakref
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor, Future
from types import FrameType
from typing import Any

from ._call import Call, current_call
from ._children import INTERMEDIARIES, Child, package_of

# The loop runs these in threads. They change nothing and can hang, so nobody waits for them.
NAME_LOOKUPS = ("getaddrinfo", "getnameinfo")

# A task that runs nothing but a function of these modules only waits, and has no work to lose.
WAITING_MODULES = ("asyncio.locks", "asyncio.queues")

REPLACED_METHODS = ("create_task", "run_in_executor")

# The attribute in which a loop holds its `Tracker`.
TRACKER_ATTRIBUTE = "_trioruntime_tracker"


def start_tracking(loop: asyncio.AbstractEventLoop) -> None:
    """Replace the methods of *loop*, which several bridges may share. Call this on the loop."""
    tracker = vars(loop).get(TRACKER_ATTRIBUTE) or Tracker(loop)
    tracker.add_bridge()


def stop_tracking(loop: asyncio.AbstractEventLoop) -> None:
    """Undo one `start_tracking`. Call this on the loop."""
    vars(loop)[TRACKER_ATTRIBUTE].remove_bridge()


class Tracker:
    """Has the methods that replace those of *loop*, for as long as a bridge uses it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._bridges = 0
        self._earlier_replacements = {n: vars(loop)[n] for n in REPLACED_METHODS if n in vars(loop)}
        self._loop = loop
        self._create_task = loop.create_task
        self._run_in_executor = loop.run_in_executor

    def add_bridge(self) -> None:
        if not self._bridges:
            vars(self._loop).update({name: getattr(self, name) for name in REPLACED_METHODS})
            vars(self._loop)[TRACKER_ATTRIBUTE] = self
        self._bridges += 1

    def remove_bridge(self) -> None:
        self._bridges -= 1
        if not self._bridges:
            for name in (*REPLACED_METHODS, TRACKER_ATTRIBUTE):
                del vars(self._loop)[name]
            vars(self._loop).update(self._earlier_replacements)

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        call = self._current_call()
        if call is None or not asyncio.iscoroutine(coro):
            return self._create_task(coro, **options)
        origin, is_own = self._find_starter(call)
        if frame := getattr(coro, "cr_frame", None):
            if _only_waits(frame):
                is_own = False
            elif package_of(frame) == "trioruntime" or call.loop.children.is_service_code(frame):
                is_own = True
        child = Child(weakref.ref(call), _name_of(coro), origin, is_own)
        return self._create_task(ChildCoroutine(coro, call, child), **options)

    def run_in_executor(
        self, executor: Executor | None, func: Callable[..., Any], *args: Any
    ) -> "asyncio.Future[Any]":
        call = self._current_call()
        if call is None or getattr(func, "__name__", None) in NAME_LOOKUPS:
            return self._run_in_executor(executor, func, *args)
        # The loop keeps its default executor private, and trio-asyncio's have an async `submit`.
        if executor is None or inspect.iscoroutinefunction(executor.submit):
            job = Future[Any]()
            future = self._run_in_executor(executor, _run_job, job, func, *args)
            future.add_done_callback(lambda _: job.cancel())
        else:
            job = executor.submit(func, *args)
            future = asyncio.wrap_future(job, loop=self._loop)
        child = Child(weakref.ref(call), "a job in an executor", *self._find_starter(call))
        children = call.loop.children
        children.add(child)
        job.add_done_callback(lambda _: children.remove(child))
        call.add_job(job, future, child)
        return future

    def _current_call(self) -> Call | None:
        call = current_call.get()
        return call if call is not None and call.loop.asyncio_loop is self._loop else None

    def _find_starter(self, call: Call) -> tuple[str, bool]:
        """Return the line that is starting a child, and whether that is the service's own code."""
        task = asyncio.current_task(self._loop)
        running = task.get_coro() if task else None
        # The frames beyond those of the task belong to the loop, and to whatever runs the loop.
        outermost = getattr(running, "cr_frame", None)
        frame = sys._getframe()
        while frame is not outermost and frame.f_back and package_of(frame) in INTERMEDIARIES:
            frame = frame.f_back
        if package_of(frame) not in INTERMEDIARIES:
            origin = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            return origin, call.loop.children.is_service_code(frame)
        # The task runs only a function such as `asyncio.to_thread`, for whoever started it.
        if isinstance(running, ChildCoroutine):
            return running.child.origin, running.child.is_own
        return "a bridged call", True


class ChildCoroutine(Coroutine[Any, Any, Any]):
    """Stands for the coroutine of a task that *call* has started, and sees it end.

    An `async def` would not do, because a task that is cancelled before its first step would leave
    the inner coroutine unawaited.
    """

    __slots__ = ("_call", "_coroutine", "child")

    def __init__(self, coroutine: Any, call: Call, child: Child) -> None:
        self._coroutine = coroutine
        self._call = call
        self.child = child
        call.loop.children.add(child)

    def __del__(self) -> None:
        # asyncio lets a task be collected if nothing can wake it.
        self._call.loop.children.remove(self.child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, None, Any]:
        # A task factory may await this object from a coroutine of its own.
        return self

    def __next__(self) -> Any:
        return self._step(self._coroutine.send, None)

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def _step(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except SystemExit as error:
            # asyncio would let this end the loop, which may be the host's.
            self._call.loop.children.remove(self.child)
            self._call.exit(error)
            raise RuntimeError(f"{self.child.name} raised SystemExit") from error
        except BaseException:  # This includes the `StopIteration` that carries its result.
            self._call.loop.children.remove(self.child)
            raise
        finally:
            # An error's traceback refers to this frame, and `throw` is given the error.
            del args


def _run_job(job: Future[None], func: Callable[..., Any], *args: Any) -> Any:
    """Call *func* unless *job* has been cancelled, and then finish *job*."""
    if not job.set_running_or_notify_cancel():
        return None
    try:
        return func(*args)
    finally:
        job.set_result(None)


def _name_of(coroutine: object) -> str:
    return f"{getattr(coroutine, '__qualname__', type(coroutine).__name__)}()"


def _only_waits(frame: FrameType) -> bool:
    is_sleep = frame.f_code is asyncio.sleep.__code__
    return is_sleep or frame.f_globals.get("__name__") in WAITING_MODULES
