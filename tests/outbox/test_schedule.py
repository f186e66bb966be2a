"""Schedules, on each path to each database. Most tests set the time that the database reports."""

import logging
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
import trio

from tests.outbox.conftest import make_empty_target
from trioruntime import App, Backoff, Component, ConfigError, StartError, Status
from trioruntime._sql.clock import as_time
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Missed, Outbox, Schedule, _failure_streak, _schedule, _schedule_store
from trioruntime.sqs import Publisher

PATHS = ["blocking psycopg", "async asyncpg", "blocking pysqlite", "async aiosqlite"]
DAILY = "0 9 * * *"

one_path = pytest.mark.parametrize("site", ["blocking pysqlite"], indirect=True)


def january(text):
    return datetime.fromisoformat(f"2026-01-{text}Z")


def day_of(tick):
    return f"{tick:%d %H:%M}"


class Clock:
    """Stands in for the database's clock, and knows which schedules have acted on its time."""

    def __init__(self):
        self.now = january("01 12:00")
        self.schedules = []
        self.attempts = {}
        self.attempted = trio.Event()

    async def move_to(self, now):
        """Return when each schedule has ended an attempt that began at the new time."""
        self.now = now
        targets = {each: self.attempts.get(each, 0) + 2 for each in self.schedules}
        with trio.fail_after(20):
            while any(self.attempts.get(each, 0) < count for each, count in targets.items()):
                await self.attempted.wait()


@pytest.fixture
def clock(monkeypatch):
    clock, fire_due_ticks = Clock(), Schedule._fire_due_ticks

    async def counted(schedule):
        try:
            return await fire_due_ticks(schedule)
        finally:
            clock.attempts[schedule] = clock.attempts.get(schedule, 0) + 1
            clock.attempted.set()
            clock.attempted = trio.Event()

    monkeypatch.setattr(Schedule, "_fire_due_ticks", counted)
    monkeypatch.setattr(_schedule_store, "current_time", lambda dialect: as_time(clock.now))
    monkeypatch.setattr(_schedule, "MAX_SLEEP", 0.01)
    monkeypatch.setattr(_failure_streak, "BACKOFF", Backoff(0.001, limit=0.005))
    return clock


@pytest.fixture(params=PATHS)
def site(request, tmp_path, monkeypatch):
    site = make_empty_target(request, tmp_path, monkeypatch)
    site.sql("DROP TABLE IF EXISTS away")
    return site


@pytest.fixture
def replica(site, clock):
    """Makes an App with a schedule and no relay, so that what is fired stays in the table."""

    def make(cron=DAILY, body=day_of, *, queue="jobs", name="report", engine=None, **options):
        database, publisher = site.database(engine_options=engine or {}), Publisher(queue)
        outbox = Outbox(database, publisher, create=True)
        schedule = Schedule(outbox, cron, publisher, body, name=name, **options)
        outbox._table.metadata.create_all(site._engine)
        clock.schedules.append(schedule)
        return App(database, schedule)

    return make


def fired(site, column="body"):
    return site.sql(f"SELECT {column} FROM trioruntime_outbox ORDER BY id")


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


async def test_racing_replicas_fire_each_tick_once(site, replica, clock, start, observations):
    for _ in range(3):
        await start(replica())
    for day in range(2, 8):
        await clock.move_to(january(f"0{day} 09:00"))
    assert fired(site) == [f"0{day} 09:00" for day in range(2, 8)]
    assert (observations.total("tick"), observations.total("tick", "failure")) == (6, 0)


async def test_waking_early_or_late_neither_doubles_nor_skips(site, replica, clock, start):
    await start(replica())
    for now, count in [
        ("02 08:59:59.999", 0),
        ("02 09:00", 1),
        ("02 08:59:59", 1),  # The clock has been set back.
        ("02 09:00:00.001", 1),
        ("03 17:00", 2),
        ("04 08:59:59.999", 2),
    ]:
        await clock.move_to(january(now))
        assert len(fired(site)) == count
    assert fired(site) == ["02 09:00", "03 09:00"]


async def test_a_schedule_that_only_one_replica_knows_fires(site, replica, clock, start):
    await start(replica(body="old"))
    await start(replica("0 10 * * *", "new", name="added"))
    await clock.move_to(january("02 10:00"))
    assert sorted(fired(site)) == ["new", "old"]


@pytest.mark.parametrize(
    ("change", "tick"),
    [({"cron": "0 10 * * *"}, "10:00"), ({"timezone": "Atlantic/Azores"}, "09:00")],
    ids=["expression", "zone"],
)
async def test_a_changed_schedule_begins_with_its_next_tick(
    site, replica, clock, start, change, tick
):
    async with replica().running():
        await clock.move_to(january("02 09:00"))
        clock.schedules.clear()
    clock.now = january("02 12:00")
    await start(replica(**change))
    await clock.move_to(clock.now)
    await clock.move_to(january("03 10:00"))
    assert fired(site) == ["02 09:00", f"03 {tick}"]


async def test_only_the_expression_that_started_last_is_in_force(site, replica, clock, start):
    await start(replica())
    await start(replica("5 9 * * *"))
    for now in ("01 12:00", "02 09:00", "02 09:05", "03 09:00", "03 09:05"):
        await clock.move_to(january(now))
    assert fired(site) == ["02 09:05", "03 09:05"]


async def test_a_release_that_fails_to_start_leaves_the_schedule_alone(site, replica, clock, start):
    class Broken(Component):
        @asynccontextmanager
        async def open(self):
            raise OSError("a bad setting")
            yield

    await start(replica())
    with pytest.raises(StartError):
        await App(replica("5 9 * * *"), Broken()).serve()
    clock.schedules.pop()
    await clock.move_to(january("02 09:00"))
    assert fired(site) == ["02 09:00"]


async def test_a_replica_takes_over_when_the_expression_in_force_has_none_left(
    site, replica, clock, start, monkeypatch
):
    await start(replica())
    async with replica("5 9 * * *").running():
        await clock.move_to(clock.now)
        await clock.move_to(january("02 09:01"))
        clock.schedules.pop()
    monkeypatch.setattr(_schedule, "TAKEOVER_AFTER", 0)
    for _ in range(2):
        await clock.move_to(january("02 09:05"))
    assert fired(site) == []
    await clock.move_to(january("03 09:00"))
    assert fired(site) == ["03 09:00"]


@one_path
async def test_another_spelling_of_an_expression_is_no_change(site, replica, clock, start):
    async with replica("0 9 * * fri").running():
        clock.schedules.clear()
    clock.now = january("02 12:00")
    await start(replica("0 0  9 * * FRI"))
    await clock.move_to(clock.now)
    assert fired(site) == ["02 09:00"]
    names = site.sql("SELECT name FROM trioruntime_outbox_schedules ORDER BY name")
    assert names[:2] == ["report", 'trioruntime.cron "report" 0 0 9 * * FRI UTC']


@pytest.mark.parametrize("site", PATHS[:1], indirect=True)
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_losing_a_race_is_no_failure_at_a_strict_isolation_level(
    site, replica, clock, start, observations, level
):
    apps = [replica(engine={"isolation_level": level}) for _ in range(4)]
    async with trio.open_nursery() as nursery:
        for app in apps:
            nursery.start_soon(start, app)
    for day in range(2, 6):
        await clock.move_to(january(f"0{day} 09:00"))
    assert fired(site) == [f"0{day} 09:00" for day in range(2, 6)]
    assert observations.total("tick", "failure") == 0


@pytest.mark.parametrize(
    ("missed", "back_at", "days"),
    [
        ("latest", "04 12:00", [4, 5]),
        (Missed.SKIP, "04 09:01:01", [5]),
        ("skip", "04 09:01", [4, 5]),
        ("all", "04 12:00", [2, 3, 4, 5]),
    ],
)
async def test_downtime_is_made_up_for_as_asked(
    site, replica, clock, start, caplog, missed, back_at, days
):
    async with replica(missed=missed).running():
        clock.schedules.clear()
    clock.now = january(back_at)
    for _ in range(2):
        await start(replica(missed=missed))
    await clock.move_to(clock.now)
    await clock.move_to(january("05 09:00"))
    assert fired(site) == [f"0{day} 09:00" for day in days]
    dropped = [each for each in warnings_in(caplog) if "missed its ticks from 2026-01-02" in each]
    assert len(dropped) == (missed != "all")


@one_path
async def test_all_makes_up_for_only_the_latest_ticks(site, replica, clock, start, monkeypatch):
    monkeypatch.setattr(_schedule, "MAX_MISSED", 3)
    await start(replica(missed="all"))
    await clock.move_to(january("20 12:00"))
    assert fired(site) == ["18 09:00", "19 09:00", "20 09:00"]


async def test_the_repeated_hour_gives_two_events_in_local_time(site, replica, clock, start):
    async def local_time(tick):
        return f"{tick:%H:%M%z}"

    clock.now = datetime(2026, 10, 25, tzinfo=UTC)
    await start(replica("30 * * * *", local_time, timezone="Europe/Berlin", queue="jobs.fifo"))
    for _ in range(2):
        await clock.move_to(clock.now + timedelta(hours=1))
    assert fired(site) == ["02:30+0200", "02:30+0100"]
    assert len(set(fired(site, "event_id"))) == 2
    assert fired(site, "group_id") == ["report", "report"]


@one_path
async def test_the_event_id_of_a_tick_never_changes(site, replica, clock, start):
    await start(replica())
    await clock.move_to(january("02 09:30"))
    assert [UUID(each) for each in fired(site, "event_id")] == [
        UUID("a8f677c5-fa69-50d8-8545-c13246a5256a")
    ]


async def test_a_tick_outlasts_an_outage_that_is_logged_sparingly(
    site, replica, clock, start, caplog, observations
):
    app = await start(replica())
    # The update of the last tick succeeds, and the insert of its message fails.
    # On SQLite each rename waits for any open transaction, which needs Trio's thread to end.
    await trio.to_thread.run_sync(site.sql, "ALTER TABLE trioruntime_outbox RENAME TO away")
    while observations.total("tick", "failure") < 16:
        await clock.move_to(january("02 09:00"))
    health = await app.health()
    assert (health.status, health.components["report"].status) == (Status.UP, Status.DOWN)
    await trio.to_thread.run_sync(site.sql, "ALTER TABLE away RENAME TO trioruntime_outbox")
    await clock.move_to(clock.now)
    assert fired(site) == ["02 09:00"]
    logged = [each for each in warnings_in(caplog) if "could not fire" in each]
    assert len(logged) == observations.total("tick", "failure").bit_length()
    assert (await app.health()).components["report"].status is Status.UP


@pytest.mark.parametrize("site", PATHS[:2], indirect=True)
async def test_a_transaction_that_hangs_is_reported_and_tried_again(
    site, replica, clock, start, caplog, monkeypatch
):
    app = await start(replica())
    with site._engine.begin() as frozen_replica:
        frozen_replica.exec_driver_sql("SELECT * FROM trioruntime_outbox_schedules FOR UPDATE")
        with monkeypatch.context() as patch:
            patch.setattr(_failure_streak, "TRANSACTION_TIMEOUT", 0.1)
            await clock.move_to(january("02 09:00"))
        assert (await app.health()).components["report"].status is Status.DOWN
        assert "no answer within 0.1 s" in caplog.text
    await clock.move_to(clock.now)
    assert fired(site) == ["02 09:00"]


@one_path
async def test_a_body_function_that_raises_is_called_again(site, replica, clock, start, caplog):
    divisors = [1, 0]
    await start(replica(body=lambda tick: [1 // divisors.pop()]))
    for _ in range(2):
        await clock.move_to(january("02 09:00"))
    assert fired(site) == ["[1]"]
    assert "ZeroDivisionError" in caplog.text


async def test_ticks_of_the_real_clock_reach_the_queue(site, start, local_aws):
    queue, database, jobs = local_aws.create_queue("jobs"), site.database(), Publisher("jobs")
    outbox, began = Outbox(database, jobs, create=True), datetime.now(UTC)
    options = {"name": "beat", "attributes": {"type": "beat"}}
    schedule = Schedule(outbox, "* * * * * *", jobs, datetime.isoformat, **options)
    await start(App(database, jobs, outbox, schedule))
    await queue.wait_for(sent=1, timeout=20)
    sent = queue.messages()[0]
    tick = datetime.fromisoformat(sent.body)
    assert began < tick <= datetime.now(UTC)
    event_id = str(_schedule.event_id_of("beat", tick))
    assert sent.attributes == {"type": "beat", "trioruntime.event_id": event_id}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"name": None}, "needs name="),
        ({"cron": "@daily"}, "cron must be .*wrong number of fields"),
        ({"cron": "0 9 ? * MON"}, "cron must be .*bad day-of-month"),
        ({"cron": "0 0 */31 2 MON#5"}, "that some date matches"),
        ({"cron": 5}, "cron must be"),
        ({"timezone": "Europe"}, "timezone must be an IANA name"),
        ({"timezone": "Berlin"}, "timezone must be an IANA name"),
        ({"timezone": ""}, "timezone must be an IANA name"),
        ({"missed": "never"}, "'latest' or 'skip' or 'all'"),
        ({"body": object()}, "its message cannot be sent"),
        ({"body": day_of, "group": "two words"}, "its message cannot be sent"),
        ({"publisher": Publisher("other")}, "was not given this publisher"),
        ({"outbox": None}, "outbox must be"),
    ],
)
def test_a_bad_setting_is_refused(change, expected, tmp_path):
    jobs = Publisher("jobs.fifo")
    outbox = Outbox(BlockingDatabase(f"sqlite:///{tmp_path}/db"), jobs)
    good = {"outbox": outbox, "cron": DAILY, "publisher": jobs, "body": "go", "name": "report"}
    with pytest.raises(ConfigError, match=expected):
        Schedule(**good | change)
