"""Runs `trioruntime run --workers` for a benchmark or a trial, and follows its log."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .harness import REPLY_TIMEOUT, ROOT, BenchmarkError

COMMAND = [sys.executable, "-c", "from trioruntime.cli import main; main()", "run"]


@dataclass(frozen=True)
class Fleet:
    process: subprocess.Popen[bytes]
    log: Path

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            raise BenchmarkError(f"The run ended with {status}:\n{self.log.read_text()[-3000:]}")

    def wait_until(self, holds: Callable[[], object], timeout: float = REPLY_TIMEOUT) -> bool:
        deadline = time.monotonic() + timeout
        while not holds():
            self.check_alive()
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def find(self, pattern: str) -> list[str]:
        return re.findall(pattern, self.log.read_text())

    def wait_for(self, pattern: str, count: int = 1) -> list[str]:
        """Wait until the log has *count* matches of *pattern*, and return them."""
        if not self.wait_until(lambda: len(self.find(pattern)) >= count):
            raise BenchmarkError(f"The log has fewer than {count} of {pattern!r}")
        return self.find(pattern)


@contextmanager
def run_fleet(
    target: str, workers: int, *args: str, environment: Mapping[str, str]
) -> Iterator[Fleet]:
    """Yield once every worker has started. The run must then end cleanly on SIGTERM."""
    with tempfile.NamedTemporaryFile("ab") as log:
        command = [*COMMAND, target, f"--workers={workers}", *args]
        with subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log
        ) as process:
            fleet = Fleet(process, Path(log.name))
            try:
                fleet.wait_for("has started", workers)
                yield fleet
            finally:
                process.terminate()
        if process.returncode:
            fleet.check_alive()
