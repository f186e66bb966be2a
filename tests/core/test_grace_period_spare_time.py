"""A grace period takes no time from a hook while there is time to spare."""

from contextlib import asynccontextmanager

import pytest
import trio

from trioruntime import App, Job, Resource, ShutdownStuck


async def cleans_up_for(seconds):
    try:
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)


@pytest.mark.parametrize("grace_period", [None, 10, 30])
async def test_a_job_has_five_seconds_to_end(grace_period, autojump_clock):
    async with App(Job(cleans_up_for, 4), grace_period=grace_period).running():
        await trio.sleep(1)
    assert trio.current_time() == 5


async def test_the_plan_still_bounds_that(autojump_clock):
    with pytest.raises(ShutdownStuck):
        async with App(Job(cleans_up_for, 4), grace_period=5).running():
            await trio.sleep(1)


async def test_a_member_that_stops_alone_has_the_usual_time_to_close(autojump_clock):
    @asynccontextmanager
    async def slow_to_close():
        yield
        await trio.sleep(4)

    member = Resource(slow_to_close)
    async with App(member, Job(trio.sleep_forever), grace_period=5).running():
        await member.stop()
        assert trio.current_time() == 4
