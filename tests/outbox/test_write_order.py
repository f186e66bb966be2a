"""A group's rows become visible in the order of their IDs, however many transactions write."""

import random

import pytest
import trio
from sqlalchemy import text

from tests.db.paths import insert, transact
from tests.outbox.writing import open_writer
from trioruntime.outbox import _staging

GROUPS = ["a", "b", "c"]


async def count_late_rows(target):
    """Let 8 tasks write, and count the rows that appeared after a later row of their group."""

    async def write(writer):
        chance = random.Random(writer)
        for turn in range(8):
            # The groups come in any order, which deadlocks unless the locks are sorted.
            adds = [w.adding("x", group=group) for group in chance.sample(GROUPS, 2)]
            await transact(w.db, insert(writer * 100 + turn), *adds)

    def look():
        nonlocal late
        for group in GROUPS:
            ids = set(reader.scalars(text(query), {"group": group}))
            late += sum(each < max(seen[group], default=0) for each in ids - seen[group])
            seen[group] = ids

    async def watch():
        while True:
            await trio.to_thread.run_sync(look)

    query = "SELECT id FROM trioruntime_outbox WHERE group_id = :group"
    late, seen = 0, {group: set() for group in GROUPS}
    if target.is_postgres:
        # This widens the gap between drawing an ID and committing it.
        target.slow_commits("random() * 0.01")
    async with open_writer(target, pool_size=8) as w:
        with target._engine.connect() as reader:
            async with trio.open_nursery() as watching:
                watching.start_soon(watch)
                async with trio.open_nursery() as writing:
                    for writer in range(8):
                        writing.start_soon(write, writer)
                watching.cancel_scope.cancel()
            look()
    assert sum(map(len, seen.values())) == 8 * 8 * 2
    return late


@pytest.mark.slow
async def test_no_row_appears_after_a_later_row_of_its_group(target):
    assert await count_late_rows(target) == 0


@pytest.mark.parametrize("on_postgres", ["blocking psycopg"], indirect=True)
async def test_without_the_lane_locks_some_rows_do(on_postgres, monkeypatch):
    monkeypatch.setattr(_staging, "LOCK_LANES", text("SELECT CAST(:lanes AS bigint[])"))
    assert await count_late_rows(on_postgres) > 0


async def test_a_transaction_may_lock_as_many_lanes_as_the_limit_says(on_postgres):
    bodies = [str(number) for number in range(_staging.MAX_LANES)]

    def write(connection):
        for body in bodies:
            w.add(connection, body, group=body)

    async with open_writer(on_postgres) as w:
        await transact(w.db, write)
        assert w.stored() == bodies
