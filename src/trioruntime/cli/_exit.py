"""How a command ends badly: with an error before it starts, or by force if its stop is stuck."""

import logging
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from .._core.reporting import reporting
from ..lowlevel import get_logger

logger = get_logger("trioruntime")

EXIT_STUCK = 5

# The seconds between two looks at the deadline, which another thread sets at the stop.
POLL_INTERVAL = 0.2
# The stacks are logged this many seconds before the deadline.
LEAD_TIME = 0.15
# The process ends this many seconds after that, even if a log handler blocks.
LAST_LOG_TIMEOUT = 0.1


class SetupError(click.ClickException):
    """A command cannot start, because its target or one of its settings is wrong."""

    exit_code = 2


@contextmanager
def exiting_by(deadline: Callable[[], float]) -> Iterator[None]:
    """End the process by `deadline()`, a time by `time.monotonic`, whatever blocks its threads.

    That also holds after the block, if the interpreter is waiting for a thread in order to exit.
    """
    left_block = threading.Event()

    def watch() -> None:
        while (seconds := deadline() - LEAD_TIME - time.monotonic()) > 0:
            if left_block.is_set() and seconds == math.inf:
                return
            time.sleep(min(seconds, POLL_INTERVAL))
        # A program that called the command as a function, and goes on, must not be ended.
        if left_block.is_set() and threading.main_thread().is_alive():
            return
        report = threading.Thread(target=exit_stuck, args=("The grace period is nearly over", ""))
        try:
            report.start()
            report.join(LAST_LOG_TIMEOUT)
        finally:
            os._exit(EXIT_STUCK)

    threading.Thread(target=watch, name="trioruntime exit deadline", daemon=True).start()
    try:
        yield
    finally:
        left_block.set()


def exit_stuck(problem: str, task_stacks: str) -> NoReturn:
    """Log the stacks and end the process. An ordinary exit could wait for ever for stuck code."""
    try:
        stacks = (task_stacks + _thread_stacks()).rstrip()
        logger.critical("%s; exiting with status %d.\n%s", problem, EXIT_STUCK, stacks)
        # `os._exit` flushes nothing, so that is done here.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        logging.shutdown()
        if reporting.reporter and reporting.reporter.needs_flush():
            # The thread of `exiting_by` cuts this short at the end of the grace period.
            reporting.reporter.flush(math.inf)
    finally:
        os._exit(EXIT_STUCK)


def _thread_stacks() -> str:
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name!r}:\n" + "".join(traceback.format_stack(frames[thread.ident]))
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and thread.ident in frames
    )
