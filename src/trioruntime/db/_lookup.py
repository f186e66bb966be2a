"""Finds the running transaction behind whichever object the user's code holds."""

from typing import TypeAlias

from sqlalchemy import Connection, orm

from ._base import BaseDatabase
from ._errors import TransactionError
from ._proxies import Session, Transaction
from ._transaction import TransactionCore

TransactionHandle: TypeAlias = Connection | orm.Session | Transaction | Session


def running_transaction(subject: str, db: BaseDatabase, handle: object) -> TransactionCore:
    """Return the transaction of *db* in which *handle* works, for staging something in it.

    Raises:
        TypeError: *handle* is not a `TransactionHandle`.
        TransactionError: *handle* is in no transaction of *db*, or the transaction has ended.
    """
    core: TransactionCore | None
    if isinstance(handle, Transaction | Session):
        core = handle._transaction.core_for_staging()
    elif isinstance(handle, Connection):
        core = TransactionCore.of(handle)
    elif isinstance(handle, orm.Session):
        core = TransactionCore.of(handle.bind) if isinstance(handle.bind, Connection) else None
    else:
        raise TypeError(
            f"{subject} takes the connection, session or `tx` of a transaction first, "
            f"got {type(handle).__name__}"
        )
    if core is None or not db._has_engine(core.connection.engine):
        raise TransactionError(
            f"{subject}: this {type(handle).__name__} is not in a running transaction of "
            f"{db.name}; use the one that its run(), transaction() or session() gives, before "
            "that ends"
        )
    core.check_can_stage()
    # A session joins the transaction, and sends a SAVEPOINT, only when it first needs the
    # connection. That must come before the staging, or the session's rollback would not undo it.
    if isinstance(handle, orm.Session):
        handle.connection()
    elif core.session is not None and core.session.in_nested_transaction():
        core.session.connection()
    return core
