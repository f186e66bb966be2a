import asyncio
import queue

import pytest
import trio

from trioruntime import Status
from trioruntime.bridge import AsyncioBridge


@pytest.mark.parametrize(("seconds", "status"), [(0, Status.DOWN), (600, Status.UP)])
async def test_a_bridge_is_down_while_its_loop_stays_blocked(seconds, status, monkeypatch, caplog):
    async def hog():
        token.run_sync_soon(began.set), release.get()

    monkeypatch.setattr("trioruntime.bridge._stalls.STALL_SECONDS", seconds)
    token, began, release = trio.lowlevel.current_trio_token(), trio.Event(), queue.SimpleQueue()
    async with AsyncioBridge().running() as bridge, trio.open_nursery() as nursery:
        nursery.start_soon(bridge.run, hog)
        await began.wait()
        statuses = [(await bridge.health(timeout=60)).status for _ in range(2)]
        release.put(None)
        await bridge.run(asyncio.sleep, 0)
        statuses.append((await bridge.health(timeout=60)).status)
    assert statuses == [Status.UP, status, Status.UP]
    assert ("its loop has been blocked" in caplog.text) == (status is Status.DOWN)
    assert (" in hog" in caplog.text) == (status is Status.DOWN)
