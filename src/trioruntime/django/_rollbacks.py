"""Finds the `atomic` blocks that rolled back and raised nothing.

That happens when code catches a database's error inside the block. The handler then returns as if
its work were saved. Django sends no signal for it, so the connection's methods are wrapped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.db import connections

from ..db import TransactionError
from ..db._drivers import is_in_failed_transaction

# Stands for the outermost block, among the IDs of savepoints.
OUTERMOST = "outermost"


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
        # The blocks that were open at the last statement. Any other rollback is the user's call.
        self._blocks: list[str | None] = []
        wrapper.execute_wrappers.insert(0, self._execute)
        vars(wrapper).update(
            close=partial(self._close, wrapper.close),
            commit=partial(self._commit, wrapper.commit),
            rollback=partial(self._roll_back, wrapper.rollback),
            savepoint_rollback=partial(self._roll_back, wrapper.savepoint_rollback),
            set_rollback=partial(self._set_rollback, wrapper.set_rollback),
            trioruntime_rollbacks=self,
        )

    def _execute(self, execute: Callable[..., Any], *args: Any) -> Any:
        wrapper = self._wrapper
        self._blocks = [OUTERMOST, *wrapper.savepoint_ids] if wrapper.in_atomic_block else []
        return execute(*args)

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
        block = savepoint[0] if savepoint else OUTERMOST
        if block in self._blocks and sys.exception() is None and not self._is_asked_for:
            self.silent_rollbacks += 1
        self._is_asked_for = False
        roll_back(*savepoint)

    def _set_rollback(self, set_rollback: Callable[[bool], None], rollback: bool) -> None:
        set_rollback(rollback)
        self._is_asked_for = rollback
