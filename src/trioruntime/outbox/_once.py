"""Calls a user's handler in the same transaction that records its event."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection, Executable, orm

from .._core.unawaited import raise_if_unfinished
from .._messaging.message import DELETE
from .._messaging.signature import HandlerSignature
from ..db import BlockingDatabase, Database, Session
from ..lowlevel import Validator
from ..sqs import Message


class Declined(Exception):
    """Rolls back the transaction of a handler whose message is not going to be deleted."""


class TransactionalHandler:
    """A handler of two arguments, and the kind of transaction that its signature asks for.

    Attributes:
        message_type: The `Message[T]` that a consumer must decode for it.
    """

    def __init__(
        self, db: BlockingDatabase | Database, handler: Callable[..., Any], validator: Validator
    ) -> None:
        self._db = db
        self._handler = handler
        signature = HandlerSignature.of(handler, validator, count=2)
        is_async = isinstance(db, Database)
        if signature.is_async != is_async:
            form = "an `async def (body, tx)`" if is_async else "a plain `def (body, connection)`"
            validator.refuse("handler", f"{form} on a {type(db).__name__}", handler)

        self._wants_message = signature.wants_message
        self.message_type: Any = Message[signature.body_type]  # type: ignore[name-defined]
        second = signature.annotations[1]
        self._wants_session = second is (Session if is_async else orm.Session)
        if not self._wants_session and getattr(second, "__name__", "").endswith("Session"):
            session = "trioruntime.db.Session" if is_async else "sqlalchemy.orm.Session"
            validator.refuse(f"a session on a {type(db).__name__}", f"a {session}", second)

    async def call(self, message: Message[Any], records: Sequence[Executable]) -> bool:
        """Run all *records*, and then the handler. Return `False` instead if one gives no row."""
        argument = message if self._wants_message else message.body
        try:
            if isinstance(self._db, Database):
                return await self._call_async(self._db, records, argument, message)
            return await self._db.run(self._call_blocking, records, argument, message)
        except Declined:
            return True

    async def _call_async(
        self, db: Database, records: Sequence[Executable], argument: Any, message: Message[Any]
    ) -> bool:
        async with db.session() if self._wants_session else db.transaction() as transaction:
            if None in [await transaction.scalar(record) for record in records]:
                return False
            _raise_unless_done(await self._handler(argument, transaction), message)
        return True

    def _call_blocking(
        self,
        connection: Connection,
        records: Sequence[Executable],
        argument: Any,
        message: Message[Any],
    ) -> bool:
        if None in [connection.scalar(record) for record in records]:
            return False
        if not self._wants_session:
            _raise_unless_done(self._handler(argument, connection), message)
            return True
        # In this mode the session's commit only flushes, and `db.run` commits the transaction.
        with orm.Session(
            connection, expire_on_commit=False, join_transaction_mode="rollback_only"
        ) as session:
            _raise_unless_done(self._handler(argument, session), message)
            session.commit()
        return True


def _raise_unless_done(result: object, message: Message[Any]) -> None:
    """Roll back for a handler that has returned *result*, unless its event is now handled.

    The database itself checks for a missing `await`, just before it commits.
    """
    raise_if_unfinished(result)
    verdict = message.verdict
    # A record that was committed now would make the message's next delivery a duplicate.
    if verdict is not DELETE and (verdict is not None or message._delivery.saw_stopping):
        raise Declined
