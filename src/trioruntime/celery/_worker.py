"""Does for a Celery app what Celery's worker does at its start and its stop. All of it blocks."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from celery import signals
from celery.app import trace
from celery.utils.nodenames import default_nodename
from celery.utils.time import rate

from ..lowlevel import get_logger
from . import _checks
from ._django import fit_django_fixup
from ._rate import RateLimit
from ._redaction import filter_trace_record

logger = get_logger("trioruntime.celery")


@dataclass(frozen=True, slots=True)
class Runnable:
    """A task, the function of Celery's that runs it, and its rate limit."""

    task: Any
    trace: Callable[..., Any]
    rate_limit: RateLimit | None


class Worker:
    """Stands for Celery's worker, and is the sender of its signals.

    All the consumers of one app share a worker, so that each signal is sent once in a process.
    """

    # Celery's Django fixup reads this.
    pool_cls = "threads"

    _running: ClassVar[dict[Any, "Worker"]] = {}
    _running_lock = threading.Lock()

    def __init__(self, app: Any) -> None:
        self.app = app
        self.hostname: str = default_nodename("")
        self._users = 0
        self._lock = threading.Lock()
        self._runnables: dict[str, Runnable] = {}
        self._named_for_time_limit: set[str] = set()

    @classmethod
    def acquire(cls, app: Any, queue: str | None = None) -> "Worker":
        """Return the started worker of *app*, or raise if the tasks of *queue* cannot run."""
        with cls._running_lock:
            worker = cls._running.get(app) or cls(app)
            if not worker._users:
                worker._load()
            if queue is not None:
                _checks.refuse_serializers(app, queue)
            worker._add_user()
            cls._running[app] = worker
            return worker

    def release(self) -> None:
        """Undo one `acquire`. The last sends the signals of a stop."""
        with self._running_lock:
            self._users -= 1
            if self._users:
                return
            del self._running[self.app]
            signals.worker_shutting_down.send(self.hostname, sig="SIGTERM", how="Warm", exitcode=0)
            signals.worker_process_shutdown.send(self.hostname, pid=os.getpid(), exitcode=0)
            self.app.loader.shutdown_worker()
            signals.worker_shutdown.send(self)

    def find(self, name: str) -> Runnable | None:
        """Return the task that the app has registered as *name*. Nothing is imported."""
        if runnable := self._runnables.get(name):
            return runnable
        with self._lock:
            if name not in self._runnables and name in self.app.tasks:
                self._runnables[name] = self._prepare(name, self.app.tasks[name])
            return self._runnables.get(name)

    def note_time_limit(self, name: str) -> None:
        """Say once that the task *name* runs without the time limit that its sender gave it."""
        if name not in self._named_for_time_limit:
            self._named_for_time_limit.add(name)
            logger.warning("CeleryTasks: %s: %s", _checks.NO_TIME_LIMIT, name)

    def _load(self) -> None:
        # Otherwise `current_app` and each `shared_task` would find a blank app in a new thread.
        self.app.set_current()
        self.app.set_default()
        fit_django_fixup(self.app)
        # This sets Django up, imports `imports` and `include`, and runs `autodiscover_tasks`.
        if self.app.loader.worker_initialized:
            # Celery sets that flag even if an import has failed, which must fail this start too.
            self.app.loader.import_default_modules()
        self.app.loader.init_worker()
        trace.setup_worker_optimizations(self.app, self.hostname)

    def _add_user(self) -> None:
        if not self._users:
            self._start()
        self._users += 1

    def _start(self) -> None:
        app, hostname = self.app, self.hostname
        logging.getLogger(trace.__name__).addFilter(filter_trace_record)
        signals.celeryd_init.send(hostname, instance=self, conf=app.conf, options={})
        signals.worker_init.send(self)
        signals.celeryd_after_setup.send(hostname, instance=self, conf=app.conf)
        app.loader.init_worker_process()
        signals.worker_process_init.send(hostname)
        for shortcoming in _checks.shortcomings(app):
            logger.warning("CeleryTasks: %s", shortcoming)
        self._named_for_time_limit.update(_checks.tasks_with_time_limit(app))
        signals.worker_ready.send(self)

    def _prepare(self, name: str, task: Any) -> Runnable:
        app = self.app
        # Sentry replaces `build_tracer`, so it is looked up as late as possible.
        tracer = trace.build_tracer(name, task, app.loader, self.hostname, app=app)
        per_second = 0 if app.conf.worker_disable_rate_limits else rate(task.rate_limit)
        return Runnable(task, tracer, RateLimit(per_second) if per_second else None)
