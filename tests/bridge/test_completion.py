"""Whether a cancelled call that returned has finished its work."""

import asyncio

import pytest
import trio

from trioruntime._core.completion import was_cut_short
from trioruntime.bridge import AsyncioBridge
from trioruntime.lowlevel import call_in_trio


async def test_a_task_that_ends_before_the_cancellation_reaches_it_has_completed(loop_kind):
    async def finish():
        call_in_trio(token, scope.cancel)

    token = trio.lowlevel.current_trio_token()
    async with AsyncioBridge().running() as bridge:
        with trio.CancelScope() as scope:
            await bridge.run(finish)
            found = (scope.cancel_called, was_cut_short())
    assert found == (True, False)


@pytest.mark.parametrize("uncancels", [False, True])
async def test_a_task_that_catches_the_cancellation_has_not_completed(loop_kind, uncancels):
    async def swallow():
        token.run_sync_soon(scope.cancel)
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Event().wait()
        if uncancels:
            asyncio.current_task().uncancel()

    token = trio.lowlevel.current_trio_token()
    async with AsyncioBridge().running() as bridge:
        with trio.CancelScope() as scope:
            await bridge.run(swallow)
            cut_short = was_cut_short()
    assert cut_short
