"""The process that enforces the workers' grace periods if the parent is killed.

A worker that is stopped, or whose C code holds the GIL, cannot end itself. `PR_SET_PDEATHSIG`
would end it, but would also kill every healthy worker in the middle of its drain.
"""

import os
import subprocess
import sys
from contextlib import suppress

from . import guard_program


class Guard:
    """Starts the process. It does nothing for as long as this one lives."""

    def __init__(self) -> None:
        self._watched: set[int] = set()
        reading, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", guard_program.__file__],
            stdin=reading,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(reading)

    def watch(self, pid: int, grace_period: float) -> None:
        self._watched.add(pid)
        self._tell(f"{pid} {grace_period}\n")

    def forget(self, pid: int) -> None:
        self._watched.discard(pid)
        self._tell(f"{pid}\n")

    def close(self) -> None:
        """End the process, unless an error in the parent has left it workers to end."""
        os.close(self._pipe)
        if not self._watched:
            self._process.kill()
            self._process.wait()

    def _tell(self, line: str) -> None:
        with suppress(BrokenPipeError):
            try:
                os.write(self._pipe, line.encode())
            except BlockingIOError:
                # A guard that missed a line could kill a process that has a dead worker's ID.
                self._process.kill()
