"""Serves a component as the whole program, and turns the way it ends into an exit status."""

from collections.abc import Awaitable, Callable

import trio

from .. import Component, ComponentError, ComponentFailed, ConfigError, ShutdownStuck, StartError
from .._core.component import lifecycle_of
from .._core.stacks import format_stacks
from ..lowlevel import get_logger
from ._exit import exit_stuck, exiting_by

logger = get_logger("trioruntime")

# The exit statuses, which `trioruntime run --help` lists. `exit_stuck` ends with 5.
EXIT_BAD_SETTING = 2
EXIT_FAILED_START = 3
EXIT_FAILED_COMPONENT = 4
EXIT_FAILED_SHUTDOWN = 6

# The seconds to wait before printing the stacks of a stuck shutdown. The runtime's own tasks end in
# that time, so only the stuck ones are shown.
STACK_DUMP_DELAY = 0.25

STUCK = "The shutdown is stuck"

# A function that runs beside the root from when that begins to start, and is cancelled at the end.
Companion = Callable[[Component], Awaitable[None]]


def serve(root: Component, *companions: Companion) -> int:
    """Return the exit status, or end the process if code is stuck. The runtime logs the errors."""
    lifecycle = lifecycle_of(root)
    try:
        with exiting_by(lambda: lifecycle.exit_deadline):
            trio.run(_serve_watched, root, *companions)
    except ConfigError as error:
        logger.error("%s", error)
        return EXIT_BAD_SETTING
    except ComponentError as error:
        if any(isinstance(each, ShutdownStuck) for each in (error, *error.errors)):
            # Every task has ended by now, so only threads have stacks to show.
            exit_stuck(STUCK, task_stacks="")
        if isinstance(error, StartError):
            logger.debug("The start failed here", exc_info=error.cause)
            if isinstance(error.cause, ConfigError):
                return EXIT_BAD_SETTING
            return EXIT_FAILED_START
        if isinstance(error, ComponentFailed):
            return EXIT_FAILED_COMPONENT
        return EXIT_FAILED_SHUTDOWN
    return 0


async def _serve_watched(root: Component, *companions: Companion) -> None:
    # `serve` handles signals by default only when it runs in the main task. So it stays here,
    # and the watcher is a system task.
    trio.lowlevel.spawn_system_task(_exit_if_stuck, root, trio.lowlevel.current_task())
    for companion in companions:
        trio.lowlevel.spawn_system_task(companion, root)
    await root.serve()


async def _exit_if_stuck(root: Component, main: trio.lowlevel.Task) -> None:
    """End the process if the shutdown gives up on some code.

    `trio.run` cannot return while a task is stuck, so this must be done from inside it.
    """
    lifecycle = lifecycle_of(root)
    await lifecycle.wait_stopped()
    if lifecycle.run_is_stuck:
        await trio.sleep(STACK_DUMP_DELAY)
        tasks = [task for nursery in main.child_nurseries for task in nursery.child_tasks]
        exit_stuck(STUCK, "".join(map(format_stacks, tasks)))
