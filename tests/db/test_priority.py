"""The runtime's own transactions do not wait behind those of handlers."""

import random

import pytest
import trio
import trio.testing

from tests.db.paths import transact
from trioruntime.db import DatabaseUnavailable
from trioruntime.db._permit import ConnectionPermit, Permits


async def test_own_transactions_go_first_and_take_turns_with_those_of_handlers(target):
    order = []
    db = target.database(pool_size=1)
    async with db.open():
        held = await db._acquire_permit(1)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(transact, db, lambda _: order.append("handler"))
            await trio.testing.wait_all_tasks_blocked()
            for _ in range(2):
                nursery.start_soon(db._run_own, lambda _: order.append("own"))
            await trio.testing.wait_all_tasks_blocked()
            assert db.statistics().buffered_events == 6
            held.release()
        assert order == ["own", "handler", "own", "handler", "handler", "handler"]
        await target.assert_nothing_is_held(db)


@pytest.mark.parametrize("seed", range(5))
async def test_no_token_is_lost_or_doubled_by_timeouts_and_cancellations(seed, autojump_clock):
    rng, limiter, permits, peaks = random.Random(seed), trio.CapacityLimiter(2), Permits(), []

    async def use():
        await trio.sleep(rng.randrange(100))
        permit = ConnectionPermit(limiter, permits, priority=rng.random() < 0.4)
        with trio.move_on_after(rng.randrange(1, 4)) as caller:
            try:
                await permit.acquire("db", rng.randrange(4))
            except DatabaseUnavailable:
                return
        if not caller.cancelled_caught:
            peaks.append(len(permits.held))
            await trio.sleep(rng.randrange(3))
            permit.release()

    async with trio.open_nursery() as nursery:
        for _ in range(400):
            nursery.start_soon(use)
    assert max(peaks) == 2
    assert (limiter.borrowed_tokens, permits.held, permits.waiting_with_priority) == (0, set(), {})
