"""Which leases are due, and calls of two threads that overlap."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from trioruntime._messaging.message import DELETE, RELEASE
from trioruntime._messaging.wire import Accepted, Received
from trioruntime.aws import AwsError
from trioruntime.sqs._consumer.extensions import Sender, due_extensions
from trioruntime.sqs._consumer.leases import Lease

TWELVE_HOURS = 43_200


def lease_until(expires_at, verdict=None):
    """Return a lease on a message that was received at time 0."""
    lease = Lease(None, Received("id", "handle", "body"), 0, 0, expires_at)
    lease.verdict = verdict
    return lease


def is_due(lease, now):
    return due_extensions([lease], now, visibility=30, margin=15) == [lease]


@pytest.mark.parametrize(("now", "due"), [(14, False), (15, True), (29, True), (30, False)])
def test_a_lease_is_due_from_the_margin_until_it_runs_out(now, due):
    assert is_due(lease_until(30), now) is due


@pytest.mark.parametrize(("verdict", "due"), [(None, True), (DELETE, True), (RELEASE, False)])
def test_a_lease_is_kept_for_its_delete_and_not_for_its_release(verdict, due):
    assert is_due(lease_until(30, verdict), 20) is due


def test_a_lost_lease_is_not_due():
    lease = lease_until(30)
    lease.lose(cancel=False)
    assert not is_due(lease, 20)


@given(st.integers(600, TWELVE_HOURS - 10))
def test_extensions_reach_twelve_hours_and_never_pass_them(visibility):
    lease, now = lease_until(visibility), 0
    while now < TWELVE_HOURS + visibility:
        if due_extensions([lease], now, visibility=visibility, margin=visibility / 2):
            lease.extended(now + lease.allowed_visibility(visibility, now))
        now += visibility / 12
    assert TWELVE_HOURS - 10 <= lease.expires_at < TWELVE_HOURS


class SlowQueue:
    def __init__(self, seconds, result):
        self.seconds, self.result, self.changes = seconds, result, []

    async def change_visibility(self, changes):
        self.changes += changes
        await trio.sleep(self.seconds)
        return [self.result] * len(changes)


@pytest.mark.parametrize("late", [Accepted("0"), AwsError("no answer", code="Timeout")])
async def test_a_call_that_was_overtaken_changes_nothing_and_is_waited_for(late, autojump_clock):
    sender, lease, reports = Sender(30, trio.current_time), lease_until(30), []

    async def extend(at, queue):
        await trio.sleep_until(at)
        reports.append(await sender.send(queue, sender.claim([lease]), 20))
        sender.wake_releases()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(extend, 10, SlowQueue(15, late))
        nursery.start_soon(extend, 15, SlowQueue(1, Accepted("0")))
        await trio.sleep(20)
        await lease.heartbeat_done.wait()
        assert trio.current_time() == 25
    assert lease.expires_at == 45
    assert [(report.extended, report.errors) for report in reports] == [(1, []), (0, [])]


async def test_a_lease_that_is_released_after_its_claim_is_not_extended():
    sender, lease, queue = Sender(30, lambda: 20), lease_until(30), SlowQueue(0, Accepted("0"))
    claim = sender.claim([lease])
    lease.verdict = RELEASE
    await sender.send(queue, claim, 20)
    sender.wake_releases()
    assert queue.changes == []
    assert lease.heartbeat_done.is_set()
