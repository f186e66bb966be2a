"""Logs the failures of messages, and sums up those that repeat."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial

from ..._core.reporting import REPORTED
from ..._messaging.decoders import DecodeError
from ...lowlevel import flatten_group, get_logger, should_log
from .lease import Lease
from .redaction import redacted_traceback

logger = get_logger("trioruntime")

# An error tracker is told of each failure by itself, so it must ignore these records.
log_error = partial(logger.error, extra=REPORTED)

# Failures are alike if they have the same type and come from the same line. Of those within this
# many seconds, the first few are logged in full, and the rest are counted.
PERIOD = 60
MAX_IN_FULL = 5

# A failure of a further kind is always logged in full.
MAX_KINDS = 100


class Streak:
    """The failures of one kind in one period."""

    def __init__(self, type_name: str, ends_at: float) -> None:
        self.type_name = type_name
        self.ends_at = ends_at
        self.count = 0
        self.reported = 0
        self.latest = ""

    def add(self, messages: str) -> bool:
        """Count a failure of *messages*, and say whether it is to be logged in full."""
        self.count += 1
        self.latest = messages
        if self.count <= MAX_IN_FULL:
            self.reported = self.count
        return self.count <= MAX_IN_FULL

    def report(self, name: str) -> None:
        if self.count > self.reported:
            self.reported = self.count
            text = "%s: the same %s has occurred %d times within %d s, last for message %s"
            log_error(text, name, self.type_name, self.count, PERIOD, self.latest)


class FailureLog:
    def __init__(self, name: str, now: Callable[[], float]) -> None:
        self._name = name
        self._now = now
        self._streaks: dict[object, Streak] = {}

    def log(self, batch: Sequence[Lease], what: str, error: BaseException, *, redact: bool) -> None:
        """Log that *batch* has met *error*. With *redact*, the error's text is withheld."""
        name = self._name
        which = ", ".join(
            f"{lease.received.first_id} (receive {lease.receive_count})" for lease in batch
        )
        streak = self._streak_of(what, error)
        if not streak.add(which):
            logger.debug("%s: message %s %s with %s", name, which, what, streak.type_name)
            # A count is logged each time that it has doubled.
            if should_log(streak.count):
                streak.report(name)
        elif redact:
            log_error("%s: message %s %s\n%s", name, which, what, redacted_traceback(error))
        elif isinstance(error, DecodeError) or error.__traceback__ is None:
            # The error did not come from the user's code, so a traceback would not help.
            log_error("%s: message %s %s: %s", name, which, what, error)
        else:
            log_error("%s: message %s %s", name, which, what, exc_info=error)

    def flush(self, *, everything: bool = False) -> None:
        """Log the last count of each period that is over, or of *everything*."""
        for kind, streak in list(self._streaks.items()):
            if everything or streak.ends_at <= self._now():
                streak.report(self._name)
                del self._streaks[kind]

    def _streak_of(self, what: str, error: BaseException) -> Streak:
        self.flush()
        leaf = flatten_group(error)[0]
        lines = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(leaf.__traceback__))
        # Every decoding error comes from the same line, and its text holds nothing of the body.
        text = str(leaf) if isinstance(leaf, DecodeError) else None
        kind = (what, type(leaf), lines, text)
        streak = self._streaks.get(kind) or Streak(type(leaf).__name__, self._now() + PERIOD)
        if len(self._streaks) < MAX_KINDS:
            self._streaks[kind] = streak
        return streak
