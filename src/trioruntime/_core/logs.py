"""The runtime's loggers, and what keeps a lasting fault from flooding them."""

import contextlib
import logging
import math
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import trio

from .redaction import blank_secrets, without_secrets
from .reporting import REPORTED, Reporter, Work, reporting

# A fault that stays away for longer than this many seconds is logged afresh when it returns.
QUIET_PERIOD = 60.0


def should_log(occurrence: int) -> bool:
    """Pick the 1st, 2nd, 4th, 8th... occurrence of a repeated fault."""
    return occurrence.bit_count() == 1


class RepeatedFault:
    """Logs the 1st, 2nd, 4th, 8th... occurrence of one fault, so that it cannot flood the log.

    The count starts again once the fault has stayed away for a minute. A success does not reset
    it, because a fault that comes and goes would then be logged every time.

    Args:
        logger: Where the records go. From the second one on, each ends with the count.
        clock: Pass `time.monotonic` if the fault can occur outside Trio's thread.

    Attributes:
        count: How often the fault has occurred since it last stayed away for a minute.
    """

    def __init__(
        self,
        logger: logging.Logger | logging.LoggerAdapter[logging.Logger],
        *,
        clock: Callable[[], float] = trio.current_time,
    ) -> None:
        self._logger = logger
        self._clock = clock
        self._last_at = -math.inf
        self.count = 0

    def add(self) -> bool:
        """Count an occurrence without logging it, and say whether it is one to report."""
        now = self._clock()
        self.count = 1 if now - self._last_at > QUIET_PERIOD else self.count + 1
        self._last_at = now
        return should_log(self.count)

    def warning(self, text: str, *args: object) -> None:
        """Count an occurrence, and log `text % args` as a warning if it is one to report."""
        self._log(logging.WARNING, text, args, exc_info=False)

    def error(self, text: str, *args: object, exc_info: bool = False) -> None:
        """Do as `warning` does, as an error. *exc_info* adds the current exception's traceback."""
        self._log(logging.ERROR, text, args, exc_info=exc_info)

    def _log(self, level: int, text: str, args: tuple[object, ...], *, exc_info: bool) -> None:
        if self.add():
            repeats = f" ({self.count} times so far)" if self.count > 1 else ""
            self._logger.log(level, text + repeats, *args, exc_info=exc_info, stacklevel=3)


class GuardedLogger(logging.LoggerAdapter[logging.Logger]):
    """A logger whose calls never raise, and whose records hold no URL's password or query.

    The logging module lets an error from a filter, a record factory or a handler's own `emit`
    reach the caller. The caller here may be halfway through acknowledging or closing.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger)
        self._failures = RepeatedFault(logger, clock=time.monotonic)

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        # The record must name the caller's line, and not this one.
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        try:
            if reporting.reporter and level >= logging.ERROR:
                _report(reporting.reporter, msg, args, kwargs)
            if self.logger.isEnabledFor(level):
                kwargs["exc_info"] = _blanked_exc_info(kwargs.get("exc_info"))
                self.logger.log(level, *_blanked_message(msg, args), **kwargs)
        except Exception:
            if self._failures.add():
                self._report_failure()

    def _report_failure(self) -> None:
        # Logging is what is broken, so this goes where the logging module reports its own errors.
        with contextlib.suppress(Exception):
            text = f"A log filter or handler failed, and a record of {self.name} was lost:\n"
            sys.stderr.write(text + blank_secrets(traceback.format_exc(chain=False)))


def _report(
    reporter: Reporter, msg: object, args: tuple[object, ...], options: dict[str, Any]
) -> None:
    """Report the error that a call of `log` is about, if there is one, and mark it in *options*."""
    if options.get("extra") is REPORTED:
        return
    for error in (_error_in(options.get("exc_info")), *args):
        if isinstance(error, BaseException):
            reporter.report(error, Work(), _formatted(msg, args))
            options["extra"] = {**(options.get("extra") or {}), **REPORTED}
            return


def _formatted(msg: object, args: tuple[object, ...]) -> str:
    values = args[0] if len(args) == 1 and isinstance(args[0], Mapping) and args[0] else args
    return str(msg) % values if args else str(msg)


def _blanked_message(msg: object, args: tuple[object, ...]) -> tuple[object, ...]:
    """Return *msg* and *args* as they are, or only the finished text if that had to be blanked."""
    text = _formatted(msg, args)
    blanked = blank_secrets(text)
    return (msg, *args) if blanked == text else (blanked,)


def _error_in(exc_info: object) -> BaseException | None:
    """Take *exc_info* in any of the forms that the logging module does."""
    if isinstance(exc_info, BaseException):
        return exc_info
    if not exc_info:
        return None
    return exc_info[1] if isinstance(exc_info, tuple) else sys.exception()


def _blanked_exc_info(exc_info: object) -> object:
    error = _error_in(exc_info)
    if error is None or (copy := without_secrets(error)) is error:
        return exc_info
    # A traceback takes the type's name from the copy. A filter can still compare the real type.
    return type(error), copy, copy.__traceback__


def get_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return `logging.getLogger(name)`, wrapped so that a failing filter or handler can't raise.

    The user, the password and the query of each URL are blanked, in messages and in tracebacks.
    An exception that is logged as an error also goes to `SentryIntegration`, if that is in use.
    """
    return GuardedLogger(logging.getLogger(name))


logger = get_logger("trioruntime")
