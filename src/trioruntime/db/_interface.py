"""What a kind of database gives to the outbox, the inbox and the schedules.

They use nothing else of a database, and write their SQL once, in SQLAlchemy Core. So a kind whose
users hold another library's connection wraps that in a SQLAlchemy `Connection` for them.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Executable

from .. import Component

T = TypeVar("T")
HookT = TypeVar("HookT", bound="CommitHook")


class CommitHook(abc.ABC):
    """A list of items that are to be saved together with the writes of one transaction."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return how many items are staged."""

    @abc.abstractmethod
    def truncate(self, count: int) -> None:
        """Keep only the first *count* items, because a savepoint has rolled back."""

    @abc.abstractmethod
    def takes_locks(self) -> bool:
        """Say whether `before_commit` may take a lock for which other transactions would wait."""

    @abc.abstractmethod
    def before_commit(self, connection: Connection) -> None:
        """Write the items. An error is redacted and translated like that of any other statement."""

    @abc.abstractmethod
    def after_commit(self) -> None:
        """React to a commit that is known to have succeeded. This must not block or raise.

        It is called on Trio's thread while the database is open, and otherwise on any thread.
        """


class HandlerForm(NamedTuple):
    """The kind of function that a database can call in a transaction.

    Attributes:
        parameters: Their names, for errors. The message or its body comes first.
        session_type: The annotation with which the second parameter asks for an ORM session.
        session_name: The name by which users import that type.
    """

    is_async: bool
    parameters: tuple[str, ...]
    session_type: type | None = None
    session_name: str = ""


class HandlerCall(NamedTuple):
    """The steps of a handler's transaction, in order.

    Attributes:
        records: All are executed. If one gives no row, the handler is skipped.
        handler: It has its first argument already, and takes the others of `HandlerForm`.
        check_result: Takes the handler's result, and raises to roll the transaction back.
    """

    records: Sequence[Executable]
    handler: Callable[..., Any]
    check_result: Callable[[object], None]
    wants_session: bool


class AbstractDatabase(Component, abc.ABC):
    """A database that holds the runtime's tables. Its `check` raises during an outage."""

    default_name = "db"
    _handler_form: HandlerForm

    @property
    @abc.abstractmethod
    def _dialect_name(self) -> str | None:
        """SQLAlchemy's name for the database. It may be `None` until a transaction can run."""

    @abc.abstractmethod
    async def _run_own(self, fn: Callable[[Connection], T]) -> T:
        """Call `fn(connection)` as one transaction, ahead of the users' transactions that wait.

        It fails and is cancelled as `BlockingDatabase.run` is.
        """

    async def _run_apart(self, fn: Callable[[Connection], T]) -> T:
        """Like `_run_own`, on a connection that the users' transactions cannot use up."""
        return await self._run_own(fn)

    def _run_without_trio(self, fn: Callable[[Connection], T]) -> T:
        """Like `_run_apart`, for a thread that must go on while Trio's is blocked. This blocks."""
        raise NotImplementedError

    @abc.abstractmethod
    def _stage(
        self, subject: str, transaction: object, kind: type[HookT], add: Callable[[HookT], None]
    ) -> None:
        """Have *add* put items in a hook of that *kind*, and save them if *transaction* commits.

        *transaction* is what the user's code holds, or the connection of `_run_own`. The caller
        may be on any thread. A database that cannot act just before a commit makes a new hook,
        and calls its `before_commit` at once.

        Raises:
            TypeError: *transaction* is not of this kind of database. *subject* names the caller.
            TransactionError: It is in no running transaction of this database.
        """

    @abc.abstractmethod
    async def _run_handler(self, call: HandlerCall) -> bool:
        """Run *call* as one transaction, and return `False` if its handler was skipped.

        In an outage, raise a `DatabaseUnavailable` that was given to `lowlevel.record_outage`, so
        that consumers wait for this database.
        """
