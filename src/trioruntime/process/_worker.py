"""One worker process, as its parent sees it."""

import contextlib
import multiprocessing
import multiprocessing.util
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator

import trio

from ..lowlevel import call_in_trio, get_logger
from . import _child, _programs
from ._replies import Reply, WorkerError, decode_reply
from ._wire import HEADER, Chunks

logger = get_logger("trioruntime")

# The seconds to wait for a process that has been sent SIGKILL.
KILL_TIMEOUT = 5


class DiedIdle(WorkerError):
    """The process was already dead when it was given a job, so the job never began."""


class Worker:
    """A process that runs one call at a time.

    Attributes:
        pid: The ID of the process and of its session, once it has started.
        calls: How many calls it has been given, without those that prepared it.
        running: The name of the function that it runs and when that began, or `None`.
        retired: Set once it must get no more calls.
    """

    def __init__(self, pool_mark: str, exit_timeout: float) -> None:
        self._mark = pool_mark + secrets.token_hex(8)
        self._exit_timeout = exit_timeout
        own_end, self._workers_end = socket.socketpair()
        self._socket = trio.socket.from_stdlib_socket(own_end)
        # This is no daemon, because a daemon may not have children.
        self._process = multiprocessing.get_context("spawn").Process(
            target=_child.serve, args=(self._workers_end, self._mark), daemon=False
        )
        # Handlers may hold every thread that Trio's default limiter allows.
        self._limiter = trio.CapacityLimiter(1)
        self._exited = trio.Event()
        self._was_asked_to_exit = False
        self.pid = 0
        self.calls = 0
        self.running: tuple[str, float] | None = None
        self.retired = trio.Event()

    async def start(self, preparations: list[Chunks]) -> None:
        """Spawn the process and run each of the jobs in it, raising what they raise."""
        token = trio.lowlevel.current_trio_token()
        await trio.to_thread.run_sync(self._spawn, token, limiter=self._limiter)
        try:
            await self._receive_reply()
        except (EOFError, OSError):
            await self._end(patience=self._exit_timeout)  # noqa: ASYNC120 - it shields itself
            raise WorkerError(
                f"a worker {self._describe_end()} as it started; see its standard error. A worker "
                "imports the main script, so guard trio.run with __name__ == '__main__'"
            ) from None
        except BaseException:
            await self._end(patience=0)  # noqa: ASYNC102 - it shields itself
            raise
        for job in preparations:
            (await self._run(job, "init")).unwrap("init")

    async def call(self, job: Chunks, name: str) -> Reply:
        """Run *job*, or raise `WorkerError` if the process dies.

        If this is cancelled, the process has been killed by the time that `Cancelled` is raised.
        """
        self.calls += 1
        return await self._run(job, name)

    async def close(self, pool_name: str) -> None:
        """End the process, at once if a call is running. This ignores a cancellation."""
        with self._socket, self._workers_end:
            if not self.pid or self._exited.is_set():
                return
            if self.running:
                await self._end(patience=0)
                return
            self._was_asked_to_exit = True
            self._hang_up()
            await self._end(patience=self._exit_timeout)
            if self._process.exitcode:
                end = self._describe_end()
                logger.warning("%s: worker %d %s at its exit", pool_name, self.pid, end)

    def _spawn(self, token: trio.lowlevel.TrioToken) -> None:
        with self._workers_end:
            self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid
        name = f"trioruntime watching worker {self.pid}"
        threading.Thread(target=self._watch, args=(token,), name=name, daemon=True).start()

    def _watch(self, token: trio.lowlevel.TrioToken) -> None:
        """Wait for the process itself. Its socket may stay open in a child that it has forked."""
        # `multiprocessing` waits for its processes as the interpreter exits, and calls this first.
        # The pool is still open then if it runs in a daemon thread.
        at_exit = multiprocessing.util.Finalize(None, self._hang_up, exitpriority=0)
        try:
            # With no timeout, this uses `waitpid` and not a pipe.
            self._process.join()
            if self._process.exitcode or not self._was_asked_to_exit:
                _programs.kill_programs(self._mark, self.pid)
        finally:
            at_exit.cancel()
            call_in_trio(token, self._note_exit)

    def _note_exit(self) -> None:
        self._exited.set()
        self._hang_up()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def _run(self, job: Chunks, name: str) -> Reply:
        may_have_begun = False
        self.running = (name, trio.current_time())
        try:
            for chunk in job:
                unsent = memoryview(chunk)
                while unsent:
                    unsent = unsent[await self._socket.send(unsent) :]
                    may_have_begun = True
            return await self._receive_reply()
        except (EOFError, OSError, trio.ClosedResourceError):
            await self._end(patience=self._exit_timeout)  # noqa: ASYNC120 - it shields itself
            if not may_have_begun:
                raise DiedIdle(f"worker {self.pid} died before {name} began") from None
            raise WorkerError(f"worker {self.pid} {self._describe_end()} in {name}") from None
        except BaseException:
            await self._end(patience=0)  # noqa: ASYNC102 - it shields itself
            raise
        finally:
            self.running = None

    async def _receive_reply(self) -> Reply:
        is_error, size = HEADER.unpack(await self._receive(HEADER.size))
        return decode_reply(await self._receive(size), is_error=is_error)

    async def _receive(self, size: int) -> bytearray:
        buffer = bytearray(size)
        unfilled = memoryview(buffer)
        while unfilled:
            if not (count := await self._socket.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return buffer

    async def _end(self, patience: float) -> None:
        """Wait *patience* seconds for the process to exit, and then kill it and its programs."""
        with trio.move_on_after(patience, shield=True):
            await self._exited.wait()
        if not self._exited.is_set():
            with trio.move_on_after(KILL_TIMEOUT, shield=True):
                try:
                    # The search comes first, while the programs are still the worker's descendants.
                    await trio.to_thread.run_sync(
                        _programs.kill_programs,
                        self._mark,
                        self.pid,
                        limiter=self._limiter,
                        abandon_on_cancel=True,
                    )
                finally:
                    # A worker that is still starting has no session of its own.
                    self._process.kill()
                await self._exited.wait()
        self.retired.set()

    def _describe_end(self) -> str:
        if (status := self._process.exitcode) is None:
            return "ended"
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"


@contextlib.asynccontextmanager
async def open_worker(pool_name: str, pool_mark: str, timeout: float) -> AsyncIterator[Worker]:
    """Yield a worker that has yet to start. Half of *timeout* is for its exit, half for a kill."""
    worker = Worker(pool_mark, exit_timeout=timeout / 2)
    try:
        yield worker
    finally:
        await worker.close(pool_name)  # noqa: ASYNC102 - it shields itself


@contextlib.asynccontextmanager
async def killing_programs_if_killed(pool_mark: str) -> AsyncIterator[None]:
    """Keep a small process that kills the pool's programs if this one dies within the block."""
    if sys.platform != "linux":
        yield
        return
    command = [sys.executable, "-I", "-S", _programs.__file__, pool_mark]
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, start_new_session=True
    )
    assert process.stdin is not None
    try:
        yield
    finally:
        process.kill()
        with trio.move_on_after(KILL_TIMEOUT, shield=True):
            await process.stdin.aclose()
            await process.wait()
