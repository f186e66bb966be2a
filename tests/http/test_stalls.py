import h2.events
import pytest
from trio.testing import wait_all_tasks_blocked

from tests.http.clients import Http2, count_tasks, request, wait_until
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")


@pytest.fixture
async def server(shop, start):
    return await start(HttpServer(shop.app(), port=0, keep_alive_timeout=10_000))


async def let_pass(clock, seconds):
    await wait_all_tasks_blocked(0.05)
    clock.jump(seconds)
    await wait_all_tasks_blocked(0.05)


async def read_the_window(client, *stream_ids):
    """Leave nothing in the socket, whose own timeout would otherwise run."""
    while any(map(client.h2.remote_flow_control_window, stream_ids)):
        data = await client.stream.receive_some()
        assert data
        client.events += client.h2.receive_data(data)


async def test_a_client_that_stops_reading_its_socket_is_dropped(mock_clock, server, shop):
    async with await request(server, "GET /endless"):
        await shop.noted("stream began")
        await let_pass(mock_clock, 119)
        assert server.statistics().active_jobs == 1
        while server.statistics().active_jobs:  # The kernel may have taken more meanwhile.
            assert mock_clock.current_time() < 1200
            await let_pass(mock_clock, 120)


async def test_an_http2_stream_with_no_window_is_reset_alone(mock_clock, server, caplog):
    client = await Http2.connect(server)
    client.h2.increment_flow_control_window(2**24)
    async with client.stream:
        stalled = await client.ask("/endless")
        slow = await client.ask("/endless")
        await read_the_window(client, stalled, slow)
        for _ in range(3):
            await let_pass(mock_clock, 100)
            client.h2.increment_flow_control_window(1000, slow)
            await client.flush()
            await read_the_window(client, slow)
        assert await client.body(await client.ask("/")) == b"hello"
        resets = [e.stream_id for e in client.events if isinstance(e, h2.events.StreamReset)]
        assert resets == [stalled]
        await wait_all_tasks_blocked(0.05)
        assert server.statistics().active_jobs == 1
    assert caplog.text == ""


async def test_a_stream_that_got_its_window_may_wait_for_the_socket(mock_clock, server):
    client = await Http2.connect(server)
    client.h2.increment_flow_control_window(2**30)
    async with client.stream:
        await read_the_window(client, first := await client.ask("/endless"))
        await let_pass(mock_clock, 100)
        for stream_id in await client.ask("/endless"), first:  # The new one fills the socket.
            client.h2.increment_flow_control_window(2**30, stream_id)
            await client.flush()
            await let_pass(mock_clock, 15)
        assert server.statistics().active_jobs == 2


async def test_a_stalled_stream_leaves_no_task_when_its_client_goes(server):
    await wait_all_tasks_blocked()
    tasks = count_tasks()
    client = await Http2.connect(server)
    async with client.stream:
        await read_the_window(client, await client.ask("/endless"))
        await wait_all_tasks_blocked(0.05)
    await wait_until(lambda: count_tasks() == tasks)
