"""A row goes into the table that the relay reads, and from there only to its own destination."""

import contextlib

import pytest
from sqlalchemy import event

from tests.db.paths import transact
from tests.outbox.relaying import TABLE, bodies, running_replica
from tests.outbox.writing import Writer, open_writer
from trioruntime import App, ConfigError, StartError
from trioruntime.outbox import Outbox, _relay
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Publisher

TO_TENANT = "SET LOCAL search_path TO tenant"
COPY_TABLE = f"CREATE TABLE tenant.{TABLE} (LIKE public.{TABLE} INCLUDING ALL)"


def translate_to_tenant(connection):
    connection.execution_options(schema_translate_map={None: "tenant"})


@pytest.fixture
def site(on_postgres):
    on_postgres.sql("CREATE SCHEMA tenant")
    yield on_postgres
    on_postgres.sql("DROP SCHEMA tenant CASCADE")


@pytest.mark.parametrize("has_table", [True, False])
@pytest.mark.parametrize("switch", [TO_TENANT, "SET search_path TO tenant", translate_to_tenant])
async def test_a_tenants_transaction_adds_to_the_relays_table(site, local_aws, switch, has_table):
    async with running_replica(site, local_aws, db=site.database(pool_size=1)) as r:
        if has_table:
            await r.alter_rows(COPY_TABLE)
        await transact(r.db, switch, lambda c: r.outbox.add(c, r.queue, "a"))
        await r.until_sent(1)
    assert bodies(r.shipments) == ["a"]


async def test_an_outbox_that_is_not_running_finds_the_relays_table_too(site):
    async with open_writer(site, pool_size=1) as w:
        site.sql(COPY_TABLE)
        await transact(w.db, TO_TENANT, w.adding("a"))
    assert (w.stored(), site.sql(f"SELECT body FROM tenant.{TABLE}")) == (["a"], [])


@pytest.mark.parametrize("is_started", [True, False])
async def test_a_search_path_that_every_transaction_gets_is_followed(site, is_started):
    async with open_writer(site):
        site.sql(COPY_TABLE, COPY_TABLE.replace(TABLE, f"{TABLE}_schedules"))
    db, queue = site.database(), Publisher("shipments")
    outbox = Outbox(db, queue)
    event.listen(db._engine, "begin", lambda connection: connection.exec_driver_sql(TO_TENANT))
    async with App(db, *[outbox] * is_started).running():
        await transact(db, lambda c: outbox.add(c, queue, "later", delay=3600))
    assert site.sql(f"SELECT body FROM tenant.{TABLE}") == ["later"]
    assert site.sql(f"SELECT body FROM public.{TABLE}") == []


@pytest.mark.parametrize("is_started", [True, False])
async def test_a_topic_cannot_take_the_default_name_of_a_queue(target, local_aws, is_started):
    async def start_topics_service(**options):
        db, topic = target.database(), TopicPublisher("shipments", **options)
        async with App(db, topic, Outbox(db, topic)).running():
            pass

    local_aws.create_topic("shipments")
    if is_started:
        async with running_replica(target, local_aws):
            pass
    else:
        async with open_writer(target) as w:
            await transact(w.db, w.adding("a"))
    with pytest.raises(
        StartError, match=r"'shipments-publisher' in its table go to a queue.*name="
    ):
        await start_topics_service()
    await start_topics_service(name="announcements")
    assert target.sql(f"SELECT body FROM {TABLE}") == ([] if is_started else ["a"])


async def test_a_row_is_not_added_under_the_name_of_the_other_kind(target):
    async with open_writer(target) as w:
        await transact(w.db, w.adding("a"))
        topic = TopicPublisher("shipments")
        other = Outbox(w.db, topic)
        with pytest.raises(ConfigError, match="go to a queue"):
            await transact(w.db, lambda c: other.add(c, topic, "b"))
    assert w.stored() == ["a"]


@pytest.mark.parametrize(
    ("kind", "place", "refusal"),
    [
        (kind, place, refusal)
        for kind in (Publisher, TopicPublisher)
        for place, refusal in [
            ("us-east-1:222222222222", "go to the account 000000000000"),
            ("eu-west-1:000000000000", "go to the region us-east-1"),
            ("us-east-1:000000000000", None),
        ]
    ],
)
async def test_a_row_is_not_added_for_another_account_or_region(
    target, local_aws, kind, place, refusal
):
    local_aws.create_queue("orders")
    local_aws.create_topic("orders")
    db, ours = target.database(), kind("orders")
    theirs = kind(f"arn:aws:{'sqs' if kind is Publisher else 'sns'}:{place}:orders")
    other = Outbox(db, theirs)
    async with App(db, ours, Outbox(db, ours, create=True)).running():
        with pytest.raises(ConfigError, match=refusal) if refusal else contextlib.nullcontext():
            await transact(db, lambda c: other.add(c, theirs, "a", delay=3600))
    assert target.sql(f"SELECT body FROM {TABLE}") == ([] if refusal else ["a"])


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_a_reservation_that_a_snapshot_misses_fails_no_transaction(on_postgres, level):
    async with open_writer(on_postgres, engine_options={"isolation_level": level}) as w:
        rival = Writer(on_postgres, w.db)

        def add_after_the_rival(connection):
            with on_postgres._engine.begin() as other:
                rival.outbox._reserve_names(other)
            w.add(connection, "a")

        await transact(w.db, "SELECT 1", add_after_the_rival)
    assert w.stored() == ["a"]


async def test_a_role_with_no_grant_on_the_schedules_table_can_add(on_postgres):
    async with open_writer(on_postgres) as w:
        on_postgres.sql(
            "CREATE ROLE only_adds", f"GRANT ALL ON {TABLE}, {TABLE}_id_seq TO only_adds"
        )
        try:
            await transact(w.db, "SET LOCAL ROLE only_adds", w.adding("a"))
        finally:
            on_postgres.sql("DROP OWNED BY only_adds", "DROP ROLE only_adds")
    assert w.stored() == ["a"]


async def test_rows_that_no_publisher_sends_are_named_again_and_again(
    target, local_aws, caplog, monkeypatch
):
    def named():
        return [line.split("'")[1] for line in caplog.messages if "has no publisher" in line]

    old, fifo, recent, delayed = map(Publisher, ["old", "old.fifo", "recent", "delayed"])
    async with open_writer(target, old, fifo, recent, delayed) as w:
        await transact(
            w.db,
            lambda c: w.outbox.add(c, old, "old"),
            lambda c: w.outbox.add(c, fifo, "old", group="g"),
            lambda c: w.outbox.add(c, recent, "recent"),
            lambda c: w.outbox.add(c, delayed, "delayed", delay=3600),
        )
    day = "interval '1 day'" if target.is_postgres else "86400000"
    target.sql(
        f"UPDATE {TABLE} SET created_at = created_at - {day} WHERE body <> 'recent'",
        f"UPDATE {TABLE} SET due_at = created_at WHERE body = 'old'",
    )
    async with running_replica(target, local_aws) as r:
        await r.polls(3)
    assert named() == ["old-publisher", "old.fifo-publisher"]
    monkeypatch.setattr(_relay, "STRANDED_INTERVAL", 0.01)
    async with running_replica(target, local_aws) as r:
        await r.until(lambda: named().count("old-publisher") >= 3)
