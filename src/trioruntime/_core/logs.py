"""The runtime's loggers, and what keeps a lasting fault from flooding them."""

import contextlib
import logging
import sys
import traceback
from typing import Any


class GuardedLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger whose calls never raise.

    The logging module lets an error from a filter, a record factory or a handler's own `emit`
    reach the caller. The caller here may be halfway through acknowledging or closing.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger)
        self._failures = 0

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        # The record must name the caller's line, and not this one.
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        try:
            self.logger.log(level, msg, *args, **kwargs)
        except Exception:
            self._failures += 1
            if should_log(self._failures):
                self._report_failure()

    def _report_failure(self) -> None:
        # Logging is what is broken, so this goes where the logging module reports its own errors.
        with contextlib.suppress(Exception):
            text = f"A log filter or handler failed, and a record of {self.name} was lost:\n"
            sys.stderr.write(text + traceback.format_exc(chain=False))


def get_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return `logging.getLogger(name)`, wrapped so that a failing filter or handler can't raise."""
    return GuardedLogger(logging.getLogger(name))


def should_log(occurrence: int) -> bool:
    """Pick the 1st, 2nd, 4th, 8th... occurrence of a repeated fault."""
    return occurrence.bit_count() == 1


logger = get_logger("trioruntime")
