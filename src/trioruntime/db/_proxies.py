"""What Trio code holds during a transaction on a `Database`.

Every row of a result is fetched before the result is returned, so reading it does no I/O.
"""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, CursorResult, Executable, Result, ScalarResult, orm

from ..lowlevel import watched
from ._async_transaction import AsyncTransaction
from ._functions import call_plain

T = TypeVar("T")
P = ParamSpec("P")


class Transaction:
    """A connection inside `Database.transaction()`. Its methods are SQLAlchemy's."""

    def __init__(self, transaction: AsyncTransaction) -> None:
        self._transaction = transaction

    @watched
    async def execute(self, statement: Executable, *args: Any, **options: Any) -> CursorResult[Any]:
        connection = self._transaction.core.connection
        return await self._transaction.run_step(
            lambda: connection.execute(statement, *args, **options)
        )

    @watched
    async def scalar(self, statement: Executable, *args: Any, **options: Any) -> Any:
        return (await self.execute(statement, *args, **options)).scalar()

    @watched
    async def scalars(self, statement: Executable, *args: Any, **options: Any) -> ScalarResult[Any]:
        return (await self.execute(statement, *args, **options)).scalars()

    @watched
    async def run_sync(
        self, fn: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `fn(connection, ...)`, which may use the blocking API: savepoints, DDL and so on."""
        connection = self._transaction.core.connection
        return await self._transaction.run_user_step(
            lambda: call_plain("run_sync", fn, connection, *args, **kwargs)
        )


class Session:
    """An ORM session inside `Database.session()`. Its methods are those of `AsyncSession`.

    Objects stay readable after the commit. Load relationships eagerly, or in `run_sync`.
    """

    def __init__(self, transaction: AsyncTransaction) -> None:
        self._transaction = transaction
        self._session = transaction.core.open_session()

    def add(self, instance: object) -> None:
        self.add_all([instance])

    def add_all(self, instances: Iterable[object]) -> None:
        # SQLAlchemy's session would take them after its close, and never save them.
        self._transaction.check_usable()
        self._session.add_all(instances)

    @watched
    async def execute(self, statement: Executable, *args: Any, **options: Any) -> Result[Any]:
        # The ORM would otherwise load rows as they are read, which Trio code cannot wait for.
        given = options.get("execution_options", {})
        options["execution_options"] = {**given, "prebuffer_rows": True}
        return await self._run_step(self._session.execute, statement, *args, **options)

    @watched
    async def scalar(self, statement: Executable, *args: Any, **options: Any) -> Any:
        return (await self.execute(statement, *args, **options)).scalar()

    @watched
    async def scalars(self, statement: Executable, *args: Any, **options: Any) -> ScalarResult[Any]:
        return (await self.execute(statement, *args, **options)).scalars()

    @watched
    async def get(self, entity: type[T], key: Any, **options: Any) -> T | None:
        return await self._run_step(self._session.get, entity, key, **options)

    @watched
    async def get_one(self, entity: type[T], key: Any, **options: Any) -> T:
        return await self._run_step(self._session.get_one, entity, key, **options)

    @watched
    async def merge(self, instance: T, **options: Any) -> T:
        return await self._run_step(self._session.merge, instance, **options)

    @watched
    async def delete(self, instance: object) -> None:
        await self._run_step(self._session.delete, instance)

    @watched
    async def flush(self) -> None:
        await self._run_step(self._session.flush)

    @watched
    async def refresh(self, instance: object, *args: Any, **options: Any) -> None:
        await self._run_step(self._session.refresh, instance, *args, **options)

    @watched
    async def run_sync(
        self, fn: Callable[Concatenate[orm.Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `fn(session, ...)` with the blocking `Session`, in which lazy loading works."""

        def call_fn() -> T:
            result = call_plain("run_sync", fn, self._session, *args, **kwargs)
            # The session puts off a SAVEPOINT until it needs the connection. If *fn* left one open
            # it is sent now, because Trio code that stages something in it could not wait for that.
            if self._session.in_nested_transaction() and self._session.is_active:
                self._session.connection()
            return result

        return await self._transaction.run_user_step(call_fn)

    async def _run_step(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return await self._transaction.run_step(lambda: fn(*args, **kwargs))
