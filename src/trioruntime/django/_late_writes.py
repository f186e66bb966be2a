"""Holds back the writes that take locks on PostgreSQL, until just before Django commits.

If each `add` locked its FIFO group at once, two transactions that add in opposite orders would
deadlock. Django has no hook before a commit, so the connection's `commit` is wrapped.

The number of items is kept in a setting of the transaction. PostgreSQL restores that at every kind
of rollback, so it always says how many of the items in memory still count.

A commit that goes around Django, such as a raw `COMMIT`, would save the transaction without them.
So a cursor `WITH HOLD` is open while any is held. PostgreSQL evaluates such a cursor at the commit,
and this one then raises an error. A rollback of the first item closes it too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

from django.db import Error
from sqlalchemy import Connection, func, select

from ..db._interface import CommitHook, HookT

Borrow = Callable[[Any], AbstractContextManager[Connection]]

# This goes into SQL as it is.
RAW_COMMIT = "the outbox has messages to write first, so leave the commit to transaction.atomic"


def will_commit(wrapper: Any) -> bool:
    """Say whether *wrapper* is in an `atomic` block that ends with a commit by Django."""
    if not (wrapper.in_atomic_block and wrapper.commit_on_exit):
        return False
    # A test's transaction never commits, and the test may look at the rows.
    return not getattr(wrapper.atomic_blocks[0], "_from_testcase", False)


class LateWrites:
    """The hooks that run before the next commit of Django's connection *wrapper*."""

    def __init__(self, wrapper: Any, borrow: Borrow) -> None:
        self._wrapper = wrapper
        self._borrow = borrow
        self._hooks: dict[type[CommitHook], CommitHook] = {}
        self._commit = wrapper.commit
        vars(wrapper).update(commit=self._write_and_commit, trioruntime_late_writes=self)

    @classmethod
    def of(cls, wrapper: Any, borrow: Borrow) -> "LateWrites":
        return vars(wrapper).get("trioruntime_late_writes") or cls(wrapper, borrow)

    def stage(self, kind: type[HookT], add: Callable[[HookT], None]) -> None:
        hook = cast(HookT, self._hooks.setdefault(kind, kind()))
        with self._borrow(self._wrapper) as connection:
            _drop_rolled_back(connection, hook)
            is_first = not len(hook)
            add(hook)
            if is_first:
                # `concat` keeps the planner from evaluating the cast at once.
                failing = f"SELECT CAST(concat('{RAW_COMMIT}') AS integer)"
                connection.exec_driver_sql(
                    f'DECLARE "{_setting(hook)}" CURSOR WITH HOLD FOR {failing}'
                )
            connection.execute(select(func.set_config(_setting(hook), str(len(hook)), True)))

    def _write_and_commit(self) -> None:
        # Inside a block, Django refuses the commit, and the transaction goes on.
        if self._hooks and not self._wrapper.in_atomic_block:
            hooks, self._hooks = self._hooks, {}
            try:
                self._wrapper.ensure_connection()
                with self._borrow(self._wrapper) as connection:
                    for hook in hooks.values():
                        _drop_rolled_back(connection, hook)
                        if len(hook):
                            connection.exec_driver_sql(f'CLOSE "{_setting(hook)}"')
                        hook.before_commit(connection)
            except BaseException:
                # `atomic` rolls back only if a commit raises one of Django's own errors.
                try:
                    self._wrapper.rollback()
                except Error:
                    self._wrapper.close()
                raise
        self._commit()


def _setting(hook: CommitHook) -> str:
    return f"trioruntime.{type(hook).__name__}"


def _drop_rolled_back(connection: Connection, hook: CommitHook) -> None:
    if len(hook):
        count = connection.scalar(select(func.current_setting(_setting(hook), True)))
        hook.truncate(int(count or 0))
