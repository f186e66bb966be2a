"""A table that has the right name and is something else is refused before anything uses it."""

import pytest
from sqlalchemy import Column, Integer, MetaData, Table

from trioruntime import App, ConfigError, StartError
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox, Outbox
from trioruntime.sqs import Publisher

each_kind = pytest.mark.parametrize(
    "make",
    [Inbox, lambda db, **options: Outbox(db, Publisher("shipments"), **options)],
    ids=["inbox", "outbox"],
)


@each_kind
async def test_another_table_of_that_name_fails_the_start(target, make):
    db = target.database()
    with pytest.raises(StartError, match=r"'orders' exists, but lacks the columns \w+, .*table="):
        async with App(db, make(db, table="orders", create=True)).running():
            pass
    assert target.sql("SELECT count(*) FROM orders") == [0]


@each_kind
def test_another_table_of_that_name_in_the_metadata_is_refused(make):
    metadata = MetaData()
    Table("events", metadata, Column("id", Integer, primary_key=True))
    with pytest.raises(ConfigError, match=r"already has another table named 'events'.*table="):
        make(BlockingDatabase("sqlite://"), metadata=metadata, table="events")


def test_an_inbox_and_an_outbox_cannot_share_a_table():
    db, shared = BlockingDatabase("sqlite://"), {"metadata": MetaData(), "table": "events"}
    Inbox(db, **shared)
    with pytest.raises(ConfigError, match="already has another table named 'events'"):
        Outbox(db, Publisher("shipments"), **shared)


async def test_a_column_of_a_later_release_does_not_fail_the_start(target):
    for release in range(2):
        db = target.database()
        async with App(db, Inbox(db, create=True)).running():
            target.sql(f"ALTER TABLE trioruntime_inbox ADD COLUMN later_{release} text")
    assert target.sql("SELECT count(later_1) FROM trioruntime_inbox") == [0]
