"""What Trio code holds during a transaction. Results come back whole, so reading them is free."""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, CursorResult, Executable, Result, ScalarResult, orm

from ._lane import Lane

T = TypeVar("T")
P = ParamSpec("P")


class Transaction:
    """A connection inside `Database.transaction()`. Its methods are SQLAlchemy's."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    async def execute(self, statement: Executable, *args: Any, **options: Any) -> CursorResult[Any]:
        connection = self._lane.unit.connection
        return await self._lane.step(lambda: connection.execute(statement, *args, **options))

    async def scalar(self, statement: Executable, *args: Any, **options: Any) -> Any:
        return (await self.execute(statement, *args, **options)).scalar()

    async def scalars(self, statement: Executable, *args: Any, **options: Any) -> ScalarResult[Any]:
        return (await self.execute(statement, *args, **options)).scalars()

    async def run_sync(
        self, fn: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `fn(connection, ...)`, which may use the blocking API: savepoints, DDL and so on."""
        self._lane.suspect = True
        return await self._lane.step(lambda: fn(self._lane.unit.connection, *args, **kwargs))


class Session:
    """An ORM session inside `Database.session()`. Its methods are those of `AsyncSession`.

    Objects stay readable after the commit. Load relationships eagerly, or in `run_sync`.
    """

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._session = lane.unit.session = orm.Session(
            lane.unit.connection, expire_on_commit=False, join_transaction_mode="control_fully"
        )

    def add(self, instance: object) -> None:
        self._session.add(instance)

    def add_all(self, instances: Iterable[object]) -> None:
        self._session.add_all(instances)

    async def execute(self, statement: Executable, *args: Any, **options: Any) -> Result[Any]:
        given = options.get("execution_options", {})
        options["execution_options"] = {**given, "prebuffer_rows": True}
        return await self._call(self._session.execute, statement, *args, **options)

    async def scalar(self, statement: Executable, *args: Any, **options: Any) -> Any:
        return (await self.execute(statement, *args, **options)).scalar()

    async def scalars(self, statement: Executable, *args: Any, **options: Any) -> ScalarResult[Any]:
        return (await self.execute(statement, *args, **options)).scalars()

    async def get(self, entity: type[T], key: Any, **options: Any) -> T | None:
        return await self._call(self._session.get, entity, key, **options)

    async def get_one(self, entity: type[T], key: Any, **options: Any) -> T:
        return await self._call(self._session.get_one, entity, key, **options)

    async def merge(self, instance: T, **options: Any) -> T:
        return await self._call(self._session.merge, instance, **options)

    async def delete(self, instance: object) -> None:
        await self._call(self._session.delete, instance)

    async def flush(self) -> None:
        await self._call(self._session.flush)

    async def refresh(self, instance: object, *args: Any, **options: Any) -> None:
        await self._call(self._session.refresh, instance, *args, **options)

    async def run_sync(
        self, fn: Callable[Concatenate[orm.Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `fn(session, ...)` with the blocking `Session`, in which lazy loading works."""
        self._lane.suspect = True
        return await self._call(fn, self._session, *args, **kwargs)

    async def _call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return await self._lane.step(lambda: fn(*args, **kwargs))
