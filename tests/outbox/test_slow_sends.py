"""A send that AWS answers slowly is made once, also at a stop."""

from collections import Counter

import pytest
import trio
import trio.testing

from tests.outbox.relaying import Replica, bodies, numbers, running_replica
from trioruntime.local import Fault
from trioruntime.outbox import _relay, _statements
from trioruntime.s3 import S3Payloads

one_path = pytest.mark.parametrize("target", ["blocking pysqlite"], indirect=True)
LARGE = "x" * 2**21


def calls(aws, operation):
    return sum(call.operation == operation for call in aws.calls)


@pytest.mark.slow
@one_path
@pytest.mark.parametrize("options", [{}, {"shutdown_timeout": 0}], ids=["drained", "cancelled"])
async def test_a_stop_during_a_backlog_repeats_no_event(target, local_aws, options):
    local_aws.inject("SendMessageBatch", Fault.slow(0.6), times=None)
    async with running_replica(target, local_aws, **options) as r:
        await r.add(*numbers(1200))
        await r.until(lambda: r.queue.statistics().buffered_events)
    assert bodies(r.shipments)
    assert r.stored(where="lease IS NOT NULL") == []
    assert Counter(bodies(r.shipments) + r.stored()) == Counter(numbers(1200))


@pytest.mark.slow
@one_path
async def test_a_stop_begins_no_call_that_would_be_answered_too_late(target, local_aws):
    local_aws.inject("SendMessageBatch", Fault.slow(2), times=None)
    async with running_replica(target, local_aws, close_timeout=2) as r:
        await r.add(*numbers(400))
        await r.until(lambda: r.queue.statistics().buffered_events)
    assert r.stored()
    assert Counter(bodies(r.shipments) + r.stored()) == Counter(numbers(400))


@pytest.mark.slow
@one_path
async def test_a_stop_records_the_rows_beside_an_upload_that_it_gives_up(target, local_aws):
    local_aws.create_bucket("payloads")
    local_aws.inject("PutObject", Fault.slow(3))
    options = {"payloads": S3Payloads("payloads"), "shutdown_timeout": 0, "close_timeout": 2}
    async with running_replica(target, local_aws, **options) as r:
        await r.add("small", LARGE)
        await r.shipments.wait_for(sent=1)
    assert r.stored("length(body)") == [len(LARGE)]


@pytest.mark.slow
async def test_an_upload_that_outlasts_the_lease_is_made_once(target, local_aws, monkeypatch):
    monkeypatch.setattr(_statements, "LEASE", 1.5)
    monkeypatch.setattr(_relay, "RENEW_INTERVAL", 0.1)
    local_aws.create_bucket("payloads")
    local_aws.inject("PutObject", Fault.slow(2.5), times=None)
    async with running_replica(target, local_aws, payloads=S3Payloads("payloads")) as r:
        await r.add(LARGE)
        await r.until_sent(1)
    assert (calls(local_aws, "PutObject"), len(bodies(r.shipments)), r.stored()) == (1, 1, [])


@one_path
async def test_an_upload_may_take_as_long_as_its_client_allows(target, local_aws, mock_clock):
    local_aws.create_bucket("payloads")
    local_aws.inject("PutObject", Fault.slow(25), times=None)
    r = Replica(target, local_aws, payloads=S3Payloads("payloads"))
    mock_clock.rate = 1
    async with r.app.running():
        await r.add("x" * 10 * 2**20)
        await r.until(lambda: r.queue.statistics().buffered_events)
        for _ in range(5):
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(5)
            await r.polls(1)
        await r.until_sent(1)
    assert r.observed.total("forward", "failure") == 0
    assert (calls(local_aws, "PutObject"), len(bodies(r.shipments)), r.stored()) == (1, 1, [])
