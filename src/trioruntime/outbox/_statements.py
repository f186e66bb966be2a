"""The relay's SQL. The cost of a statement depends on the rows that it finds, not on the table."""

from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Dialect,
    Float,
    FromClause,
    Integer,
    LargeBinary,
    Select,
    Table,
    Text,
    Update,
    Uuid,
    any_,
    bindparam,
    cast,
    delete,
    extract,
    func,
    literal_column,
    select,
    update,
)

from .._sql.clock import current_time, plus_seconds, transaction_time
from ._claims import LEASE

# The count of parked rows stops here, because counting reads each one.
MAX_PARKED_COUNT = 1000

# No index has the rows of lanes in order of age, so their age is taken from this many of them.
LANE_SAMPLE = 1000

# An update takes a parameter with a column's name as that column's new value, so these differ.
DESTINATION = bindparam("to", type_=Text)
TOKEN = bindparam("token", type_=Uuid)
LIMIT = bindparam("limit", type_=Integer)
ONE = literal_column("1", Integer)

AnySelect = Select[*tuple[Any, ...]]


class Statements:
    """The statements for one table. They are built once, because building costs more than running.

    Attributes:
        due_rows: The ID and size of the oldest due rows that have no lane, which it locks.
        heads: The ID, lane, due flag, size and age of the first row of each of the next lanes.
        followers: The ID, lane, due flag and size of the rows behind the given ones.
        lease_heads: Leases and returns the given rows that are due, and that nobody has locked.
        lease_followers: Leases and returns the given rows.
        ages: The ages of a destination's oldest due row without a lane, and oldest failing row.
        destination_walks: For rows without a lane and with one, the next destination after the
            given one, and the age of a destination's oldest due row.
    """

    def __init__(self, table: Table, dialect: Dialect) -> None:
        self._table = table
        self._dialect = dialect
        self._is_sqlite = dialect.name == "sqlite"
        self._now = transaction_time(dialect)
        columns = table.c
        self.due_rows = (
            self._due(columns.id, self._size(table)).limit(LIMIT).with_for_update(skip_locked=True)
        )
        self.heads = self._heads()
        self.followers = self._followers()
        # Another relay may have leased a row since it was read, so `due_at` is tested again.
        free = table.alias("free")
        still_due = select(free.c.id).where(self._is_given(free), free.c.due_at <= self._now)
        self.lease_heads = self._lease(
            self._is_among(columns.id, still_due.with_for_update(skip_locked=True))
        )
        self.lease_followers = self._lease(self._is_given(table))

        # Settling tests the lease, so it leaves alone a row that another relay has claimed since.
        is_held = columns.lease == TOKEN
        self.delete = delete(table).where(self._is_given(table), is_held)
        self.release = (
            update(table)
            .where(self._is_given(table), is_held)
            .values(due_at=columns.first_due_at, lease=None, attempts=columns.attempts - ONE)
        )
        self.renew = (
            update(table)
            .where(self._is_given(table), is_held)
            .values(due_at=plus_seconds(dialect, current_time(dialect), LEASE))
        )
        # A null delay makes `due_at` null, which parks the row.
        retry_at = plus_seconds(dialect, current_time(dialect), bindparam("delay", type_=Float))
        self.fail = (
            update(table)
            .where(columns.id == bindparam("row_id"), is_held)
            .values(due_at=retry_at, lease=None, last_error=bindparam("error"))
        )

        self.ages = self._ages()
        self.destination_walks = [
            (
                self._next_destination(columns.lane.is_(None)),
                self._due(self._age(columns.due_at)).limit(ONE),
            ),
            (self._next_destination(columns.lane.is_not(None)), self._age_in_lanes()),
        ]
        parked = select(ONE).where(columns.due_at.is_(None)).limit(MAX_PARKED_COUNT)
        self.parked_count = select(func.count()).select_from(parked.subquery())

    def _due(self, *selected: ColumnElement[Any]) -> AnySelect:
        columns = self._table.c
        return (
            select(*selected)
            .where(columns.destination == DESTINATION, columns.lane.is_(None))
            .where(columns.due_at <= self._now)
            .order_by(columns.due_at, columns.id)
        )

    def _heads(self) -> AnySelect:
        """Step from lane to lane with one index probe each, however long the lanes are."""
        table = self._table

        def first_row_after(lane: ColumnElement[Any]) -> ColumnElement[Any]:
            later = table.alias()
            return (
                select(later.c.id)
                .where(later.c.destination == DESTINATION, later.c.lane > lane)
                .order_by(later.c.lane, later.c.id)
                .limit(ONE)
                .scalar_subquery()
            )

        start = first_row_after(bindparam("after_lane", type_=BigInteger))
        walk = select(start.label("id"), ONE.label("step")).cte("walk", recursive=True)
        seen = table.alias("seen")
        lane = select(seen.c.lane).where(seen.c.id == walk.c.id).correlate(walk).scalar_subquery()
        walk = walk.union_all(
            select(first_row_after(lane), walk.c.step + ONE).where(
                walk.c.id.is_not(None), walk.c.step < LIMIT
            )
        )
        age = self._age(table.c.created_at).label("age")
        return select(*self._summary(table), age).where(
            self._is_among(table.c.id, select(walk.c.id))
        )

    def _followers(self) -> AnySelect:
        table = self._table
        head, member = table.alias("head"), table.alias("member")
        run = (
            select(member.c.id)
            # With `=`, PostgreSQL may get the order from the primary key, and read other lanes.
            .where(member.c.lane.between(head.c.lane, head.c.lane))
            .where(member.c.destination == DESTINATION)
            .order_by(member.c.lane, member.c.id)
            .limit(LIMIT)
            .correlate(head)
        )
        return (
            select(*self._summary(table))
            .join_from(head, table, self._is_among(table.c.id, run))
            .where(self._is_given(head), table.c.id != head.c.id)
        )

    def _lease(self, condition: ColumnElement[bool]) -> Update:
        columns = self._table.c
        return (
            update(self._table)
            .where(condition)
            .values(
                due_at=plus_seconds(self._dialect, current_time(self._dialect), LEASE),
                first_due_at=func.coalesce(columns.first_due_at, columns.due_at),
                lease=TOKEN,
                attempts=columns.attempts + ONE,
            )
            .returning(
                *columns["id", "lane", "attempts", "event_id", "group_id"],
                *columns["subject", "body", "attributes"],
            )
        )

    def _ages(self) -> AnySelect:
        columns = self._table.c
        failing = (
            select(self._age(columns.first_due_at))
            .where(columns.destination == DESTINATION, columns.first_due_at.is_not(None))
            .where(columns.last_error.is_not(None), columns.due_at.is_not(None))
            .order_by(columns.first_due_at)
        )
        due = self._due(self._age(columns.due_at))
        return select(due.limit(ONE).scalar_subquery(), failing.limit(ONE).scalar_subquery())

    def _next_destination(self, kind: ColumnElement[bool]) -> AnySelect:
        destination = self._table.c.destination
        return (
            select(destination)
            .where(kind, destination > DESTINATION)
            .order_by(destination)
            .limit(ONE)
        )

    def _age_in_lanes(self) -> AnySelect:
        columns = self._table.c
        sample = (
            select(columns.created_at)
            .where(columns.destination == DESTINATION, columns.lane.is_not(None))
            .order_by(columns.lane, columns.id)
            .limit(LANE_SAMPLE)
            .subquery()
        )
        return select(self._age(func.min(sample.c.created_at)))

    def _summary(self, rows: FromClause) -> list[ColumnElement[Any]]:
        is_due = (rows.c.due_at <= self._now).label("is_due")
        return [rows.c.id, rows.c.lane, is_due, self._size(rows)]

    def _size(self, rows: FromClause) -> ColumnElement[int]:
        """Return the bytes of a row's text. PostgreSQL knows them without reading a large body."""
        body, attributes = (
            func.length(cast(text, LargeBinary)) if self._is_sqlite else func.octet_length(text)
            for text in (rows.c.body, rows.c.attributes)
        )
        return (body + attributes).label("size")

    def _age(self, time: ColumnElement[Any]) -> ColumnElement[float]:
        elapsed = self._now.op("-")(time)
        if self._is_sqlite:
            return cast(elapsed, Float).op("/")(literal_column("1000"))
        return cast(extract("epoch", elapsed), Float)

    def _is_given(self, rows: FromClause) -> ColumnElement[bool]:
        """Test for the IDs in the parameter `ids`. An array keeps the statement's text constant."""
        if self._is_sqlite:
            return rows.c.id.in_(bindparam("ids", expanding=True))
        return rows.c.id == any_(bindparam("ids", type_=ARRAY(BigInteger)))

    def _is_among(self, column: ColumnElement[Any], ids: AnySelect) -> ColumnElement[bool]:
        """Test for the result of *ids*. PostgreSQL could turn `IN` into a join of whole tables."""
        if self._is_sqlite:
            return column.in_(ids)
        return column == any_(func.array(ids.scalar_subquery()))
