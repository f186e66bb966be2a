"""How a transaction begins and ends, written in SQLAlchemy's blocking API.

`ThreadTransaction` runs this code in a thread, and `AsyncTransaction` runs it in a greenlet.
"""

from collections.abc import Callable
from typing import Any, NoReturn, cast

from sqlalchemy import Connection, Engine, Integer, event, literal_column, orm, select, text

from ..lowlevel import get_logger
from ._drivers import (
    discard_pooled_connections,
    is_autocommitting,
    is_in_failed_transaction,
    prepare_commit,
)
from ._errors import (
    INNER_COMMIT,
    INNER_ROLLBACK,
    DatabaseUnavailable,
    TransactionError,
    connect_error,
    is_refused_write,
    read_only_error,
    translate_error,
)
from ._hook_guard import HookGuard
from ._interface import CommitHook, HookT
from ._redaction import redact_chain
from ._sqlite import begin_when_needed
from ._user_sessions import UserSessions
from ._write_access import WriteAccess

logger = get_logger("trioruntime")

# The query that tests a connection. SQLAlchemy words it to suit each database.
SELECT_ONE = select(literal_column("1", Integer))

# What libpq asks for `target_session_attrs`. It is "on" in a standby, and wherever
# `default_transaction_read_only` is set.
SHOW_READ_ONLY = text("SHOW transaction_read_only")


class TransactionCore:
    """A connection from the pool, with a transaction begun on it. Making one may block.

    Args:
        is_users: Whether the user's code runs in it. The runtime's own transactions never write
            what they have read, so on SQLite their reads take no lock.

    Attributes:
        connection: SQLAlchemy's connection.
        driver_connection: The driver's own connection, through which a statement is interrupted.
        session: The ORM session, if `open_session` was called. The commit then goes through it.
        hooks: The commit hooks that have been asked for, by their type.
        user_sessions: The other sessions that have worked on the connection.
    """

    def __init__(
        self, database_name: str, engine: Engine, write_access: WriteAccess, *, is_users: bool
    ) -> None:
        try:
            self.connection = engine.connect()
        except Exception as error:
            raise connect_error(database_name, error) from error
        self.driver_connection: Any = self.connection.connection.driver_connection
        self.session: orm.Session | None = None
        self.hooks: dict[type[CommitHook], HookGuard] = {}
        self.user_sessions = UserSessions()
        self._is_staging_over = False
        self._database_name = database_name
        self._write_access = write_access
        self._transaction = self.connection.begin()
        # A commit by the user's code would save part of a transaction that may yet be cancelled.
        vars(self.connection)["commit"] = self._refuse_commit
        if engine.dialect.name == "sqlite":
            begin_when_needed(self.connection, self.driver_connection, for_reads=is_users)

    @staticmethod
    def of(connection: object) -> "TransactionCore | None":
        """Return the transaction that holds *connection*, unless there is none or it has closed."""
        # Its `commit` is a method of the transaction, so no other record has to be kept.
        core = getattr(getattr(connection, "commit", None), "__self__", None)
        return core if isinstance(core, TransactionCore) else None

    def check_can_stage(self) -> None:
        """Raise unless what is staged now would be saved together with the transaction's writes."""
        subject = f"this transaction on {self._database_name}"
        if self._is_staging_over or not self._transaction.is_active:
            raise TransactionError(f"{subject} has ended")
        if self.connection.invalidated:
            raise DatabaseUnavailable(f"{subject} has lost its connection")
        if is_autocommitting(self.connection):
            raise TransactionError(
                f"{subject} saves each statement by itself; remove isolation_level='AUTOCOMMIT'"
            )

    def commit_hook(self, kind: type[HookT]) -> HookT:
        """Return this transaction's hook of that *kind*, making it if need be. This does no I/O."""
        if kind not in self.hooks:
            self.hooks[kind] = HookGuard(kind(), self.connection, self._database_name)
        return cast(HookT, self.hooks[kind].hook)

    def end_staging(self) -> None:
        """Refuse whatever would be staged from now on, since `before_commit` could miss it.

        Raises:
            TransactionError: The commit would leave out changes that a session still holds.
        """
        self._is_staging_over = True
        if self.user_sessions.have_unflushed_changes(even_after_error=bool(self.hooks)):
            raise TransactionError(
                f"this transaction on {self._database_name} was rolled back, because a "
                "Session(connection) in it had changes that were never flushed; call "
                "session.flush() before the session closes or the function returns. A session "
                "that works in a savepoint needs session.commit() instead"
            )

    def prepare_session(self) -> None:
        """Run the session's `before_commit` listeners and its last flush, which may both stage."""
        assert self.session is not None
        # The session commits only a connection that it has used.
        self.session.connection()
        prepare_commit(self.session)

    def before_commit(self) -> None:
        """Run the hooks' statements. Call this while a cancellation can still stop the commit."""
        for guard in self.hooks.values():
            guard.before_commit(self.connection)

    def after_commit(self) -> None:
        """Tell the hooks of the commit. Call this on Trio's thread, once the permit is released."""
        for guard in self.hooks.values():
            guard.hook.after_commit()

    def open_session(self) -> orm.Session:
        """Return a new ORM session that works in this transaction. This does no I/O."""
        self.session = orm.Session(
            self.connection,
            # The connection is gone after the commit, so expired objects could not be reloaded.
            expire_on_commit=False,
            join_transaction_mode="control_fully",
        )
        return self.session

    def raise_translated(self, error: Exception, *, committing: bool = False) -> NoReturn:
        """Raise *error* as a `TransactionError`, or unchanged if it is the caller's own."""
        redact_chain(error)
        connection_lost = self.connection.invalidated
        if is_refused_write(error) and self._is_read_only_after_rollback():
            self._write_access.record_refused_write(self._database_name)
            # After a failover every pooled connection leads to the old writer. A new one may not.
            discard_pooled_connections(self.connection)
            if self._write_access.is_lost:
                raise read_only_error(self._database_name) from error
        failure = translate_error(
            self._database_name,
            error,
            connection_lost=connection_lost,
            committing=committing,
        )
        # Naming the cause that it already has leaves that cause as it is.
        raise failure from failure.__cause__

    def verify(self, *, always_query: bool = False) -> None:
        """Raise if a COMMIT would silently do nothing, after a failure that the caller caught.

        Once a statement has failed, PostgreSQL answers COMMIT by rolling back, with no error. Any
        other statement does raise an error, so one is run if there is a sign of a failure.

        Args:
            always_query: Run the statement even if neither SQLAlchemy nor the driver shows a sign.
        """
        if not self._transaction.is_active:
            raise TransactionError(INNER_ROLLBACK.format(self._database_name))
        if (
            always_query
            or self.connection.invalidated
            or is_in_failed_transaction(self.driver_connection)
        ):
            self.connection.execute(SELECT_ONE)

    def commit(self) -> None:
        try:
            if self.session is None:
                self._transaction.commit()
            else:
                self.session.commit()
        except Exception as error:
            # After a failed commit SQLite keeps the transaction open. Without this rollback, the
            # connection's next user would commit it.
            if not self.connection.invalidated:
                self._clean_up(self.connection.connection.rollback)
            self.raise_translated(error, committing=True)

    def check_constraints(self) -> None:
        """Flush the session, and test PostgreSQL's deferred constraints. They stay deferred."""
        if self.session is not None:
            self.session.flush()
        if self.connection.dialect.name == "postgresql" and not is_autocommitting(self.connection):
            savepoint = self.connection.begin_nested()
            self.connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
            savepoint.rollback()

    def close(self) -> None:
        """Roll back whatever is not committed, and return the connection to the pool."""
        if self.session is not None:
            self._clean_up(self.session.close)
        self.user_sessions.clear()
        self._clean_up(self.connection.close)
        # The replacement refers to this object, so leaving it would leave a reference cycle.
        del self.connection.commit

    def _is_read_only_after_rollback(self) -> bool:
        """Tell a read-only server from a transaction that the caller itself made read-only."""
        try:
            self.connection.rollback()
            return _is_read_only(self.connection)
        except Exception:
            return True  # A connection that cannot answer is of no more use than a read-only one.

    def _clean_up(self, fn: Callable[[], object]) -> None:
        """Call *fn* and only log its failure, which must not hide how the transaction ended."""
        try:
            fn()
        except Exception as error:
            kind = type(error).__name__
            logger.debug("%s could not clean up a connection: %s", self._database_name, kind)

    def _refuse_commit(self) -> NoReturn:
        raise TransactionError(INNER_COMMIT.format(self._database_name))


def ping(connection: Connection, database_name: str, write_access: WriteAccess) -> None:
    """Run the health check's query, and raise if the server no longer takes the writes it must."""
    if connection.dialect.name != "postgresql":
        connection.scalar(SELECT_ONE)
        return
    write_access.record_answer(read_only=_is_read_only(connection))
    if write_access.is_lost:
        discard_pooled_connections(connection)
        raise read_only_error(database_name)


def _is_read_only(connection: Connection) -> bool:
    return bool(connection.scalar(SHOW_READ_ONLY) == "on")


@event.listens_for(orm.Session, "after_transaction_create")
def _note_session(session: orm.Session, transaction: orm.SessionTransaction) -> None:
    """Tell a transaction of each session that begins work on its connection, as `add` does."""
    for bind in (session.bind, *session.binds.values()):
        _note_use(session, transaction, bind)


@event.listens_for(orm.Session, "after_begin")
def _note_use(
    session: orm.Session, transaction: orm.SessionTransaction, connection: object
) -> None:
    """This also finds a session whose own `get_bind` chooses the connection."""
    core = TransactionCore.of(connection)
    if core is not None and session is not core.session and transaction.parent is None:
        core.user_sessions.add(session, core.connection)
