"""Keeps rows from going to another destination that has the same name."""

from sqlalchemy import Connection, Table, func, inspect, select

from .. import Component, ConfigError
from ._bookkeeping import StoredValue
from ._clock import current_time
from ._location import TableLocation
from ._tables import take_turns


class NameReservation:
    """Keeps the default name of *publisher* for its *kind* of destination, in *table*.

    A queue and a topic that are both called `orders` give their publishers one name, and a relay
    sends every row of that name. A name that the user chose is not reserved, since choosing one is
    how rows are moved to another destination.
    """

    def __init__(
        self, subject: str, publisher: Component, kind: str, table: Table, location: TableLocation
    ) -> None:
        self._is_settled = publisher.name != publisher.default_name
        self._subject = subject
        self._name = publisher.name
        self._kind = kind
        self._table = table
        self._location = location
        self._stored = StoredValue(table, "destination", self._name)

    def make(self, connection: Connection, *, has_written: bool) -> bool:
        """Reserve the name, and say whether that took the write lock.

        Raises:
            ConfigError: The other kind of destination has the name.
        """
        if self._is_settled:
            return False
        with self._location.pinned(connection):
            if not self._may_write(connection) or self._is_reserved(connection):
                return False
            # On SQLite, a transaction that has written has the one write lock.
            if not (has_written and connection.dialect.name == "sqlite"):
                take_turns(connection, "reserve a name")
            if not self._is_reserved(connection):
                self._stored.add(connection, self._kind, current_time(connection.dialect))
        return True

    def committed(self) -> None:
        """Note that a transaction which called `make` has committed."""
        self._is_settled = True

    def _may_write(self, connection: Connection) -> bool:
        """A service that has no schedule may lack the schedules' table, or any grant on it."""
        if connection.dialect.name != "postgresql":
            return inspect(connection).has_table(self._table.name, self._table.schema)
        if (schema := self._location.schema(connection)) is None:
            return False
        quote = connection.dialect.identifier_preparer.quote
        table = func.to_regclass(f"{quote(schema)}.{quote(self._table.name)}")
        privileges = [func.has_table_privilege(table, each) for each in ("SELECT", "INSERT")]
        return all(connection.execute(select(*privileges)).one())

    def _is_reserved(self, connection: Connection) -> bool:
        if (found := self._stored.read(connection)) is None:
            return False
        kind, _ = found
        if kind != self._kind:
            raise ConfigError(
                f"{self._subject}: rows for {self._name!r} in its table go to a {kind}, but its "
                f"publisher of that name is for a {self._kind}; give the publisher another name=, "
                f"or the outbox another table=. If the {kind} is out of use, delete the row "
                f"{self._stored.row_name(kind)!r} from {self._table.fullname}"
            )
        return True
