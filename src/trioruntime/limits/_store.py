"""Prepares the database for a consumer's shared limits, and runs its transactions."""

import uuid
from collections.abc import Mapping
from functools import partial

import trio
from sqlalchemy import Connection, MetaData, select

from .. import ConfigError
from .._messaging.ledger import Key, Quota
from .._messaging.limits import Reply, Round, Store, Unparked
from .._sql.tables import insert_into, require_tables
from ..db._interface import AbstractDatabase
from . import _keys
from ._round import Member, Transaction, renew
from ._tables import VERSION, define_tables


class SqlStore(Store):
    def __init__(self, db: AbstractDatabase, member: Member) -> None:
        self._db = db
        self._member = member

    async def exchange(self, work: Round) -> Reply:
        return await self._db._run_apart(lambda c: Transaction(c, self._member, work).run())

    def renew_without_trio(self, keys: list[Key], rows: list[Unparked]) -> bool:
        return self._db._run_without_trio(partial(renew, member=self._member, keys=keys, rows=rows))


async def open_store(
    db: object, quotas: Mapping[str, Quota], queue: str, *, metadata: MetaData | None, create: bool
) -> Store:
    assert isinstance(db, AbstractDatabase)
    member = Member(
        tables=define_tables(MetaData() if metadata is None else metadata),
        quotas=quotas,
        queue=queue,
        holder=uuid.uuid4().hex,
        clock=trio.lowlevel.current_clock().current_time,
    )
    subject = f"The limit {min(quotas)!r}"
    await db._run_apart(lambda c: require_tables(c, subject, member.tables, create))
    await db._run_apart(partial(_register, member=member, subject=subject))
    return SqlStore(db, member)


def _register(connection: Connection, member: Member, subject: str) -> None:
    """Record what the code says, and have each line compared with that."""
    _keys.begin(connection)
    if connection.dialect.name == "postgresql":
        setting = connection.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar()
        if setting != _keys.IDLE_TIMEOUT:
            # Each lock would end with its own statement, and the limits would not hold.
            raise ConfigError(f"{subject} needs transactions; remove isolation_level='AUTOCOMMIT'")
    member.lock(connection)
    limits, lines = member.tables.limits, member.tables.lines
    for row in connection.execute(select(limits).where(limits.c.name.in_(list(member.quotas)))):
        if row.version > VERSION:
            raise ConfigError(f"The limit {row.name!r} is a later release's; upgrade trioruntime")
        if (row.per is None) != (member.quotas[row.name].per is None):
            kind = "Concurrency" if row.per is None else "Rate"
            raise ConfigError(f"The limit {row.name!r} is stored as a {kind}; choose another name")
    for name, quota in member.quotas.items():
        code = {"number": quota.number, "per": quota.per, "burst": quota.burst}
        insert = insert_into(limits, connection.dialect)
        insert = insert.values(name=name, version=VERSION, paused=False, **code)
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=code))
    now = _keys.read_clock(connection)
    is_later = (lines.c.queue == member.queue, lines.c.due_at > now)
    connection.execute(lines.update().where(*is_later).values(due_at=now))
