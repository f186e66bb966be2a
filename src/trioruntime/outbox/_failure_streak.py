"""Bounds and paces the attempts of a background job that is tried for ever, and what they log."""

from collections.abc import Callable
from typing import TypeVar

import trio
from sqlalchemy import Connection

from .. import Backoff
from ..db._interface import AbstractDatabase
from ..lowlevel import RepeatedFault, describe_error, get_logger

logger = get_logger("trioruntime")

T = TypeVar("T")

BACKOFF = Backoff(1, limit=30)

# A transaction is given up after this many seconds, as its connection may never answer.
TRANSACTION_TIMEOUT = 30.0


async def transact_in_time(db: AbstractDatabase, fn: Callable[[Connection], T]) -> T:
    """Call `fn(connection)` as one transaction, or raise `TimeoutError` if that takes too long."""
    seconds = TRANSACTION_TIMEOUT
    with trio.move_on_after(seconds):
        return await db._run_own(fn)
    raise TimeoutError(f"no answer within {seconds:g} s")


class FailureStreak:
    """Counts how many attempts in a row the component *name* has failed to *action*."""

    def __init__(self, name: str, action: str) -> None:
        self._name = name
        self._action = action
        self._fault = RepeatedFault(logger)
        self.count = 0

    def record_failure(self, error: Exception) -> float:
        """Report *error*, and return the seconds to wait for the next attempt."""
        self.count += 1
        text = "%s could not %s, and will try again: %s"
        self._fault.warning(text, self._name, self._action, describe_error(error))
        return BACKOFF.delay(self.count)

    def record_success(self) -> None:
        if self.count:
            text = "%s can %s again, after %d failed attempts"
            logger.info(text, self._name, self._action, self.count)
        self.count = 0
