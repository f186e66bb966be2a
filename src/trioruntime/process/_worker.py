"""One worker process, as its parent sees it."""

import contextlib
import math
import os
import signal
from collections.abc import AsyncIterator

import trio
import trio_parallel

from ..lowlevel import get_logger
from . import _child
from ._replies import Reply, WorkerError

logger = get_logger("trioruntime")


class DiedIdle(WorkerError):
    """The process was already dead when it was given a job, so the job never began."""


class Worker:
    """A process that runs one call at a time. It has a context of trio-parallel to itself.

    Attributes:
        pid: The ID of the process and of its process group, once it has started.
        calls: How many calls it has been given, without the one that prepared it.
        running: The name of the function that it runs and when that began, or `None`.
        retired: Set once it must get no more calls.
    """

    def __init__(self, context: trio_parallel.WorkerContext) -> None:
        self._context = context
        # trio-parallel's default limiter is shared by all pools, and counts the host's CPUs.
        self._limiter = trio.CapacityLimiter(1)
        self.pid = 0
        self.calls = 0
        self.running: tuple[str, float] | None = None
        self.retired = trio.Event()

    async def start(self, preparation: bytes) -> None:
        """Spawn the process and run the job *preparation* in it, raising what that raises."""
        try:
            self.pid = await self._context.run_sync(
                _child.set_up, kill_on_cancel=True, limiter=self._limiter
            )
        except trio_parallel.BrokenWorkerError as error:
            raise WorkerError(
                f"a worker {_describe_end(error)} as it started; see its standard error. A worker "
                "imports the main script, so guard trio.run with __name__ == '__main__'"
            ) from None
        reply = await self._run(preparation, "init")
        reply.unwrap("init")

    async def call(self, job: bytes, name: str) -> Reply:
        """Run *job*, or raise `WorkerError` if the process dies.

        If this is cancelled, the process has been killed by the time that `Cancelled` is raised.
        """
        self.calls += 1
        return await self._run(job, name)

    def kill_if_busy(self) -> None:
        """Kill the process and the programs that it started, if a call is running."""
        if self.running:
            # macOS refuses to signal a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _run(self, job: bytes, name: str) -> Reply:
        reply: Reply | None = None
        self.running = (name, trio.current_time())
        try:
            if self._context.statistics().idle_workers:
                reply = await self._context.run_sync(
                    _child.call, job, kill_on_cancel=True, limiter=self._limiter
                )
        except trio_parallel.BrokenWorkerError as error:
            self.kill_if_busy()
            raise WorkerError(f"worker {self.pid} {_describe_end(error)} in {name}") from None
        except BaseException:
            # trio-parallel has killed the process, but not the programs that it started.
            self.kill_if_busy()
            raise
        finally:
            self.running = None
            if reply is None:
                self.retired.set()
        if reply is None:
            raise DiedIdle(f"worker {self.pid} died before {name} began")
        return reply


@contextlib.asynccontextmanager
async def open_worker(pool_name: str, exit_timeout: float) -> AsyncIterator[Worker]:
    """Yield a worker that has yet to start. It gets *exit_timeout* to exit, and is then killed."""
    try:
        async with trio_parallel.open_worker_context(
            idle_timeout=math.inf, grace_period=exit_timeout
        ) as context:
            worker = Worker(context)
            try:
                yield worker
            finally:
                # The context's exit is shielded and waits for a running call, so end that call.
                worker.kill_if_busy()
    except trio_parallel.BrokenWorkerError as error:
        logger.warning("%s: worker %d %s at its exit", pool_name, worker.pid, _describe_end(error))
        # This error has replaced whatever was leaving the block, which may be a cancellation.
        if error.__context__ is not None:
            raise error.__context__ from error.__context__.__cause__


def _describe_end(error: trio_parallel.BrokenWorkerError) -> str:
    # trio-parallel documents that the last argument is the `multiprocessing.Process`.
    status = error.args[-1].exitcode
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
