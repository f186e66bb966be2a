"""The beginning and end of a transaction, in SQLAlchemy's blocking API, which both paths use."""

from collections.abc import Callable
from typing import Any, NoReturn

from sqlalchemy import Engine, Integer, literal_column, select

from .._core.logs import logger
from ._errors import TransactionError, translate, unavailable
from ._sqlite import begin_before_writes

SELECT_ONE = select(literal_column("1", Integer))
IN_ERROR = 3  # psycopg's status for a transaction in which a statement has failed.


class Unit:
    """A connection, with a transaction begun on it.

    Attributes:
        session: If there is an ORM session, the transaction ends through it.
    """

    def __init__(self, name: str, engine: Engine) -> None:
        try:
            self.connection = engine.connect()
        except Exception as error:
            raise unavailable(name, error) from error
        self.driver: Any = self.connection.connection.driver_connection
        self.session: Any = None
        self._name = name
        self._root = self.connection.begin()
        vars(self.connection)["commit"] = self._refuse_commit
        if engine.dialect.name == "sqlite":
            begin_before_writes(self.connection, self.driver)

    def fail(self, error: Exception, *, committing: bool = False) -> NoReturn:
        """Raise *error* as a `TransactionError`, or as it is if it is the caller's own."""
        lost = self.connection.invalidated
        failure = translate(self._name, error, lost=lost, committing=committing)
        raise failure from failure.__cause__

    def verify(self, *, suspect: bool = False) -> None:
        """Raise if a COMMIT would silently do nothing, after a failure that the caller caught."""
        if not self._root.is_active:
            raise TransactionError(f"this transaction on {self._name} was rolled back from inside")
        if suspect or self.connection.invalidated or self._driver_is_in_error():
            self.connection.execute(SELECT_ONE)

    def commit(self) -> None:
        try:
            (self._root if self.session is None else self.session).commit()
        except Exception as error:
            # SQLite keeps the transaction open, and the connection's next user would commit it.
            if not self.connection.invalidated:
                self._quietly(self.connection.connection.rollback)
            self.fail(error, committing=True)

    def close(self) -> None:
        """Roll back what is open, and return the connection."""
        if self.session is not None:
            self._quietly(self.session.close)
        self._quietly(self.connection.close)
        del self.connection.commit

    def _driver_is_in_error(self) -> bool:
        info = getattr(self.driver, "info", None)
        return getattr(info, "transaction_status", None) == IN_ERROR

    def _quietly(self, clean_up: Callable[[], object]) -> None:
        try:
            clean_up()
        except Exception as error:  # It must not hide how the transaction ended.
            logger.debug("%s could not clean up a connection: %s", self._name, type(error).__name__)

    def _refuse_commit(self) -> NoReturn:
        text = f"{self._name} commits when the transaction ends; don't commit inside"
        raise TransactionError(text)
