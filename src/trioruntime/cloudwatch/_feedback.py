"""Tells which log records were caused by sending logs, so that they are not sent in turn."""

import logging
from collections.abc import Callable

# The attribute that marks such a record. It survives copying and pickling.
MARK = "_trioruntime_log_shipping"


class MarkingFactory:
    """A log record factory that marks what *inner* makes while `is_shipping()` is true.

    Behind a `QueueHandler`, a handler runs in another thread, where the context of the code that
    logged is gone. The factory is the only hook that runs in that context for every logger.
    """

    def __init__(
        self, inner: Callable[..., logging.LogRecord], is_shipping: Callable[[], bool]
    ) -> None:
        self._inner = inner
        self._is_shipping = is_shipping

    def __call__(self, *args: object, **kwargs: object) -> logging.LogRecord:
        record = self._inner(*args, **kwargs)
        if self._is_shipping():
            setattr(record, MARK, True)
        return record


def mark_records(is_shipping: Callable[[], bool]) -> None:
    """Wrap the process's log record factory, unless it is already ours."""
    factory = logging.getLogRecordFactory()
    if not isinstance(factory, MarkingFactory):
        logging.setLogRecordFactory(MarkingFactory(factory, is_shipping))


def is_marked(record: logging.LogRecord) -> bool:
    return hasattr(record, MARK)
