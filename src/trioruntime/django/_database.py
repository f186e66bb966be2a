"""`DjangoDatabase`, the component for one of Django's databases."""

import functools
import inspect
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any, ParamSpec, TypeVar, Unpack

import django.db
import trio
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import atomic
from django.utils.connection import ConnectionProxy
from sqlalchemy import Connection

from .. import ComponentOptions, ConfigError
from .._core.unawaited import checking_awaits
from .._messaging.signature import underlying_function
from .._sql.tables import MISSING_TABLE_ADVICE
from ..db import DatabaseUnavailable, TransactionError
from ..db._blocking import ThreadedDatabase
from ..db._drivers import is_in_failed_transaction
from ..db._errors import (
    OUTAGE_CODES,
    READ_ONLY_CODE,
    describe_driver_error,
    error_code,
    read_only_error,
)
from ..db._interface import HandlerCall, HandlerForm, HookT
from ..db._redaction import redact_chain
from ..db._thread_transaction import CancellableTransaction
from ..lowlevel import Validator, call_in_trio, record_completion, record_outage
from ._connections import MIGRATE, borrowing, connect, wait_for_tables
from ._guards import refuse_on_trio_thread
from ._late_writes import LateWrites, will_commit
from ._rollbacks import refusing_silent_rollbacks, silent_rollback_error
from ._upkeep import Upkeep, take_live_connection

T = TypeVar("T")
P = ParamSpec("P")

# SQLAlchemy's URL for each driver's module. It chooses only the dialect, since Django connects.
URLS = {
    "psycopg": "postgresql+psycopg://",
    "psycopg2": "postgresql+psycopg2://",
    "sqlite3.dbapi2": "sqlite:///unused",
}


class DjangoDatabase(ThreadedDatabase):
    """The database *alias* of Django's `DATABASES`, on PostgreSQL or SQLite.

    `Outbox`, `Inbox` and `requires=` take it like any other database. `outbox.add` takes
    `django.db.connection`, or `connections[alias]`, and needs no running App. Inside `atomic` the
    message is a part of that transaction, and outside it is saved at once. `inbox.once` takes a
    `def (body)`, and runs it in an `atomic` block.

    Handlers use Django's own connections, one for each thread. The relay, the schedules and the
    health check share a few more, which Django sets up in the same way, outside its pool.

    Args:
        query_timeout: The seconds for the health check's query.
        cancel_timeout: How long a cancelled `inbox.once` waits for its rollback, or its commit.
    """

    _handler_form = HandlerForm(is_async=False, parameters=("body",))

    def __init__(
        self,
        alias: str = "default",
        *,
        query_timeout: float = 1.0,
        cancel_timeout: float = 3.0,
        **options: Unpack[ComponentOptions],
    ) -> None:
        self._alias = alias
        super().__init__(
            _url_for(alias),
            limiter=None,
            engine_options={
                "creator": functools.partial(connect, alias),
                "max_overflow": -1,
                "execution_options": {MISSING_TABLE_ADVICE: f"{MIGRATE}, or pass create=True"},
            },
            query_timeout=query_timeout,
            cancel_timeout=cancel_timeout,
            **options,
        )
        is_sqlite = self._dialect_name == "sqlite"
        if is_sqlite:
            wait_for_tables(self._engine)
        # SQLite has one writer, and a thread that waits for its lock gives up after some seconds.
        self._handler_turns = trio.CapacityLimiter(1 if is_sqlite else math.inf)
        self._upkeep = Upkeep(alias)
        # This is `None` unless the database is open.
        self._token: trio.lowlevel.TrioToken | None = None

    def wrap(self, handler: Callable[P, T]) -> Callable[P, T]:
        """Return a plain function that calls *handler*, and looks after Django's connections.

        It opens no transaction. Connections that are broken, or older than `CONN_MAX_AGE`, are
        closed before and after each call. Django's errors keep their types, and lose any text that
        may quote a row.

        The call raises `DatabaseUnavailable` in an outage, so that its consumer pauses. It raises
        `TransactionError` if an `atomic` block was rolled back because an error was caught in it.
        """
        function = underlying_function(self._validator.function("handler", handler))
        if inspect.iscoroutinefunction(function):
            self._validator.refuse("handler", "a plain def, since Django's ORM blocks", handler)

        @functools.wraps(handler)
        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            with self._handling():
                return handler(*args, **kwargs)

        return wrapped

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if connections.settings[self._alias]["NAME"] == ":memory:":
            raise ConfigError(
                f"{self._validator.subject}: each thread would have an empty database of its own; "
                "give NAME the path of a file"
            )
        async with super().open():
            self._token = trio.lowlevel.current_trio_token()
            try:
                yield
            finally:
                self._token = None

    def _choose_limiter(self, pool_size: int | None) -> trio.CapacityLimiter:
        # A consumer's concurrency bounds its handlers, and so their connections.
        return trio.CapacityLimiter(math.inf)

    async def _dispose(self) -> None:
        await super()._dispose()
        await self._run_in_thread(self._upkeep.close_idle)

    def _stage(
        self, subject: str, transaction: object, kind: type[HookT], add: Callable[[HookT], None]
    ) -> None:
        if isinstance(transaction, Connection):
            super()._stage(subject, transaction, kind, add)
            return
        wrapper = self._require_own(subject, transaction)
        refuse_on_trio_thread()
        add(hook := kind())
        is_late = wrapper.vendor == "postgresql" and hook.takes_locks() and will_commit(wrapper)
        # After an error, this block has the enclosing one rolled back, as it does for the ORM.
        with atomic(self._alias, savepoint=False):
            if is_late:
                LateWrites.of(wrapper, self._borrow).stage(kind, add)
            else:
                with self._borrow(wrapper) as connection:
                    hook.before_commit(connection)
            wrapper.on_commit(functools.partial(self._call_after_commit, hook.after_commit))

    async def _run_handler(self, call: HandlerCall) -> bool:
        transaction = HandlerTransaction(self, call)
        async with self._handler_turns, self._admit(priority=False) as permit:
            was_called = await self._run_transaction(permit, transaction, self._cancel_timeout)
        record_completion()
        return was_called

    def _require_own(self, subject: str, given: object) -> Any:
        """Return this thread's connection, or raise unless *given* stands for it."""
        if not isinstance(given, BaseDatabaseWrapper | ConnectionProxy):
            raise TypeError(
                f"{subject} takes django.db.connection first, got {type(given).__name__}"
            )
        wrapper = connections[self._alias]
        if given != wrapper:
            raise TransactionError(
                f"{subject}: this connection belongs to another database or another thread; "
                f"pass django.db.connections[{self._alias!r}]"
            )
        return wrapper

    def _borrow(self, wrapper: Any) -> AbstractContextManager[Connection]:
        return borrowing(self.name, self._engine, wrapper)

    def _call_after_commit(self, fn: Callable[[], None]) -> None:
        if (token := self._token) is None:
            fn()
        else:
            call_in_trio(token, fn)

    @contextmanager
    def _handling(self) -> Iterator[Any]:
        """Give this thread's connection to a handler, and look after it and its errors."""
        with self._upkeep.around_handler() as wrapper:
            try:
                take_live_connection(wrapper)
                with refusing_silent_rollbacks():
                    yield wrapper
            except Exception as error:
                redact_chain(error, wrappers=(django.db.Error,))
                if (outage := self._outage_for(error, wrapper)) is None:
                    raise
                record_outage(outage, self)
                if outage is error:
                    raise
                raise outage from error

    def _outage_for(self, error: Exception, wrapper: Any) -> DatabaseUnavailable | None:
        cause = error.__cause__
        if isinstance(error, DatabaseUnavailable):
            return error
        if not (
            isinstance(error, django.db.Error | TransactionError) and isinstance(cause, Exception)
        ):
            return None
        failed = [each for each in connections.all(initialized_only=True) if each.errors_occurred]
        if failed and wrapper not in failed:
            return None  # The error is another database's.
        code = error_code(cause)
        if code == READ_ONLY_CODE:
            # After a failover this connection leads to the old writer. A new one may not.
            wrapper.close()
            self._write_access.record_refused_write(self.name)
            return read_only_error(self.name) if self._write_access.is_lost else None
        # A driver gives no code for a connection that it could not make, or has lost.
        is_lost = isinstance(error, django.db.OperationalError | django.db.InterfaceError)
        if code.startswith(OUTAGE_CODES) or (is_lost and not code):
            text = f"{self.name} became unavailable ({describe_driver_error(cause)})"
            return DatabaseUnavailable(text)
        return None


class HandlerTransaction(CancellableTransaction[bool]):
    """The inbox's records and a handler, in one `atomic` block."""

    def __init__(self, db: DjangoDatabase, call: HandlerCall) -> None:
        super().__init__(db.name)
        self._db = db
        self._call = call

    def run(self) -> bool:
        with self._db._handling() as wrapper, atomic(wrapper.alias):
            if not wrapper.commit_on_exit:
                raise ConfigError(f"{self._database_name}: inbox.once needs AUTOCOMMIT to be true")
            with self._before_commit(wrapper.connection):
                return self._record_and_call(wrapper)

    def _record_and_call(self, wrapper: Any) -> bool:
        with self._db._borrow(wrapper) as connection:
            if None in [connection.scalar(record) for record in self._call.records]:
                return False
        # These checks raise inside the block, so that the records are rolled back.
        with checking_awaits(), refusing_silent_rollbacks():
            self._call.check_result(self._call.handler())
        if wrapper.needs_rollback or is_in_failed_transaction(wrapper.connection):
            raise silent_rollback_error(wrapper.alias)
        return True


def _url_for(alias: str) -> str:
    validator = Validator("DjangoDatabase")
    if not isinstance(alias, str) or alias not in connections.settings:
        validator.refuse("alias", f"one of {list(connections.settings)} in DATABASES", alias)
    wrapper = connections.create_connection(alias)
    driver = getattr(getattr(wrapper, "Database", None), "__name__", "")
    if driver not in URLS:
        engine = wrapper.settings_dict["ENGINE"]
        validator.refuse(f"the ENGINE of {alias!r}", "for PostgreSQL or SQLite", engine)
    return URLS[driver]
