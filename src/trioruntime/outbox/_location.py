"""Which schema holds a table, whatever a transaction has done to its `search_path`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context

from sqlalchemy import Connection, Engine, Table

# The schema in which this session finds a table, and whether the session still has the search path
# and the role with which it connected. A table's name needs no escaping, since `Outbox` checks it.
FIND_SCHEMA = """SELECT
    (SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
     WHERE pg_class.oid = to_regclass('"{name}"')),
    (SELECT source <> 'session' AND current_user = session_user FROM pg_settings
     WHERE name = 'search_path')"""


class TableLocation:
    """Makes statements use *table* where the relay finds it.

    Any thread may use it.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self._found_schema: str | None = None

    def learn(self, connection: Connection) -> None:
        """Note where *connection* finds the table. No code of the user's has run on it."""
        if connection.dialect.name == "postgresql":
            self._found_schema, _ = self._find(connection)

    @contextmanager
    def pinned(self, connection: Connection) -> Iterator[None]:
        """Qualify the table's name in the statements of the block."""
        before = connection.get_execution_options().get("schema_translate_map")
        schema = self.schema(connection)
        schemas = None if schema == self.table.schema else {self.table.schema: schema}
        connection.execution_options(schema_translate_map=schemas)
        try:
            yield
        finally:
            connection.execution_options(schema_translate_map=before)

    def schema(self, connection: Connection) -> str | None:
        """Return the table's schema. It is `None` for a missing table, and by default on SQLite."""
        # The engine's map holds for the relay too. A map on one connection does not.
        schemas = connection.engine.get_execution_options().get("schema_translate_map") or {}
        named: str | None = schemas.get(self.table.schema, self.table.schema)
        if named is not None or connection.dialect.name != "postgresql":
            return named
        if self._found_schema is None:
            # The outbox has not started in this process.
            schema, is_as_new = self._find(connection)
            if not is_as_new:
                # An empty context keeps the engine's listeners from seeing the caller's tenant.
                schema = Context().run(self._find_on_new_connection, connection.engine)
            self._found_schema = schema
        return self._found_schema

    def _find(self, connection: Connection) -> tuple[str | None, bool]:
        row = connection.exec_driver_sql(FIND_SCHEMA.format(name=self.table.name)).one()
        return row[0], row[1]

    def _find_on_new_connection(self, engine: Engine) -> str | None:
        # The engine's own pool may be empty until the caller's transaction ends.
        pool = engine.pool.recreate()
        try:
            with Connection(engine, pool.connect()) as connection:
                return self._find(connection)[0]
        finally:
            pool.dispose()
