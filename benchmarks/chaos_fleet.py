"""Worker processes that are replaced when they end, as an orchestrator would replace them."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import trio

from .harness import REPLY_TIMEOUT, ROOT, BenchmarkError

GRACE = 30
GRACE_VARIABLE = "TRIORUNTIME_GRACE_PERIOD"
# trioruntime promises to have ended this many seconds before the grace period does.
MARGIN = 1


class Slot:
    """One place in the fleet. `keep_filled` must be running for the other methods to work.

    Of the slots that share a lock as *starting*, only one is starting a worker at any time.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        starting: trio.Lock | None = None,
    ) -> None:
        self.crashes = 0
        self.last_status: int | None = None  # Of the latest worker that obeyed its SIGTERM.
        self._command = command
        self._environment = environment
        self._log = log
        self._starting = starting or trio.Lock()
        self._ready = trio.Event()
        self._signalled = False

    async def keep_filled(self) -> None:
        while True:
            async with AsyncExitStack() as stack:
                async with self._starting:
                    await self._start(stack)
                self._signalled = False
                self._ready.set()
                await self._process.wait()
            if not self._signalled:
                self.crashes += 1
                self._ready = trio.Event()

    async def ready(self) -> None:
        await self._ready.wait()

    async def terminate(self, grace: float = GRACE) -> float:
        """Send SIGTERM, then SIGKILL after the grace period. Return the seconds until the exit."""
        process = await self._claim()
        began = trio.current_time()
        process.terminate()
        with trio.move_on_after(grace):
            self.last_status = await process.wait()
            return trio.current_time() - began
        self._kill_group()
        return grace

    async def kill(self) -> None:
        await self._claim()
        self._kill_group()

    async def _claim(self) -> trio.Process:
        await self.ready()
        self._ready, self._signalled = trio.Event(), True
        return self._process

    async def _start(self, stack: AsyncExitStack) -> None:
        with self._log.open("ab") as log:
            self._process = await trio.lowlevel.open_process(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,
            )
        stack.callback(self._kill_group)
        assert self._process.stdout
        output = await stack.enter_async_context(self._process.stdout)
        said = b""
        with trio.move_on_after(REPLY_TIMEOUT):
            said = await output.receive_some()
        if not said.startswith(b"ready"):
            raise BenchmarkError(f"A worker did not start:\n{self._log.read_text()[-2000:]}")

    def _kill_group(self) -> None:
        # The whole group, because taskiq, Celery and Dramatiq do their work in child processes.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
