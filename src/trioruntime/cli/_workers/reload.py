"""The member of the parent's App that watches the source files, for `--reload`."""

import importlib.util
import logging
import os
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path

import trio

from ... import Component
from ..._core.extras import needing_extra
from ...lowlevel import get_logger

with needing_extra("reload", "--reload"):
    import watchfiles

logger = get_logger("trioruntime.workers")


class Reloader(Component):
    """Calls *on_change* when a Python file changes, in the working directory or with *target*."""

    drains = False

    def __init__(self, target: str, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._paths = _paths_to_watch(target)
        self._on_change = on_change
        # It would log a line of its own for each change.
        logging.getLogger("watchfiles").setLevel(logging.WARNING)

    async def work(self, stopping: trio.Event) -> None:
        logger.info("Watching the Python files in %s", ", ".join(map(str, self._paths)))
        batches = watchfiles.awatch(
            *self._paths, watch_filter=watchfiles.PythonFilter(), ignore_permission_denied=True
        )
        async with aclosing(batches):
            async for batch in batches:
                files = sorted({file for _, file in batch})
                for file in files:
                    # Python would take the old bytecode for a file that keeps its size and is
                    # saved twice within a second.
                    with suppress(OSError):
                        os.remove(importlib.util.cache_from_source(file))
                logger.info("Reloading, because %s has changed", files[0])
                self._on_change()


def _paths_to_watch(target: str) -> list[Path]:
    """Return the working directory, and the target's package if that is somewhere else."""
    here = Path.cwd()
    package = target.partition(":")[0].partition(".")[0]
    # The target of `manage.py trioruntime` is this package, and the project is beside that script.
    if package == "trioruntime":
        package = os.environ.get("DJANGO_SETTINGS_MODULE", "").partition(".")[0]
    # Finding a name without dots imports nothing.
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or not spec.has_location or spec.origin is None:
        return [here]
    directory = Path(spec.origin).resolve().parent
    # Its siblings are watched too, unless they are the installed packages.
    beside = directory.parent if spec.submodule_search_locations else directory
    if beside.name != "site-packages":
        directory = beside
    return [here] if directory.is_relative_to(here) else [here, directory]
