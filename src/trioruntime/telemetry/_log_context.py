"""A logging filter that says which component, and which message, a record belongs to."""

import logging

from .._core.context import current_message_id
from .._core.workers import this_process
from ..lowlevel import current_component


class LogContext(logging.Filter):
    """For a handler's `addFilter`: gives each record a `component`, `message_id` and `worker`.

    The last is the slot under `--workers`. Where one does not apply, it is *absent*.
    """

    def __init__(self, absent: str | None = "-") -> None:
        super().__init__()
        self._absent = absent

    def filter(self, record: logging.LogRecord) -> bool:
        component = current_component()
        name = self._absent if component is None else component.name
        # A record keeps any value that it already has, from `extra=` or from an earlier filter.
        record.__dict__.setdefault("component", name)
        record.__dict__.setdefault("message_id", current_message_id.get() or self._absent)
        worker = this_process.worker
        record.__dict__.setdefault("worker", worker.slot if worker else self._absent)
        return True
