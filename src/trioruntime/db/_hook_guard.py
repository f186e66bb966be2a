"""Undoes what a `CommitHook` has staged whenever a write of its transaction would be undone."""

import re
from typing import Any

from sqlalchemy import Connection, event

from ._errors import INNER_COMMIT, INNER_ROLLBACK, TransactionError
from ._interface import CommitHook

# The statements that begin, release or roll back a savepoint, and a ROLLBACK of everything, which
# has no name. Spaces and comments may come first.
SAVEPOINT_STATEMENT = re.compile(
    r"""(?: \s | --[^\n]* | /\*.*?\*/ )*+
    (?: (?: (?P<begin> SAVEPOINT ) | (?P<release> RELEASE ) | ROLLBACK (?: \s+ \w+ )? \s+ TO )
        (?: \s+ SAVEPOINT )? \s+ "? (?P<name> [^\s";]+ )
      | ROLLBACK \b )
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


class HookGuard:
    """Follows the savepoints and rollbacks of *connection* for *hook*.

    It is made with the hook, so a transaction that has no hook pays for no listener.
    """

    def __init__(self, hook: CommitHook, connection: Connection, database_name: str) -> None:
        self.hook = hook
        self._database_name = database_name
        self._has_run = False
        self._was_rolled_back = False
        # Each savepoint that has begun since the hook was made, with the hook's length then.
        self._savepoints: list[tuple[str, int]] = []
        # SQLAlchemy's `savepoint` event gives no name, and misses a savepoint written as text.
        event.listen(connection, "after_cursor_execute", self._follow_savepoints)
        event.listen(connection, "commit", self._refuse_early_commit)

        # SQLite answers some failures by rolling back the whole transaction, and its driver
        # silently begins another for the next write. PostgreSQL refuses further statements.
        self._sqlite: Any = None
        self._sqlite_has_begun = False
        if connection.dialect.name == "sqlite":
            self._sqlite = connection.connection.driver_connection
            self._follow_sqlite()
            event.listen(connection, "before_cursor_execute", self._follow_sqlite, insert=True)

    def before_commit(self, connection: Connection) -> None:
        """Run the hook's statements, after which the transaction may commit."""
        if self._sqlite is not None:
            self._follow_sqlite()
        if self._was_rolled_back:
            raise TransactionError(INNER_ROLLBACK.format(self._database_name))
        self.hook.before_commit(connection)
        self._has_run = True

    def _follow_savepoints(self, _: object, cursor: object, statement: str, *rest: object) -> None:
        if self._sqlite is not None:
            self._follow_sqlite()
        if not (match := SAVEPOINT_STATEMENT.match(statement)):
            return
        if match["name"] is None:
            self._was_rolled_back = True
            return
        name = match["name"].lower()
        if match["begin"]:
            self._savepoints.append((name, len(self.hook)))
            return
        # A name means the latest savepoint that has it, and the savepoints inside that one end.
        while self._savepoints and self._savepoints[-1][0] != name:
            self._savepoints.pop()
        if match["release"]:
            del self._savepoints[-1:]
        else:
            # A savepoint that is not in the list is older than the hook, and so than every item.
            self.hook.truncate(self._savepoints[-1][1] if self._savepoints else 0)

    def _follow_sqlite(self, *_: object) -> None:
        if self._sqlite.in_transaction:
            self._sqlite_has_begun = True
        elif self._sqlite_has_begun:
            self._was_rolled_back = True

    def _refuse_early_commit(self, connection: Connection) -> None:
        """Stop a commit, such as an ORM session's, that would save the writes without the items."""
        if not self._has_run:
            # SQLAlchemy takes a commit that raised to have ended the transaction, and would return
            # the connection to the pool with no rollback.
            connection.connection.rollback()
            raise TransactionError(INNER_COMMIT.format(self._database_name))
