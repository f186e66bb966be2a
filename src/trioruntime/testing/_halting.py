"""Sees where the service's own code waits, and halts that code there once its process is killed.

Python can end a coroutine or a thread only by an exception, which runs the `except` and `finally`
blocks that a real kill would not. A block that undoes a mark or flushes a buffer would then hide a
bug. So each frame of the service gets a trace function, which raises `Killed` in place of the
frame's next instruction, again and again, until the frame has ended.

Three things still run, because they free what the operating system would have freed: the code of
libraries, the exits of `with` blocks, and the plain functions that either of those calls.

The frames are found by a profile function, which leaves coverage and debuggers alone until a kill.
"""

import dis
import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import trio

from .._core.context import running_components
from ._process import Process, current_process

LIBRARY_DIRECTORIES = (
    "<",  # This is frozen or generated code.
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{sysconfig.get_path('stdlib')}{os.sep}",
)
PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}

# A thread waits where it calls a library's function that has one of these names.
BLOCKING_FUNCTIONS = frozenset({"sleep", "wait", "recv", "recv_into", "execute", "commit"})

# The modules that call the first function of a thread, such as a `def` handler.
THREAD_STARTERS = ("trio.", "trioruntime.", "concurrent.futures.")

# The module of the tasks that call handlers, and those of the components whose other tasks call no
# code of the service that could wait.
HANDLER_TASKS = "trioruntime.sqs._consumer.workers"
SELF_CONTAINED = tuple(
    f"trioruntime.{name}" for name in ("_core.app", "cloudwatch", "db", "outbox", "sns", "sqs")
)

# `Killed` takes the place only of these instructions. Some of the others lie outside the ranges of
# the enclosing `with` blocks, whose exits an exception would then skip.
EFFECTS = ("LOAD_", "STORE_", "DELETE_", "BINARY_", "PRECALL", "CALL", "RETURN_")

ASYNC_FLAGS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
RESUMABLE_FLAGS = ASYNC_FLAGS | inspect.CO_GENERATOR

# The most seconds to wait for Trio's idle threads to take up the profile function.
THREAD_TIMEOUT = 5


class Killed(BaseException):
    """Unwinds the code of a replica that `run_with_faults` has killed."""


class Tripwire:
    """The trace function of a halted frame."""

    def __init__(self) -> None:
        self._has_raised = False

    def __call__(self, frame: FrameType, event: str, arg: object) -> Any:
        if event not in ("line", "opcode") or not _is_effect(frame):
            return self
        self._has_raised = True
        del self  # The traceback would keep it alive.
        raise Killed

    def __del__(self) -> None:
        # Python turns tracing off and drops a trace function that raises. This runs just then,
        # which is before the frame's next `finally` block.
        if self._has_raised:
            _halt(sys._getframe(1))


def _halt(frame: FrameType) -> None:
    frame.f_trace = Tripwire()
    # Python 3.12 needs this flag before the trace function is installed. In 3.13 it must be turned
    # on anew after that.
    frame.f_trace_opcodes = True
    if sys.gettrace() is not _trace_no_new_frame:
        sys.settrace(_trace_no_new_frame)
    frame.f_trace_opcodes = False
    frame.f_trace_opcodes = True


def _trace_no_new_frame(frame: FrameType, event: str, arg: object) -> None:
    pass


def _is_effect(frame: FrameType) -> bool:
    return _instruction(frame).startswith(EFFECTS) and frame.f_lineno not in _with_lines(
        frame.f_code
    )


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@functools.lru_cache(maxsize=1024)
def _with_lines(code: CodeType) -> frozenset[int | None]:
    """Return the lines of the `with` statements, to which their exits belong too."""
    exits = (each for each in dis.get_instructions(code) if each.opname == "WITH_EXCEPT_START")
    return frozenset(each.positions.lineno for each in exits if each.positions)


def _is_library(filename: str) -> bool:
    is_installed = not PACKAGE_DIRECTORIES.isdisjoint(filename.split(os.sep))
    return is_installed or filename.startswith(LIBRARY_DIRECTORIES)


class Watcher(trio.abc.Instrument):
    """Follows the service's code in every thread. Make it on Trio's.

    Args:
        package: The top-level package of the service, which counts even if it is installed.
        on_wait: Is given the service's frames, innermost first, whenever they begin to wait. It
            may kill the process. It is called in the thread that waits, and must not raise.
    """

    def __init__(self, package: str, on_wait: Callable[[Process, list[FrameType]], None]) -> None:
        self._package = None if package in ("functools", "trioruntime") else package
        self._on_wait = on_wait
        self._trio_thread = threading.get_ident()
        self._is_own_file: dict[str, bool] = {}
        self._is_watching = False
        self._is_profiling = False  # This is about Trio's thread.
        # The frames of one task that are still to yield, after the innermost has.
        self._yielding: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        profile, thread_profile, trace = sys.getprofile(), threading.getprofile(), sys.gettrace()
        self._is_watching = True
        threading.setprofile(self._on_event)
        self._reach_idle_threads()
        trio.lowlevel.add_instrument(self)
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(self)
            # A profiler that is written in C leaves an object that cannot be installed again.
            sys.setprofile(profile if callable(profile) else None)
            self._is_watching = False
            threading.setprofile(thread_profile)
            if sys.gettrace() is not trace:
                sys.settrace(trace)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        # The profile function makes code several times slower, and most steps do not need it.
        is_needed = _may_run_the_service(task)
        if is_needed != self._is_profiling:
            self._is_profiling = is_needed
            sys.setprofile(self._on_event if is_needed else None)

    def _reach_idle_threads(self) -> None:
        """Install the profile function in Trio's cached threads, by giving each a job at once."""
        count = sum(thread.name.startswith("Trio thread") for thread in threading.enumerate())
        all_began = threading.Barrier(count + 1, timeout=THREAD_TIMEOUT)
        ended = threading.Semaphore(0)

        def install() -> None:
            sys.setprofile(self._on_event)
            all_began.wait()

        for _ in range(count):
            trio.lowlevel.start_thread_soon(install, lambda _: ended.release())
        all_began.wait()
        for _ in range(count):
            ended.acquire(timeout=THREAD_TIMEOUT)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        """This is called for every call and return, so the common cases come first."""
        if not self._is_watching:
            sys.setprofile(None)
            if sys.gettrace() is _trace_no_new_frame:
                sys.settrace(threading.gettrace())
        elif event not in ("call", "return"):
            if arg.__name__ in BLOCKING_FUNCTIONS:
                self._on_blocking(frame, begins=event == "c_call")
        elif self._is_own_file.get(frame.f_code.co_filename) is False or not self._is_own(frame):
            if frame.f_code.co_name in BLOCKING_FUNCTIONS:
                self._on_blocking(frame, begins=event == "call")
        elif (process := current_process.get()) is None:
            pass
        elif event == "return":
            self._on_return(process, frame, arg)
        else:
            self._yielding.clear()
            if process.is_dead and self._is_to_halt(frame):
                process.note_halted_code()
                _halt(frame)

    def _on_return(self, process: Process, frame: FrameType, value: object) -> None:
        if id(frame) in self._yielding:
            self._yielding.remove(id(frame))
        elif (
            frame.f_code.co_flags & ASYNC_FLAGS
            and _instruction(frame) in ("YIELD_VALUE", "RESUME")
            # The `yield` of an async generator is no wait.
            and type(value).__name__ != "async_generator_wrapped_value"
            and not process.is_dead
        ):
            frames = self._own_frames(frame)
            self._yielding.update(map(id, frames[1:]))
            self._on_wait(process, frames)

    def _on_blocking(self, frame: FrameType, *, begins: bool) -> None:
        if threading.get_ident() == self._trio_thread or not (process := current_process.get()):
            return
        frames = self._own_frames(frame)
        if not frames or any(each.f_code.co_flags & ASYNC_FLAGS for each in frames):
            return
        if begins and not process.is_dead:
            self._on_wait(process, frames)
        if process.is_dead:
            process.note_halted_code()
            for each in reversed(frames):
                if _is_exit(each):
                    break
                _halt(each)

    def _is_to_halt(self, frame: FrameType) -> bool:
        """Say whether *frame*, which begins or resumes in a dead process, must not run."""
        frames = self._own_frames(frame)
        if any(map(_is_exit, frames)):
            return False
        if frame.f_code.co_flags & RESUMABLE_FLAGS:
            return all(
                each.f_code.co_flags & RESUMABLE_FLAGS or isinstance(each.f_trace, Tripwire)
                for each in frames
            )
        caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
        is_in_thread = threading.get_ident() != self._trio_thread
        return is_in_thread and len(frames) == 1 and caller.startswith(THREAD_STARTERS)

    def _own_frames(self, frame: FrameType | None) -> list[FrameType]:
        """Return the service's frames in the running task or thread, innermost first."""
        frames = []
        while frame is not None and frame.f_code is not trio.run.__code__:
            if self._is_own(frame):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def _is_own(self, frame: FrameType) -> bool:
        filename = frame.f_code.co_filename
        if filename not in self._is_own_file:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_own = package == self._package and not filename.startswith("<")
            self._is_own_file[filename] = is_own or not _is_library(filename)
        return self._is_own_file[filename]


def _may_run_the_service(task: trio.lowlevel.Task) -> bool:
    """Say whether *task* is a replica's, and more than a part of a built-in component."""
    if task.context.get(current_process) is None:
        return False
    frame = getattr(task.coro, "cr_frame", None)
    module = frame.f_globals.get("__name__", "") if frame else ""
    if module == HANDLER_TASKS or not module.startswith("trioruntime."):
        return True
    components = task.context.get(running_components, ())
    if not components:
        # A task that has not begun may be that of a hook.
        return not getattr(task.coro, "cr_suspended", False)
    return not type(components[-1]).__module__.startswith(SELF_CONTAINED)


def _is_exit(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("__exit__", "__aexit__")
