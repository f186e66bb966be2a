"""Keeps rows from going to another destination that has the same name."""

from sqlalchemy import Connection, exc, func, inspect, select

from .. import Component, ConfigError
from .._messaging.destination import Destination
from .._sql.clock import current_time
from .._sql.tables import take_turns
from ._bookkeeping import StoredValue
from ._location import TableLocation

# How an error words each fact about a destination. The keys are the topics of stored values.
PHRASES = {"destination": "a {}", "region": "the region {}", "account": "the account {}"}


class NameReservation:
    """Keeps the default name of *publisher* for *destination*, in the table at *location*.

    Queues and topics that are called `orders` give their publishers one name in every account and
    region, and a relay sends every row of that name. So the kind, the region and the account are
    each stored by the first outbox that knows them. A name that the user chose is not reserved,
    since choosing one is how rows are moved to another destination.
    """

    def __init__(
        self, subject: str, publisher: Component, destination: Destination, location: TableLocation
    ) -> None:
        self._has_default_name = publisher.name == publisher.default_name
        self._subject = subject
        self._name = publisher.name
        self._destination = destination
        self._table = location.table
        self._location = location
        # The facts that `make` last saw to, and those of the last such transaction that committed.
        self._made: dict[str, str] = {}
        self._committed = self._made

    def make(self, connection: Connection, *, has_written: bool) -> bool:
        """Reserve the name, and say whether that took the write lock.

        Raises:
            ConfigError: Another destination has the name.
        """
        if self.is_settled:
            return False
        facts = self._made = self._known_facts()
        with self._location.pinned(connection):
            if not (self._may_write(connection) and self._missing(connection, facts)):
                return False
            # On SQLite, a transaction that has written has the one write lock.
            if not (has_written and connection.dialect.name == "sqlite"):
                take_turns(connection, "reserve a name")
            for stored, value in self._missing(connection, facts):
                try:
                    with connection.begin_nested():
                        stored.add(connection, value, current_time(connection.dialect))
                except exc.DBAPIError as error:
                    # The user's transaction has a snapshot, and another has since stored this row.
                    if not _is_serialization_failure(error):
                        raise
        return True

    @property
    def is_settled(self) -> bool:
        """Whether `make` has nothing left to do."""
        return not self._has_default_name or self._known_facts() == self._committed

    def committed(self) -> None:
        """Note that a transaction which called `make` has committed."""
        self._committed = self._made

    def _known_facts(self) -> dict[str, str]:
        each = self._destination
        facts = {"destination": each.kind, "region": each.region, "account": each.account}
        return {topic: value for topic, value in facts.items() if value}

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

    def _missing(
        self, connection: Connection, facts: dict[str, str]
    ) -> list[tuple[StoredValue, str]]:
        """Return the *facts* that are not stored yet, or raise if a stored one differs."""
        missing = []
        for topic, value in facts.items():
            stored = StoredValue(self._table, topic, self._name)
            if (found := stored.read(connection)) is None:
                missing.append((stored, value))
            elif found[0] != value:
                theirs, ours = map(PHRASES[topic].format, (found[0], value))
                raise ConfigError(
                    f"{self._subject}: rows for {self._name!r} in its table go to {theirs}, but "
                    f"its publisher of that name is for {ours}; give the publisher another name=, "
                    f"or the outbox another table=. If the rows should go to {ours} from now on, "
                    f"delete the row {stored.row_name(found[0])!r} from {self._table.fullname}"
                )
        return missing


def _is_serialization_failure(error: exc.DBAPIError) -> bool:
    return any(getattr(error.orig, name, None) == "40001" for name in ("sqlstate", "pgcode"))
