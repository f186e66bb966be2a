"""Serves a component as the whole program, and turns the way it ends into an exit status."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

import trio

from .. import Component, ComponentError, ComponentFailed, ConfigError, ShutdownStuck, StartError
from .._core.logs import logger
from .._core.stacks import format_stacks

BAD_SETTING, FAILED_START, FAILED_COMPONENT, STUCK, FAILED_SHUTDOWN = 2, 3, 4, 5, 6
# For the runtime's own tasks to end, so that only the stuck ones are shown.
GRACE = 0.25


def serve(root: Component) -> int:
    """Return the exit status, or end the process if code is stuck. The runtime logs the errors."""
    try:
        trio.run(_serve_watched, root)
    except ComponentError as error:
        if _any_stuck([error, *error.errors]):
            _exit_stuck("")
        if isinstance(error, StartError):
            logger.debug("The start failed here", exc_info=error.__cause__)
            return BAD_SETTING if isinstance(error.__cause__, ConfigError) else FAILED_START
        return FAILED_COMPONENT if isinstance(error, ComponentFailed) else FAILED_SHUTDOWN
    return 0


async def _serve_watched(root: Component) -> None:
    # With a system task as the watch, `serve` stays in the main task and so takes the signals.
    trio.lowlevel.spawn_system_task(_watch, root, trio.lowlevel.current_task())
    await root.serve()


async def _watch(root: Component, main: trio.lowlevel.Task) -> None:
    await root._lifecycle.stopped.wait()
    host = root._lifecycle.host
    if host and _any_stuck(host.conductor.errors):
        await trio.sleep(GRACE)
        tasks = [task for nursery in main.child_nurseries for task in nursery.child_tasks]
        _exit_stuck("".join(map(format_stacks, tasks)))


def _any_stuck(errors: Iterable[BaseException]) -> bool:
    return any(isinstance(error, ShutdownStuck) for error in errors)


def _exit_stuck(task_stacks: str) -> NoReturn:
    """End the process at once: an ordinary exit could wait for the stuck code for good."""
    try:
        stacks = (task_stacks + _thread_stacks()).rstrip()
        logger.critical("The shutdown is stuck; exiting with status %d.\n%s", STUCK, stacks)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        logging.shutdown()
    finally:
        os._exit(STUCK)


def _thread_stacks() -> str:
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name!r}:\n" + "".join(traceback.format_stack(frames[thread.ident]))
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and thread.ident in frames
    )
