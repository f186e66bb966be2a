"""Bounds and paces the attempts of a background job that is tried for ever, and what they log."""

from collections.abc import Callable
from typing import TypeVar

import trio
from sqlalchemy import Connection

from .. import Backoff
from ..db._base import BaseDatabase
from ..lowlevel import describe_error, get_logger, should_log

logger = get_logger("trioruntime")

T = TypeVar("T")

BACKOFF = Backoff(1, limit=30)

# A transaction is given up after this many seconds, as its connection may never answer.
TRANSACTION_TIMEOUT = 30.0


async def transact_in_time(db: BaseDatabase, fn: Callable[[Connection], T]) -> T:
    """Call `fn(connection)` as one transaction, or raise `TimeoutError` if that takes too long."""
    seconds = TRANSACTION_TIMEOUT
    with trio.move_on_after(seconds):
        return await db._run_blocking(fn)
    raise TimeoutError(f"no answer within {seconds:g} s")


class FailureStreak:
    """Counts how many attempts in a row the component *name* has failed to *action*."""

    def __init__(self, name: str, action: str) -> None:
        self._name = name
        self._action = action
        self.count = 0

    def record_failure(self, error: Exception) -> float:
        """Log the 1st, 2nd, 4th... failure, and return the seconds to wait for the next attempt."""
        self.count += 1
        if should_log(self.count):
            text = "%s could not %s (attempt %d), and will try again: %s"
            logger.warning(text, self._name, self._action, self.count, describe_error(error))
        return BACKOFF.delay(self.count)

    def record_success(self) -> None:
        if self.count:
            text = "%s can %s again, after %d failed attempts"
            logger.info(text, self._name, self._action, self.count)
        self.count = 0
