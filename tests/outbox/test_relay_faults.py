"""Outages are retried quietly, only a row at fault is parked, and a stop loses nothing."""

import pytest
import trio
from sqlalchemy import event

from tests.db.test_outages import read_only
from tests.outbox.relaying import TABLE, Replica, bodies, numbers, running_replica
from trioruntime import Backoff, Component, Status
from trioruntime.db import CommitUnknown
from trioruntime.local import Fault
from trioruntime.outbox import _claims, _feed, _monitor, _relay, _statements
from trioruntime.s3 import S3Payloads
from trioruntime.telemetry import PrometheusMetrics

DENIED = Fault.error("AccessDenied", status=403)
KINDS = pytest.mark.parametrize("options", [{}, {"group": "g"}], ids=["standard", "fifo"])


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    quick = Backoff(0.002, limit=0.01)
    monkeypatch.setattr(_claims, "ROW_BACKOFF", quick)
    monkeypatch.setattr(_feed, "OUTAGE_BACKOFF", quick)
    monkeypatch.setattr(_relay, "TRANSACTION_BACKOFF", quick)
    monkeypatch.setattr(_relay, "MIN_SURVEY_INTERVAL", 0)


def lines(caplog, text):
    return [line for line in caplog.messages if text in line]


def sends(aws):
    return sum(call.operation == "SendMessageBatch" for call in aws.calls)


class HeldSends:
    """Makes the relay's sends to *publisher* wait until `released` is set."""

    def __init__(self, publisher):
        self.begun, self.released = trio.Event(), trio.Event()
        destination = publisher._destination
        self._send, destination.send = destination.send, self._send_later

    async def _send_later(self, messages):
        self.begun.set()
        await self.released.wait()
        return await self._send(messages)


@pytest.mark.slow
@KINDS
async def test_a_destinations_outage_is_retried_quietly_and_holds_up_no_other(
    target, local_aws, caplog, options
):
    async with running_replica(target, local_aws, poll_interval=0.01) as r:
        local_aws.inject("SendMessageBatch", DENIED, times=None)
        await r.add("secret", **options)
        await r.until(lambda: r.observed.total("forward", "failure") >= 16)
        await r.add("other", to=r.topic)
        await r.until(lambda: r.observed.total("forward") == 1)
        assert "AccessDenied" in r.stored("last_error")[0]
        local_aws.clear_faults()
        await r.until_sent(2)
        assert (bodies(r.shipments) + bodies(r.ledger), r.stored()) == (["secret"], [])
    assert len(lines(caplog, "cannot send")) == r.observed.total("forward", "failure").bit_length()
    assert "secret" not in caplog.text


async def test_a_send_that_hangs_holds_up_no_other_destination(target, local_aws):
    async with running_replica(target, local_aws) as r:
        held = HeldSends(r.queue)
        await r.add("slow")
        await held.begun.wait()
        await r.add("other", to=r.topic)
        await r.until(lambda: r.observed.total("forward") == 1)
        held.released.set()
        await r.until_sent(2)
        assert r.observed.total("forward", "failure") == 0


async def test_a_missing_bucket_parks_nothing_and_holds_up_no_small_row(target, local_aws):
    async with running_replica(target, local_aws, payloads=S3Payloads("payloads")) as r:
        await r.add("x" * 2**21)
        await r.until(lambda: r.observed.total("forward", "failure"))
        await r.add("small")
        await r.until(lambda: r.observed.total("forward") == 1)
        local_aws.create_bucket("payloads")
        await r.until_sent(2)
        assert r.stored("id") == []


async def test_a_failure_in_a_group_is_not_overtaken(target, local_aws):
    async with running_replica(target, local_aws) as r:
        local_aws.inject("SendMessageBatch", Fault.slow(0), times=2)
        local_aws.inject("SendMessageBatch", Fault.entries({0: "KmsDisabled"}, sender_fault=True))
        await r.add(*numbers(8), group="g")
        await r.until_sent(8)
        assert (bodies(r.ledger), r.observed.total("forward", "failure")) == (numbers(8), 1)


async def test_a_row_at_fault_is_parked_and_holds_back_only_its_group(target, local_aws, caplog):
    refusal = Fault.entries({0: "InvalidMessageContents"}, sender_fault=True)
    async with running_replica(target, local_aws) as r:
        local_aws.inject("SendMessageBatch", refusal)
        await r.add("bad", "behind", group="g")
        await r.until(lambda: r.outbox.statistics().parked == 1)
        await r.add("free", group="h")
        await r.until_sent(1)
        assert (bodies(r.ledger), r.stored(where="due_at IS NULL")) == (["free"], ["bad"])
        assert r.stored("attempts") == [1, 0]
        assert "InvalidMessageContents" in r.stored("last_error")[0]
        assert (await r.outbox.health()).status is Status.UP
        await r.alter_rows(f"UPDATE {TABLE} SET due_at = created_at WHERE due_at IS NULL")
        await r.until_sent(3)
        assert bodies(r.ledger) == ["free", "bad", "behind"]
    assert len(lines(caplog, "is parking row 1 ")) == 1


async def test_a_damaged_row_is_parked_and_its_neighbours_are_sent(target, local_aws):
    async with running_replica(target, local_aws) as r:
        await r.add("a", "damaged", "c", delay=3600)
        await r.alter_rows(
            f"UPDATE {TABLE} SET attributes = '[' WHERE body = 'damaged'",
            f"UPDATE {TABLE} SET due_at = created_at",
        )
        await r.until_sent(2)
        assert (bodies(r.shipments), r.stored(where="due_at IS NULL")) == (["a", "c"], ["damaged"])


async def test_with_the_database_down_the_relay_backs_off_quietly(
    on_postgres, postgres, local_aws, caplog, monkeypatch
):
    monkeypatch.setattr(_relay, "TRANSACTION_BACKOFF", Backoff(0.02, limit=0.02, jitter=0))
    monkeypatch.setattr(_monitor, "MAX_FAILING", 0.1)
    async with running_replica(on_postgres, local_aws) as r:
        await r.add("a", delay=3600)
        await trio.to_thread.run_sync(postgres.stop)
        try:
            began, earlier = trio.current_time(), r.observed.total("poll", "failure")
            await r.until(lambda: r.observed.total("poll", "failure") >= earlier + 16)
            assert trio.current_time() - began >= 15 * 0.02
            assert (await r.outbox.health()).status is Status.DOWN
        finally:
            postgres.start()
        on_postgres.sql(f"UPDATE {TABLE} SET due_at = created_at")
        await r.until_sent(1)
        assert (await r.outbox.health()).status is Status.UP
        assert r.outbox.statistics().restarts == 0
    assert len(lines(caplog, "cannot use")) == r.observed.total("poll", "failure").bit_length()


async def test_the_relay_reconnects_when_the_writer_turns_read_only(on_postgres, local_aws):
    connects = []
    async with running_replica(on_postgres, local_aws) as r:
        await r.add("a", delay=3600)
        event.listen(r.db._engine, "connect", lambda *_: connects.append(1))
        async with read_only(on_postgres):
            await r.until(lambda: r.observed.total("poll", "failure") >= 2)
            assert connects
        on_postgres.sql(f"UPDATE {TABLE} SET due_at = created_at")
        await r.until_sent(1)


async def test_a_delete_that_fails_is_tried_again_and_the_row_is_not_sent_again(target, local_aws):
    async with running_replica(target, local_aws) as r:
        refusals = [1, 2, 3]

        @event.listens_for(r.db._engine, "before_cursor_execute", retval=True)
        def break_deletes(connection, cursor, statement, parameters, *_):
            if statement.startswith("DELETE") and refusals and refusals.pop():
                statement = statement.replace("DELETE", "DELETE ERROR")
            return statement, parameters

        await r.add("a")
        await r.until_sent(1)
        assert (r.observed.total("poll", "failure"), sends(local_aws), r.stored()) == (3, 1, [])


async def test_a_claim_whose_commit_got_no_answer_is_given_back_at_once(
    target, local_aws, monkeypatch
):
    async def lose_one_answer(fn):
        await run_blocking(fn)
        if not lost and r.stored(where="lease IS NOT NULL"):
            lost.append(fn)
            raise CommitUnknown("no answer")

    async with running_replica(target, local_aws) as r:
        lost, run_blocking = [], r.db._run_own
        monkeypatch.setattr(r.db, "_run_own", lose_one_answer)
        await r.add("a")
        await r.until_sent(1)
        assert (len(lost), bodies(r.shipments)) == (1, ["a"])


@KINDS
async def test_a_row_is_taken_over_when_its_lease_ends_and_its_old_holder_leaves_it_alone(
    target, local_aws, monkeypatch, options
):
    monkeypatch.setattr(_statements, "LEASE", 0.1)
    # With room for one batch, the first relay cannot take the row over from itself.
    monkeypatch.setattr(_feed, "MAX_BATCHES", 1)
    async with running_replica(target, local_aws) as first:
        first_held = HeldSends(first.fifo if options else first.queue)
        await first.add("a", **options)
        await first_held.begun.wait()
        monkeypatch.setattr(_statements, "LEASE", 30)
        second = Replica(target, local_aws)
        second_held = HeldSends(second.fifo if options else second.queue)
        async with second.app.running():
            await second.until(second.claimed)
            first_held.released.set()
            await first.until_sent(1)
            assert first.stored("attempts") == [2]
            second_held.released.set()
            await second.until_sent(1)
            assert first.stored() == []


@KINDS
async def test_the_age_counts_from_before_the_first_failure(
    target, local_aws, monkeypatch, caplog, options
):
    monkeypatch.setattr(_monitor, "MAX_FAILING", 0.2)
    async with running_replica(target, local_aws) as r:
        local_aws.inject("SendMessageBatch", DENIED, times=None)
        await r.add("a", **options)
        # On a slow machine the row can be old before its first send, and that is only a backlog.
        await r.until(lambda: lines(caplog, "2 times so far"))
        await r.until(lambda: r.outbox.statistics().oldest_due_age > 0.3)
        health = await r.app.health()
        assert "the oldest has been due for" in lines(caplog, "is not healthy")[0]
        assert (health.status, health.components["outbox"].status) == (Status.UP, Status.DOWN)
        local_aws.clear_faults()
        await r.until(lambda: r.outbox.statistics().oldest_due_age == 0)
        assert (await r.outbox.health()).status is Status.UP


async def test_a_backlog_shows_its_age_and_leaves_the_replica_ready(target, local_aws, monkeypatch):
    monkeypatch.setattr(_feed, "MAX_ROWS", 2)
    hour = "interval '1 hour'" if target.is_postgres else "3600000"
    metrics = PrometheusMetrics()
    async with running_replica(target, local_aws, metrics, readiness=True) as r:
        held = HeldSends(r.queue)
        await r.add(*numbers(10), delay=3600)
        await r.alter_rows(f"UPDATE {TABLE} SET due_at = created_at - {hour}")
        await r.until(lambda: r.outbox.statistics().oldest_due_age >= 3600 and r.claimed())
        age, work, *_ = r.outbox.describe_work()
        assert age.startswith("at the last poll, the oldest row had been due for 36")
        assert work == "sending 2 rows for shipments-publisher, of which 0 are sent"
        sample, tags = metrics.registry.get_sample_value, {"component": "outbox"}
        assert sample("trioruntime_oldest_due_age_seconds", tags) >= 3600
        assert sample("trioruntime_parked", tags) == 0
        assert not [each for each in r.observed if each.stage == "heartbeat"]
        assert (await r.app.health()).status is Status.UP
        held.released.set()


async def test_what_a_handler_commits_during_the_drain_is_sent(target, local_aws, monkeypatch):
    # A group takes one call for each row, and a busy machine cannot make 30 in the stop's 1 s.
    monkeypatch.setattr(_relay, "MAX_LAST_SENDS", 20)

    class Handler(Component):
        async def work(self, stopping):
            await stopping.wait()
            await r.add("last")
            await r.add(*numbers(30), group="g")

    r = Replica(target, local_aws, Handler(), close_timeout=80, app={"grace_period": 3600})
    async with r.app.running():
        pass
    assert (bodies(r.shipments), bodies(r.ledger), r.stored()) == (["last"], numbers(30), [])


@pytest.mark.slow
async def test_a_stop_gives_back_the_rows_that_it_could_not_send(target, local_aws):
    async with running_replica(target, local_aws, shutdown_timeout=0, close_timeout=2) as r:
        held = HeldSends(r.fifo)
        await r.add(*numbers(5), group="g")
        await held.begun.wait()
    assert (r.stored("attempts"), r.stored(where="lease IS NOT NULL")) == ([0] * 5, [])
    async with running_replica(target, local_aws) as r:
        await r.until_sent(5)
    assert bodies(r.ledger) == numbers(5)


async def test_a_claim_that_the_stop_cancels_as_it_commits_is_not_left_leased(
    target, local_aws, monkeypatch
):
    async def withhold_one_answer(fn):
        await run_blocking(fn)
        if not withheld.is_set() and r.stored(where="lease IS NOT NULL"):
            withheld.set()
            await trio.sleep_forever()

    async with running_replica(target, local_aws, shutdown_timeout=0) as r:
        withheld, run_blocking = trio.Event(), r.db._run_own
        monkeypatch.setattr(r.db, "_run_own", withhold_one_answer)
        await r.add("a")
        await withheld.wait()
    assert r.stored(where="lease IS NOT NULL") == []
    assert r.stored() + bodies(r.shipments) == ["a"]
