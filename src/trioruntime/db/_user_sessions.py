"""Finds the changes that a user's own `Session(connection)` never wrote, or undid as it closed."""

import re
import sys

from sqlalchemy import Connection, event, orm

WRITING_SQL = re.compile(r"\s*(?:INSERT|UPDATE|DELETE|MERGE)\b", re.IGNORECASE)


class UserSessions:
    """The ORM sessions that the user's code has opened on one transaction's connection."""

    def __init__(self) -> None:
        # Each session has the count of writes at which its latest transaction began.
        self._sessions: dict[orm.Session, int] = {}
        self._writes = 0
        self._dropped_changes = False
        self._dropped_changes_on_error = False

    def add(self, session: orm.Session, connection: Connection) -> None:
        """Note that *session* begins a transaction of its own on *connection*."""
        if not self._sessions:
            event.listen(connection, "after_cursor_execute", self._count_writes)
        self._sessions[session] = self._writes

        # A close drops the changes before any of the session's events could show them.
        def close() -> None:
            had_changes, savepoint = _has_changes(session), connection.get_nested_transaction()
            has_written = self._writes > self._sessions[session]
            type(session).close(session)
            # Inside a savepoint a session makes one of its own, and its close rolls that back.
            was_undone = has_written and savepoint is not connection.get_nested_transaction()
            if had_changes or was_undone:
                if sys.exception() is None:
                    self._dropped_changes = True
                else:
                    self._dropped_changes_on_error = True

        vars(session)["close"] = close

    def have_unflushed_changes(self, *, even_after_error: bool) -> bool:
        """Say whether a session has changes that it never wrote, or had some when it closed.

        Args:
            even_after_error: Count a session that an exception closed, which is a usual way to
                give up its changes.
        """
        if self._dropped_changes or (even_after_error and self._dropped_changes_on_error):
            return True
        return any(map(_has_changes, self._sessions))

    def clear(self) -> None:
        while self._sessions:
            vars(self._sessions.popitem()[0]).pop("close", None)

    def _count_writes(self, _: object, cursor: object, statement: str, *rest: object) -> None:
        self._writes += bool(WRITING_SQL.match(statement))


def _has_changes(session: orm.Session) -> bool:
    # `dirty` also holds the objects to which an equal value was assigned.
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))
