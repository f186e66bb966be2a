"""The BEGINs that SQLite's driver leaves out.

It begins a transaction only for a statement that starts with INSERT, UPDATE, DELETE or REPLACE.
Beginning always won't do: after a read, a write that meets another writer fails without waiting.
"""

import re
from typing import Any

from sqlalchemy import Connection, event

OTHER_WRITE = re.compile(
    r"""(?: \s | --[^\n]* | /\*.*?\*/ )*+
    (?: ALTER | CREATE | DROP | WITH \b .* \b (?: INSERT | UPDATE | DELETE | REPLACE \s+ INTO ) ) \b
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


def begin_before_writes(connection: Connection, driver: Any) -> None:
    def before_savepoint(*_: object) -> None:
        if not driver.in_transaction:  # Or releasing the savepoint would commit.
            connection.exec_driver_sql("BEGIN")

    def before_statement(_: object, cursor: object, statement: str, *rest: object) -> None:
        autocommits = driver.isolation_level is None
        if not (autocommits or driver.in_transaction) and OTHER_WRITE.match(statement):
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    event.listen(connection, "savepoint", before_savepoint)
    event.listen(connection, "before_cursor_execute", before_statement)
