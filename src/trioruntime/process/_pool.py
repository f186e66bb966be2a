"""The component that keeps worker processes, and hands calls to them."""

import dataclasses
import functools
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, Unpack, cast

import trio

from .. import (
    Backoff,
    Component,
    ComponentOptions,
    LifecycleError,
    Outcome,
    Stage,
    State,
    Statistics,
)
from .._core.cpus import own_share_of_cpus
from .._core.extras import set_up_django
from .._core.unawaited import call_watched, mark_async
from ..lowlevel import Validator, get_logger, record_completion, watched
from . import _child
from ._functions import name_of, require_body_parameter, require_importable, require_plain
from ._replies import Reply, WorkerError
from ._wire import Chunks, encode
from ._worker import DiedIdle, Worker, killing_programs_if_killed, open_worker

logger = get_logger("trioruntime")

T = TypeVar("T")
P = ParamSpec("P")
ArgsT = TypeVarTuple("ArgsT")

MAX_WORKERS = 1024

# The delays between attempts to start a replacement.
RESTART_BACKOFF = Backoff(0.5, limit=30)


class ProcessPool(Component):
    """Runs plain functions in worker processes, from its start until its close.

    The workers are spawned, never forked. A cancelled call kills its worker, and a worker that dies
    fails only the call that it was running. Either is replaced in the background. Workers ignore
    Ctrl-C and SIGTERM, and end with their parent. The close kills any call that is still running.

    Args:
        workers: How many processes to keep. `None` is the CPUs that the container may use,
            which the workers of `--workers` divide among them.
        init: An importable function that each worker calls before it imports the wrapped
            functions. If it raises during the start, the start fails.
        max_tasks: The calls after which a worker is replaced, to give back leaked memory.

    Attributes:
        workers: How many processes the pool keeps.
    """

    default_name = "processes"
    backend = "process"

    def __init__(
        self,
        workers: int | None = None,
        *,
        init: Callable[[], object] | None = None,
        max_tasks: int | None = None,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        validator = Validator(self)
        self.workers = (
            own_share_of_cpus()
            if workers is None
            else validator.whole("workers", workers, 1, MAX_WORKERS)
        )
        if init is not None:
            require_importable(validator, "init", init)
        self._init = init
        self._max_tasks = None if max_tasks is None else validator.whole("max_tasks", max_tasks, 1)
        # The functions that were wrapped before the start. Each worker imports them as it starts.
        self._wrapped: list[Callable[..., object]] = []
        # The mark of each worker, which its programs inherit, begins with this.
        self._mark = secrets.token_hex(8)
        self._is_open = False
        # The workers that have started. Each is in the channel, or held by one call, or retired.
        self._started: set[Worker] = set()
        self._offer, self._idle = trio.open_memory_channel[Worker](self.workers)
        self._last_start_failed = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        for fn in self._wrapped:
            # After `encode = pool.wrap(encode)`, the name no longer leads to the function.
            require_importable(Validator(self), "fn", fn)
        # These are separate jobs, because the functions' modules may need `init` to have run.
        self._preparations = [encode((_child.import_functions, (self._wrapped,)))]
        if self._init is not None:
            self._preparations.insert(0, encode((_child.call_init, (self._init,))))
        self._preparations.insert(0, encode((set_up_django, ())))
        report, reports = trio.open_memory_channel[Exception | None](self.workers)
        failure = None
        async with killing_programs_if_killed(self._mark), trio.open_nursery() as nursery:
            for _ in range(self.workers):
                nursery.start_soon(self._keep_worker, report.send_nowait)
            try:
                for _ in range(self.workers):
                    if (failure := await reports.receive()) is not None:
                        break
                else:
                    self._is_open = True
                    yield
            finally:
                # New calls are refused from here on, and those that wait for a worker are woken.
                self._is_open = False
                self._idle.close()
                nursery.cancel_scope.cancel()
        # Every worker tends to fail in the same way, so only the first error is raised.
        if failure is not None:
            raise failure

    @watched
    async def run(self, fn: Callable[[*ArgsT], T], *args: *ArgsT) -> T:
        """Wait for a free worker, call `fn(*args)` in it, and return or raise what that does.

        The function, its arguments and its result are pickled. An error keeps the worker's
        traceback. If this is cancelled while the function runs, the worker is killed.

        Raises:
            WorkerError: The worker died, or the result or the error could not be brought back.
            TypeError: The function or an argument cannot be pickled.
            LifecycleError: The pool is not open.
        """
        require_plain(Validator(f"{self.name}.run"), "fn", fn)
        name = name_of(fn)
        try:
            job = encode((fn, args))
        except Exception as error:
            raise TypeError(
                f"{self.name}: {name} must be importable, and its arguments picklable: {error}"
            ) from error
        while True:
            with self._observing(Stage.CHECKOUT):
                worker = await self._take_worker()
            try:
                with self._observing(Stage.INVOKE):
                    reply = await self._call(worker, job, name)
                    # A cancellation may have come after the reply, and before this task ran again.
                    record_completion()
                    return cast(T, reply.unwrap(name))
            except DiedIdle:
                # The job has not begun, so another worker can run it.
                logger.warning("%s: worker %d died while it was idle", self.name, worker.pid)

    def wrap(self, fn: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
        """Return a Trio function with the same signature, such as a handler for a `Consumer`.

        Raises:
            ConfigError: A worker could not import *fn*, or it takes a `Message` and not a body.
        """
        validator = Validator(f"{self.name}.wrap")
        require_importable(validator, "fn", fn)
        require_body_parameter(validator, fn)
        if self.state is State.NEW:
            self._wrapped.append(fn)

        @functools.wraps(fn, updated=())
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
            return call_watched(self, name_of(fn), self.run, functools.partial(fn, *args, **kwargs))

        return mark_async(wrapper)

    async def check(self) -> None:
        """Raise if no worker is left and the last attempt to start one has failed."""
        if self._last_start_failed and not self._started:
            raise WorkerError(f"{self.name} has no worker, and cannot start one")

    def statistics(self) -> Statistics:
        """`active_jobs` counts the calls that are running in a worker."""
        active = sum(worker.running is not None for worker in self._started)
        return dataclasses.replace(super().statistics(), active_jobs=active)

    def describe_work(self) -> Iterable[str]:
        """Return a line for each busy worker, and one for the calls that wait for a worker."""
        for worker in sorted(self._started, key=lambda worker: worker.pid):
            if worker.running:
                name, began = worker.running
                yield f"worker {worker.pid}: running {name} for {trio.current_time() - began:.1f} s"
        if waiting := self._idle.statistics().tasks_waiting_receive:
            yield f"calls that wait for a worker: {waiting}"

    async def _take_worker(self) -> Worker:
        if self._is_open:
            with suppress(trio.ClosedResourceError):
                worker = await self._idle.receive()
                # The pool may have closed after it handed this worker over.
                if self._is_open:
                    return worker
        raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")

    async def _call(self, worker: Worker, job: Chunks, name: str) -> Reply:
        try:
            return await worker.call(job, name)
        finally:
            if worker.calls == self._max_tasks:
                worker.retired.set()
            if self._is_open and not worker.retired.is_set():
                self._offer.send_nowait(worker)

    async def _keep_worker(self, report: Callable[[Exception | None], None]) -> None:
        """Keep one worker running, and *report* how the start of the first one went.

        A replacement starts here and not in a caller's task. Otherwise a handler's timeout could
        kill each new worker before a slow `init` had finished.
        """
        async with open_worker(self.name, self._mark, self.close_timeout) as worker:
            try:
                await worker.start(self._preparations)
            except Exception as error:
                report(error)
                return
            report(None)
            await self._lend_until_retired(worker)
        failures = 0
        while True:
            try:
                await self._run_replacement()
                failures = 0
            except Exception:
                failures += 1
                self._last_start_failed = True
                delay = RESTART_BACKOFF.delay(failures)
                logger.exception("%s: a worker did not start; next try in %.1f s", self.name, delay)
                await trio.sleep(delay)

    async def _run_replacement(self) -> None:
        async with open_worker(self.name, self._mark, self.close_timeout) as worker:
            with self._observing(Stage.RESTART), trio.fail_after(self.start_timeout):
                await worker.start(self._preparations)
            self._last_start_failed = False
            await self._lend_until_retired(worker)

    async def _lend_until_retired(self, worker: Worker) -> None:
        self._started.add(worker)
        try:
            # The close may have begun while the worker's last reply was on its way.
            with suppress(trio.BrokenResourceError):
                self._offer.send_nowait(worker)
            await worker.retired.wait()
        finally:
            self._started.remove(worker)

    @contextmanager
    def _observing(self, stage: Stage) -> Iterator[None]:
        began = trio.current_time()
        outcome = Outcome.CANCELLED
        try:
            yield
            outcome = Outcome.SUCCESS
        except Exception:
            outcome = Outcome.FAILURE
            raise
        finally:
            self.observe(stage, outcome, seconds=trio.current_time() - began)
