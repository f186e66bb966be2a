"""The tasks and threads that bridged calls have started, and for which of them a stop waits.

Libraries start endless tasks, such as keep-alives, from whichever call first uses them. So a stop
waits only for the service's own work: what its code started, and what runs its code.
"""

import collections
import contextlib
import dataclasses
import functools
import sysconfig
import weakref
from pathlib import PurePath
from types import FrameType
from typing import Protocol

import trio

# The most kinds of child that one warning names.
MAX_NAMED = 10

# Code in these packages starts a task on behalf of its caller.
INTERMEDIARIES = ("asyncio", "trioruntime")


class Parent(Protocol):
    """The bridged call that has started a child."""

    has_ended: bool


@dataclasses.dataclass(eq=False, slots=True)
class Child:
    """A task, or a job in an executor, that a bridged call has started.

    Attributes:
        call: That call. It is held weakly, since this record can outlast the child.
        origin: The line that started it.
        is_own: Whether it is the service's own work, and not a library's.
    """

    call: weakref.ref[Parent]
    name: str
    origin: str
    is_own: bool

    @property
    def is_left_behind(self) -> bool:
        call = self.call()
        return call is None or call.has_ended


class Children:
    """The running children of the calls on one loop.

    Any thread may add and remove them, so Trio's thread only looks at copies of the set.
    """

    def __init__(self) -> None:
        self._service_package: str | None = None
        self._token = trio.lowlevel.current_trio_token()
        self._running: set[Child] = set()
        # The child for which Trio waits, with the event that wakes it.
        self._awaited: dict[Child, trio.Event] = {}
        # The children that a warning has named.
        self._named: set[Child] = set()

    def set_service_package(self, package: str) -> None:
        """Count the code of *package* as the service's, even if it is installed like a library."""
        self._service_package = package

    def add(self, child: Child) -> None:
        self._running.add(child)

    def remove(self, child: Child) -> None:
        """Note that *child* has ended. The garbage collector may call this, and a second time."""
        self._running.discard(child)
        if (ended := self._awaited.get(child)) is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(ended.set)

    async def wait_for_own(self) -> None:
        """Wait until none of the service's own work is left behind. One task may wait at a time."""
        while children := self._left_behind(only_own=True):
            for child in children:
                ended = trio.Event()
                # This comes before the check, so that the end of the child cannot be missed.
                self._awaited = {child: ended}
                if child in self._running:
                    await ended.wait()

    def name_left_behind(self, *, only_own: bool) -> str:
        """Describe the children whose calls have ended, except those that were described before."""
        counts = collections.Counter[str]()
        for child in self._left_behind(only_own=only_own):
            if child not in self._named:
                self._named.add(child)
                counts[f"{child.name} from {child.origin}"] += 1
        names = [
            name if count == 1 else f"{name} ({count} times)"
            for name, count in counts.most_common(MAX_NAMED)
        ]
        if len(counts) > MAX_NAMED:
            names.append(f"{len(counts) - MAX_NAMED} more kinds")
        return "; ".join(names)

    def is_service_code(self, frame: FrameType) -> bool:
        package = package_of(frame)
        if package in INTERMEDIARIES:
            return False
        return package == self._service_package or not _is_installed(frame.f_code.co_filename)

    def _left_behind(self, *, only_own: bool) -> list[Child]:
        return [
            child
            for child in self._running.copy()
            if child.is_left_behind and (child.is_own or not only_own)
        ]


def package_of(frame: FrameType) -> str:
    """Return the top-level package of the code in *frame*, even if that is run with `-m`."""
    variables = frame.f_globals
    return str(variables.get("__package__") or variables.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_installed(filename: str) -> bool:
    """Say whether *filename* belongs to the standard library or to an installed package."""
    path = PurePath(filename)
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_in_site or path.is_relative_to(sysconfig.get_path("stdlib"))
