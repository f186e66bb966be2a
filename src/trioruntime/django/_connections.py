"""Django's connections as SQLAlchemy's, so that the tables' SQL is written only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.db import connections
from sqlalchemy import Connection, Engine, StaticPool, event, exc

from ..db import TransactionError
from ..db._errors import error_code, translate_error
from ..db._redaction import redact_chain
from ._guards import waiting_for_tables

MIGRATE = "add 'trioruntime.django' to INSTALLED_APPS, and run `python manage.py migrate`"

# PostgreSQL's SQLSTATE for a table that does not exist.
NO_TABLE_CODE = "42P01"


def connect(alias: str) -> Any:
    """Return a new connection of the driver's, which Django has set up and does not keep.

    So it follows the settings as they are now, and any backend or `connection_created` receiver.
    """
    template: Any = connections.create_connection(alias)
    # Handlers may hold all of Django's pool, and the relay and the health check must not wait.
    options = dict(template.settings_dict["OPTIONS"])
    options.pop("pool", None)
    settings = {**template.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}
    wrapper = type(template)(settings, alias)
    wrapper.set_autocommit(False)
    if wrapper.Database.__name__ == "psycopg":
        # Django's loader drops the zone of a time if USE_TZ is false.
        adapters = wrapper.Database.adapters
        loader = adapters.get_loader(adapters.types["timestamptz"].oid, 0)
        wrapper.connection.adapters.register_loader("timestamptz", loader)
    return wrapper.connection


def wait_for_tables(engine: Engine) -> None:
    """Have the statements of *engine* wait for the tables of an in-memory database."""

    def execute(method: str, *args: Any) -> bool:
        waiting_for_tables(getattr(engine.dialect, method), *args)
        return True

    for method in ("do_execute", "do_executemany", "do_execute_no_params"):
        event.listen(engine, method, partial(execute, method))


class Borrowed:
    """A driver's connection whose transaction and life are left to Django."""

    def __init__(self, driver_connection: Any) -> None:
        self._driver_connection = driver_connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver_connection, name)

    def rollback(self) -> None:
        pass

    def close(self) -> None:
        pass


@contextmanager
def borrowing(database_name: str, engine: Engine, wrapper: Any) -> Iterator[Connection]:
    """Run statements in the open transaction of Django's connection *wrapper*.

    Raises:
        TransactionError: A statement failed. The caller must have the transaction rolled back.
    """
    wrapper.validate_thread_sharing()
    wrapper.validate_no_broken_transaction()
    borrowed: Any = Borrowed(wrapper.connection)
    with Connection(engine, StaticPool(lambda: borrowed).connect()) as connection:
        try:
            yield connection
        except exc.StatementError as error:
            redact_chain(error)
            if error_code(error) == NO_TABLE_CODE or str(error.orig).startswith("no such table"):
                raise TransactionError(f"{database_name} lacks a table; {MIGRATE}") from error
            lost = connection.invalidated
            raise translate_error(
                database_name, error, connection_lost=lost, committing=False
            ) from error
