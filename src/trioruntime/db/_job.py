"""One transaction on a blocking driver: what its thread does, and how Trio's thread stops it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection, Engine, Integer, literal_column, select

from .._core.logs import logger
from ._errors import translate, unavailable

T = TypeVar("T")

SELECT_ONE = select(literal_column("1", Integer))
IN_ERROR = 3  # psycopg's status for a transaction in which a statement has failed.
INTERRUPT_TIMEOUT = 1


class Abandoned(Exception):
    """The caller was cancelled before the commit."""


class Job(Generic[T]):
    def __init__(self, name: str, engine: Engine, fn: Callable[[Connection], T]) -> None:
        self._name = name
        self._engine = engine
        self._fn = fn
        self._decision = threading.Lock()  # Taken once: either to commit, or to forbid that.
        self._driver: Any = None
        self._driver_lock = threading.Lock()  # So that no late interrupt hits the next user.

    def forbid_commit(self) -> bool:
        """Make sure of a rollback, unless the commit has begun. It never blocks."""
        return self._decision.acquire(blocking=False)

    def perform(self) -> T:
        try:
            connection = self._engine.connect()
        except Exception as error:
            raise unavailable(self._name, error) from error
        committing = False
        try:
            result = self._call(connection)
            if not self._decision.acquire(blocking=False):
                raise Abandoned
            committing = True
            connection.commit()
        except Exception as error:
            failure = translate(
                self._name, error, lost=connection.invalidated, committing=committing
            )
            raise failure from failure.__cause__
        finally:
            close_quietly(self._name, connection.close)
        return result

    def interrupt(self) -> None:
        """Stop the running statement, if the driver can. This may block, so use another thread."""
        with self._driver_lock, contextlib.suppress(Exception):
            if hasattr(self._driver, "cancel_safe"):
                self._driver.cancel_safe(timeout=INTERRUPT_TIMEOUT)
            elif stop := getattr(self._driver, "interrupt", getattr(self._driver, "cancel", None)):
                stop()

    def _call(self, connection: Connection) -> T:
        if self._decision.locked():
            raise Abandoned
        driver = self._driver = connection.connection.driver_connection
        try:
            connection.begin()
            result = self._fn(connection)
        finally:
            with self._driver_lock:
                self._driver = None
        status = getattr(getattr(driver, "info", None), "transaction_status", None)
        if status == IN_ERROR or connection.invalidated:
            connection.execute(SELECT_ONE)  # This raises, where a COMMIT would silently roll back.
        return result


def close_quietly(name: str, close: Callable[[], None]) -> None:
    """Roll back what is open. A failure here must not hide how the transaction ended."""
    try:
        close()
    except Exception as error:
        logger.debug("%s could not close a connection: %s", name, type(error).__name__)
