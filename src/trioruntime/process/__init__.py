"""Run CPU-bound functions and handlers in worker processes."""

from .._core.extras import needing_extra

with needing_extra("process", "trioruntime.process"):
    from ._pool import ProcessPool
    from ._replies import WorkerError

__all__ = ["ProcessPool", "WorkerError"]
