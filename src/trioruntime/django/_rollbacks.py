"""Finds the `atomic` blocks that rolled back and raised nothing.

That happens when code catches a database's error inside the block. The handler then returns as if
its work were saved. Django sends no signal for it, so the connection's methods are wrapped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from django.db import connections

from ..db import TransactionError
from ..db._drivers import is_in_failed_transaction


def silent_rollback_error(alias: str) -> TransactionError:
    return TransactionError(
        f"an atomic block on the database {alias!r} was rolled back, though the handler raised "
        "nothing; to survive a database's error, catch it outside an inner `transaction.atomic()`"
    )


@contextmanager
def refusing_silent_rollbacks() -> Iterator[None]:
    """Raise at the end of the block, if this thread had a rollback that nobody saw or asked for."""
    watches = {
        each.alias: vars(each).get("trioruntime_rollbacks") or RollbackWatch(each)
        for each in connections.all()
    }
    before = {alias: watch.silent_rollbacks for alias, watch in watches.items()}
    yield
    for alias, watch in watches.items():
        if watch.silent_rollbacks > before[alias]:
            raise silent_rollback_error(alias)


class RollbackWatch:
    """Counts the silent rollbacks of Django's connection *wrapper*, for as long as that lives."""

    def __init__(self, wrapper: Any) -> None:
        self.silent_rollbacks = 0
        self._wrapper = wrapper
        self._is_asked_for = False
        vars(wrapper).update(
            close=partial(self._close, wrapper.close),
            commit=partial(self._commit, wrapper.commit),
            rollback=partial(self._roll_back, wrapper.rollback),
            savepoint_rollback=partial(self._roll_back, wrapper.savepoint_rollback),
            set_rollback=partial(self._set_rollback, wrapper.set_rollback),
            trioruntime_rollbacks=self,
        )

    def _close(self, close: Callable[[], None]) -> None:
        # An open block then ends with no commit and no error.
        close()
        is_in_block = self._wrapper.in_atomic_block and self._wrapper.closed_in_transaction
        self.silent_rollbacks += is_in_block

    def _commit(self, commit: Callable[[], None]) -> None:
        # After a failed statement, PostgreSQL answers a commit by rolling back.
        self.silent_rollbacks += is_in_failed_transaction(self._wrapper.connection)
        commit()

    def _roll_back(self, roll_back: Callable[..., None], *savepoint: str) -> None:
        if not self._is_asked_for and _is_ending_quietly(sys._getframe(1)):
            self.silent_rollbacks += 1
        self._is_asked_for = False
        roll_back(*savepoint)

    def _set_rollback(self, set_rollback: Callable[[bool], None], rollback: bool) -> None:
        set_rollback(rollback)
        self._is_asked_for = rollback


def _is_ending_quietly(caller: FrameType) -> bool:
    """Say whether *caller* is the end of an `atomic` block that will raise nothing."""
    # `sys.exception` alone cannot tell, since the whole block may stand in an `except` clause.
    if caller.f_code.co_qualname != "Atomic.__exit__" or caller.f_locals["exc_type"] is not None:
        return False
    # Django also rolls back after a commit that failed, and then raises the error that it caught.
    traceback = sys.exc_info()[2]
    return traceback is None or traceback.tb_frame is not caller
