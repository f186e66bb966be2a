"""Django's models and migrations for the tables, made from their one definition in SQLAlchemy."""

from typing import Any

from django.db import connections, migrations, models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import ProjectState
from sqlalchemy import (
    URL,
    BigInteger,
    Boolean,
    DateTime,
    Double,
    Integer,
    MetaData,
    Table,
    Text,
    Uuid,
    schema,
)

from .._sql.tables import DIALECTS
from ..limits._tables import define_tables
from ..outbox._tables import inbox_table, outbox_table, schedules_table

OUTBOX = outbox_table(MetaData(), "trioruntime_outbox")
SCHEDULES = schedules_table(MetaData(), OUTBOX.name)
INBOX = inbox_table(MetaData(), "trioruntime_inbox")
LIMITS = define_tables(MetaData())


class StoredTime(models.Field):
    """A time as it is stored: a `datetime` on PostgreSQL, and milliseconds on SQLite."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return "bigint" if connection.vendor == "sqlite" else "timestamp with time zone"


FIELD_TYPES: dict[type, Any] = {
    BigInteger: models.BigIntegerField,
    Boolean: models.BooleanField,
    DateTime: StoredTime,
    Double: models.FloatField,
    Integer: models.IntegerField,
    Text: models.TextField,
    Uuid: models.UUIDField,
}


def fields_of(table: Table) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    keys = table.primary_key.columns.keys()
    if len(keys) > 1:
        fields["pk"] = models.CompositePrimaryKey(*keys, serialize=False)
    for column in table.columns:
        is_counter = column is table.autoincrement_column
        kind = models.BigAutoField if is_counter else FIELD_TYPES[type(column.type)]
        options: dict[str, Any] = {"null": column.nullable}
        if keys == [column.name]:
            options.update(primary_key=True, serialize=False)
        if isinstance(column.server_default, schema.DefaultClause):
            options["db_default"] = int(str(column.server_default.arg))
        fields[column.name] = kind(**options)
    return fields


def options_of(table: Table) -> dict[str, Any]:
    options: dict[str, Any] = {"db_table": table.name, "default_permissions": ()}
    if unique := sorted(tuple(each.columns.keys()) for each in table.indexes if each.unique):
        options["unique_together"] = unique
    return options


class CreateTable(migrations.CreateModel):
    """Makes *table* as `create=True` does, unless it exists. The reverse drops it if it is empty.

    A database of any other kind than PostgreSQL and SQLite gets no table.
    """

    def __init__(self, name: str, table: Table) -> None:
        super().__init__(name, list(fields_of(table).items()), options_of(table))
        self._table = table

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        connection = schema_editor.connection
        model = to_state.apps.get_model(app_label, self.name)
        if not self.allow_migrate_model(connection.alias, model):
            return
        if self._exists(connection) and not schema_editor.collect_sql:
            return
        dialect = URL.create(connection.vendor).get_dialect()()
        indexes = sorted(self._table.indexes, key=lambda index: str(index.name))
        statements: list[Any] = [schema.CreateTable(self._table), *map(schema.CreateIndex, indexes)]
        for statement in statements:
            schema_editor.execute(str(statement.compile(dialect=dialect)), None)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        connection = schema_editor.connection
        model = from_state.apps.get_model(app_label, self.name)
        if self._exists(connection) and not model.objects.using(connection.alias).exists():
            super().database_backwards(app_label, schema_editor, from_state, to_state)

    def allow_migrate_model(self, connection_alias: Any, model: Any) -> bool:
        is_supported = connections[connection_alias].vendor in DIALECTS
        return is_supported and super().allow_migrate_model(connection_alias, model)

    def _exists(self, connection: BaseDatabaseWrapper) -> bool:
        return self._table.name in connection.introspection.table_names()
