"""The runtime's loggers, and what keeps a lasting fault from flooding them."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from .redaction import blank_secrets, without_secrets


class GuardedLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger whose calls never raise, and whose records hold no URL's password or query.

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
            if self.logger.isEnabledFor(level):
                kwargs["exc_info"] = _blanked_exc_info(kwargs.get("exc_info"))
                self.logger.log(level, *_blanked_message(msg, args), **kwargs)
        except Exception:
            self._failures += 1
            if should_log(self._failures):
                self._report_failure()

    def _report_failure(self) -> None:
        # Logging is what is broken, so this goes where the logging module reports its own errors.
        with contextlib.suppress(Exception):
            text = f"A log filter or handler failed, and a record of {self.name} was lost:\n"
            sys.stderr.write(text + blank_secrets(traceback.format_exc(chain=False)))


def _blanked_message(msg: object, args: tuple[object, ...]) -> tuple[object, ...]:
    """Return *msg* and *args* as they are, or only the finished text if that had to be blanked."""
    values = args[0] if len(args) == 1 and isinstance(args[0], Mapping) and args[0] else args
    text = str(msg) % values if args else str(msg)
    blanked = blank_secrets(text)
    return (msg, *args) if blanked == text else (blanked,)


def _blanked_exc_info(exc_info: object) -> object:
    """Take *exc_info* in any of the forms that the logging module does."""
    if isinstance(exc_info, BaseException):
        error: BaseException | None = exc_info
    elif not exc_info:
        return None
    else:
        error = exc_info[1] if isinstance(exc_info, tuple) else sys.exception()
    if error is None or (copy := without_secrets(error)) is error:
        return exc_info
    # A traceback takes the type's name from the copy. A filter can still compare the real type.
    return type(error), copy, copy.__traceback__


def get_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return `logging.getLogger(name)`, wrapped so that a failing filter or handler can't raise.

    The user, the password and the query of each URL are blanked, in messages and in tracebacks.
    """
    return GuardedLogger(logging.getLogger(name))


def should_log(occurrence: int) -> bool:
    """Pick the 1st, 2nd, 4th, 8th... occurrence of a repeated fault."""
    return occurrence.bit_count() == 1


logger = get_logger("trioruntime")
