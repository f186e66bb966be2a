"""The inbox's purge of old records, on each path to each database."""

import logging
import re
from datetime import timedelta

import trio
from sqlalchemy import MetaData

from tests.outbox.test_inbox import event, keys, only_postgres, paying, payments, site  # noqa: F401
from trioruntime import App, Backoff
from trioruntime.outbox import Inbox, _failure_streak, _inbox

# ruff: noqa: F811 - the tests take the imported fixture `site` as an argument


def add_old_keys(site, count, *, days):
    seconds = days * 86400
    age = f"now() - interval '{seconds} s'"
    if not site.is_postgres:
        age = f"(strftime('%s', 'now') - {seconds}) * 1000"
    site.sql(
        f"""INSERT INTO trioruntime_inbox
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
        SELECT 'old', '{days}-' || i, {age} FROM n"""
    )


async def test_replicas_purge_together_under_load(site, start, observations):
    metadata = MetaData()
    databases = [site.database(name=f"db{number}") for number in range(3)]
    inboxes = [Inbox(each, metadata=metadata) for each in databases]
    metadata.create_all(site._engine)
    add_old_keys(site, 12_500, days=15)
    add_old_keys(site, 10, days=13)

    async def run_replica(database, inbox):
        await start(App(database, inbox))
        for number in range(20):
            await inbox.once(paying(site), name="pay")(event(number, f"e{number}"))

    async with trio.open_nursery() as nursery:
        for replica in zip(databases, inboxes, strict=True):
            nursery.start_soon(run_replica, *replica)
    await site.until("SELECT count(*) FROM trioruntime_inbox", 30)
    assert payments(site) == [*range(20)]
    assert sum(key.startswith("13-") for key in keys(site)) == 10
    assert observations.total("purge", "failure") == 0
    assert max(each.count for each in observations if each.stage == "purge") == 1000


@only_postgres
async def test_a_purge_does_not_wait_for_rows_that_another_has_locked(site, start):
    metadata, database = MetaData(), site.database()
    inbox = Inbox(database, metadata=metadata, keep=timedelta(hours=12))
    metadata.create_all(site._engine)
    add_old_keys(site, 5, days=1)
    with site._engine.begin() as other:
        other.exec_driver_sql("SELECT 1 FROM trioruntime_inbox WHERE key = '1-1' FOR UPDATE")
        await start(App(database, inbox))
        await site.until("SELECT count(*) FROM trioruntime_inbox", 1)
    assert keys(site) == ["1-1"]


async def test_a_purge_that_fails_backs_off_quietly_and_recovers(site, start, monkeypatch, caplog):
    attempts, recovered = [], trio.Event()

    class RecordedBackoff(Backoff):
        def delay(self, attempt, chance=None):
            attempts.append(attempt)
            if attempt == 20:
                site.sql("ALTER TABLE away RENAME TO trioruntime_inbox")
            return 0

    class Vanishing(Inbox):
        async def work(self, stopping):
            add_old_keys(site, 5, days=15)
            site.sql("ALTER TABLE trioruntime_inbox RENAME TO away")
            await super().work(stopping)

    def watch(observation):
        if (observation.stage, observation.outcome) == ("purge", "success"):
            recovered.set()

    monkeypatch.setattr(_failure_streak, "BACKOFF", RecordedBackoff(1))
    database = site.database()
    await start(App(database, Vanishing(database, create=True, observers=[watch])))
    await recovered.wait()
    assert (attempts, keys(site)) == ([*range(1, 21)], [])
    warnings = [record for record in caplog.records if record.levelno >= logging.WARNING]
    counts = [re.findall(r"(\d+) times so far", record.getMessage()) for record in warnings]
    assert counts == [[], ["2"], ["4"], ["8"], ["16"]]


@only_postgres
async def test_a_purge_that_hangs_is_reported_and_tried_again(site, start, monkeypatch, caplog):
    failed = trio.Event()

    def watch(observation):
        if (observation.stage, observation.outcome) == ("purge", "failure"):
            failed.set()

    monkeypatch.setattr(_inbox, "PURGE_INTERVAL", 0.05)
    monkeypatch.setattr(_failure_streak, "BACKOFF", Backoff(0.05, limit=0.2))
    database = site.database()
    with monkeypatch.context() as patch, site._engine.begin() as migration:
        patch.setattr(_failure_streak, "TRANSACTION_TIMEOUT", 0.1)
        await start(App(database, Inbox(database, create=True, observers=[watch])))
        await trio.to_thread.run_sync(migration.exec_driver_sql, "LOCK TABLE trioruntime_inbox")
        with trio.fail_after(20):
            await failed.wait()
    assert "no answer within 0.1 s" in caplog.text
    add_old_keys(site, 5, days=15)
    await site.until("SELECT count(*) FROM trioruntime_inbox", 0)


@only_postgres
async def test_the_purge_outlasts_a_restart_of_the_server(site, postgres, start, monkeypatch):
    failed = trio.Event()

    def watch(observation):
        if (observation.stage, observation.outcome) == ("purge", "failure"):
            failed.set()

    monkeypatch.setattr(_inbox, "PURGE_INTERVAL", 0.05)
    monkeypatch.setattr(_failure_streak, "BACKOFF", Backoff(0.05, limit=0.2))
    database = site.database()
    inbox = Inbox(database, create=True, observers=[watch])
    await start(App(database, inbox))
    await trio.to_thread.run_sync(postgres.stop)
    try:
        await failed.wait()
    finally:
        postgres.start()
    add_old_keys(site, 5, days=15)
    await site.until("SELECT count(*) FROM trioruntime_inbox", 0)
    assert inbox.statistics().restarts == 0
