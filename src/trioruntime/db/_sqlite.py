"""Sends the BEGINs that SQLite's driver leaves out.

The driver begins a transaction only for a statement that starts with INSERT, UPDATE, DELETE or
REPLACE. Any other write would be saved at once, and could not be rolled back. A read would be
outside the transaction, so a write that depends on it could undo another transaction's write.
"""

import re
from typing import Any

from sqlalchemy import Connection, event, exc

# The statements that write, but for which SQLite's driver begins no transaction: changes to the
# schema, and writes that start with WITH. A SAVEPOINT that is written as text counts too, since its
# RELEASE would commit. Spaces and comments may come first.
WRITE_WITHOUT_BEGIN = re.compile(
    r"""(?: \s | --[^\n]* | /\*.*?\*/ )*+
    (?: ALTER | CREATE | DROP | SAVEPOINT
      | WITH \b .* \b (?: INSERT | UPDATE | DELETE | REPLACE \s+ INTO ) ) \b
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)

# A statement that reads a table.
READ = re.compile(
    r"(?: \s | --[^\n]* | /\*.*?\*/ )*+ (?: SELECT | WITH | VALUES ) \b .*? \b FROM \b",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


def begin_when_needed(connection: Connection, driver_connection: Any, *, for_reads: bool) -> None:
    """Begin the transaction before its first write or savepoint, or its first read if *for_reads*.

    It does not begin at once, because some statements, such as VACUUM, work only outside one.
    """

    def before_statement(_: object, cursor: object, statement: str, *rest: object) -> None:
        autocommits = driver_connection.isolation_level is None
        if autocommits or driver_connection.in_transaction:
            return
        if WRITE_WITHOUT_BEGIN.match(statement):
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif for_reads and READ.match(statement):
            _begin_for_read(connection)

    def before_savepoint(*_: object) -> None:
        # Outside a transaction, releasing a savepoint commits.
        if not driver_connection.in_transaction:
            _begin_for_read(connection)

    event.listen(connection, "savepoint", before_savepoint)
    event.listen(connection, "before_cursor_execute", before_statement)


def _begin_for_read(connection: Connection) -> None:
    # A transaction that has read cannot wait for the write lock, and fails at once if another has
    # it. So the lock is taken first.
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    except exc.OperationalError as error:
        code = getattr(error.orig, "sqlite_errorname", "")
        if not code.startswith(("SQLITE_BUSY", "SQLITE_READONLY")):
            raise
        # Reads need no write lock. SQLite refuses a later write if they are out of date by then.
        connection.exec_driver_sql("BEGIN")
