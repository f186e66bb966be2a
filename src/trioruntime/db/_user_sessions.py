"""Finds the changes that a user's own `Session(connection)` holds and never wrote."""

import sys

from sqlalchemy import orm


class UserSessions:
    """The ORM sessions that the user's code has opened on one transaction's connection."""

    def __init__(self) -> None:
        self._sessions: set[orm.Session] = set()
        self._dropped_changes = False
        self._dropped_changes_on_error = False

    def add(self, session: orm.Session) -> None:
        if session in self._sessions:
            return
        self._sessions.add(session)

        # A close drops the changes before any of the session's events could show them.
        def close() -> None:
            if _has_changes(session):
                if sys.exception() is None:
                    self._dropped_changes = True
                else:
                    self._dropped_changes_on_error = True
            type(session).close(session)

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
            vars(self._sessions.pop()).pop("close", None)


def _has_changes(session: orm.Session) -> bool:
    # `dirty` also holds the objects to which an equal value was assigned.
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))
