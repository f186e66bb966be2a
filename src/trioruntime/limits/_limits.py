"""`Concurrency` and `Rate`. Only a limit that has a database imports SQLAlchemy."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import Component
from .._messaging.ledger import Quota
from .._messaging.limits import Limit, Store
from .._messaging.message import Message
from ..lowlevel import Validator

if TYPE_CHECKING:
    from sqlalchemy import MetaData

    from ..db._interface import AbstractDatabase

NAME = re.compile(r"\w[\w.:/-]{0,99}", re.ASCII)
NAME_RULE = "1 to 100 ASCII letters, digits or '_', with '.', ':', '/' or '-' after the first"

# A rate's slots are at least a microsecond apart, and at most a year.
MAX_COUNT = 1_000_000
MAX_PER = 366 * 24 * 60 * 60


class BaseLimit(Limit):
    def __init__(
        self,
        validator: Validator,
        quota: Quota,
        key: Callable[[Message[Any]], object] | None,
        db: "AbstractDatabase | None",
        name: str | None,
        create: bool,
        metadata: "MetaData | None",
    ) -> None:
        if key is not None and inspect.iscoroutinefunction(validator.function("key", key)):
            validator.refuse("key", "a plain function, not an async one", key)
        if name is not None:
            validator.matching("name", name, NAME, NAME_RULE)
        self._create = validator.instance("create", create, bool)
        self._metadata = metadata
        if db is None:
            if create or metadata is not None:
                validator.refuse("db", "given, for create or metadata to apply to", db)
        elif not (isinstance(db, Component) and hasattr(db, "_run_apart")):
            validator.refuse("db", "a database, such as a Database or a BlockingDatabase", db)
        elif name is None:
            validator.refuse("name", "given with db, as replicas share a limit by its name", name)
        elif metadata is not None:
            from sqlalchemy import MetaData

            from ._tables import define_tables

            define_tables(validator.instance("metadata", metadata, MetaData))
        super().__init__(quota, key, db, name)

    async def _open_store(self, shared: Sequence[Limit], queue: str) -> Store:
        from ._store import open_store

        limits = [each for each in shared if isinstance(each, BaseLimit)]
        metadata = next((each._metadata for each in limits if each._metadata is not None), None)
        quotas = {each._name: each._quota for each in limits}
        create = any(each._create for each in limits)
        return await open_store(self._database, quotas, queue, metadata=metadata, create=create)


class Concurrency(BaseLimit):
    """Lets at most *limit* messages be handled at once. Pass it in a consumer's `limits`.

    Args:
        key: `fn(message)` gives a `str`, an `int`, a `UUID`, an enum or a tuple of those. Each
            has its own limit. If it raises, that message fails. It runs on Trio's thread.
        db: The PostgreSQL or SQLite database through which replicas share the limit. List it
            before the consumer. Without one, the consumers that have this object share the limit.
        name: Which limit of *db* this is. It is required with *db*.
        create: Whether to create missing tables at the start. Otherwise the start fails.
        metadata: The `MetaData` to put the tables on, so that your migrations create them.
    """

    def __init__(
        self,
        limit: int,
        *,
        key: Callable[[Message[Any]], object] | None = None,
        db: "AbstractDatabase | None" = None,
        name: str | None = None,
        create: bool = False,
        metadata: "MetaData | None" = None,
    ) -> None:
        validator = Validator("Concurrency")
        quota = Quota(validator.whole("limit", limit, 1, MAX_COUNT))
        super().__init__(validator, quota, key, db, name, create, metadata)


class Rate(BaseLimit):
    """Lets *count* messages begin in *per* seconds, evenly spaced.

    After a lull, *burst* messages may begin at once. The other options are those of `Concurrency`.
    """

    def __init__(
        self,
        count: float,
        *,
        per: float = 1,
        burst: int = 1,
        key: Callable[[Message[Any]], object] | None = None,
        db: "AbstractDatabase | None" = None,
        name: str | None = None,
        create: bool = False,
        metadata: "MetaData | None" = None,
    ) -> None:
        validator = Validator("Rate")
        quota = Quota(
            validator.positive("count", count, "messages"),
            validator.positive("per", per),
            validator.whole("burst", burst, 1, MAX_COUNT),
        )
        if not 1 / MAX_PER <= count / per <= MAX_COUNT:
            validator.refuse("count / per", "from one a year to a million a second", count / per)
        super().__init__(validator, quota, key, db, name, create, metadata)
