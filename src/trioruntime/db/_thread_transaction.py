"""One transaction on a blocking driver: what its thread does, and how other threads stop it."""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

from sqlalchemy import Connection

from .. import LifecycleError
from ._drivers import interrupt
from ._transaction import TransactionCore

T = TypeVar("T")


class CancellableTransaction(abc.ABC, Generic[T]):
    """A transaction that other threads can stop, until its commit begins.

    A worker thread calls `run`, Trio's thread calls `forbid_commit`, and any other thread may call
    `interrupt`.
    """

    def __init__(self, database_name: str) -> None:
        self._database_name = database_name
        # A cancellation races with the commit. Each side tries to take this lock without waiting,
        # and it is never released, so exactly one of them wins. A caller that sees `Cancelled`
        # can therefore be sure that nothing was committed.
        self._commit_decision = threading.Lock()
        self._commit_forbidden = False
        # This is set only while the user's function, the check and the hooks run, so that an
        # interrupt never reaches the commit or the rollback.
        self._driver_connection: Any = None
        # This is held during an interrupt, and is needed to clear `_driver_connection`. Otherwise
        # the connection could go back to the pool while an interrupt is on its way, and the
        # interrupt would stop a statement of the connection's next user.
        self._interrupt_lock = threading.Lock()

    def forbid_commit(self) -> bool:
        """Make sure of a rollback. Return `False` if the commit has begun. This never blocks."""
        if self._commit_decision.acquire(blocking=False):
            self._commit_forbidden = True
        return self._commit_forbidden

    @abc.abstractmethod
    def run(self) -> T:
        """Connect, do the work, commit and close. This blocks."""

    def interrupt(self) -> None:
        """Stop the running statement, if the driver can. This may block, so use another thread."""
        with self._interrupt_lock:
            if self._driver_connection is not None:
                interrupt(self._driver_connection)

    @contextlib.contextmanager
    def _before_commit(self, driver_connection: Any) -> Iterator[None]:
        """Let the block's statements be interrupted. Unless this raises, the commit must follow."""
        # Connecting may have taken long enough for the caller to give up.
        if self._commit_forbidden:
            self._raise_forbidden()
        self._driver_connection = driver_connection
        try:
            yield
        finally:
            with self._interrupt_lock:
                self._driver_connection = None
        if not self._commit_decision.acquire(blocking=False):
            self._raise_forbidden()

    def _raise_forbidden(self) -> NoReturn:
        # A commit is forbidden by a cancellation or by the database's close. A cancelled caller
        # raises `Cancelled` and never reads this error, so the text speaks only of the close.
        raise LifecycleError(f"{self._database_name} closed, so this transaction was rolled back")


class ThreadTransaction(CancellableTransaction[T]):
    """Calls `fn(connection)` in the transaction that *begin* returns.

    Attributes:
        core: The connection and its transaction. It exists once `run` has connected.
    """

    core: TransactionCore

    def __init__(
        self,
        database_name: str,
        begin: Callable[[], TransactionCore],
        fn: Callable[[Connection], T],
    ) -> None:
        super().__init__(database_name)
        self._begin = begin
        self._fn = fn

    def run(self) -> T:
        self.core = core = self._begin()
        with contextlib.closing(core):
            with self._before_commit(core.driver_connection):
                try:
                    result = self._fn(core.connection)
                    core.end_staging()
                    core.verify()
                    core.before_commit()
                except Exception as error:
                    core.raise_translated(error)
            core.commit()
        return result
