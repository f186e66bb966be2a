"""For how long a stopping server accepts, and which responses it waits for."""

import anyio
import pytest
import trio
import trio.testing
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse

from tests.http.clients import Http2, read_to_end, read_until, request
from trioruntime import App, State
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")


async def pass_time(clock, seconds):
    """Move the clock by hand, since an automatic jump could overtake the bytes in a socket."""
    for _ in range(int(seconds * 2)):
        await trio.testing.wait_all_tasks_blocked(0.002)
        clock.jump(0.5)
    await trio.testing.wait_all_tasks_blocked(0.002)


@pytest.mark.parametrize(
    ("variable", "options", "seconds"),
    [
        ("10.0.0.1", {"shutdown_timeout": 60}, 5),
        ("10.0.0.1", {"shutdown_timeout": 2}, 0.5),
        ("10.0.0.1", {"drain_delay": 0}, 0),
        ("10.0.0.1", {"drain_delay": 7}, 7),
        (None, {}, 0),
    ],
)
async def test_the_default_delay_is_only_for_kubernetes_and_fits_the_drain(
    shop, monkeypatch, autojump_clock, variable, options, seconds
):
    if variable:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", variable)
    async with HttpServer(shop.app(), port=0, **options).running():
        began = trio.current_time()
    assert trio.current_time() - began == seconds


async def test_on_kubernetes_a_request_after_the_stop_is_served(shop, monkeypatch, mock_clock):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    server = HttpServer(shop.app(), port=0)
    async with trio.open_nursery() as nursery:
        app = await nursery.start(App(server).serve)
        app.request_stop()
        await pass_time(mock_clock, 0.5)
        assert (await read_to_end(await request(server))).endswith(b"hello")
        await pass_time(mock_clock, 5)


class Ticks:
    def __init__(self, count):
        self.left = count

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.left:
            raise StopAsyncIteration
        self.left -= 1
        await anyio.sleep(0.5)
        return b"data: tick\n\n"


def streaming(count, media_type="text/event-stream", background=None):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            response = StreamingResponse(Ticks(count), media_type=media_type, background=background)
            await response(scope, receive, send)

    return app


def never_receiving(pause, delay=0):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await anyio.sleep(delay)
            headers = iter([(b"Content-Type", b"Text/Event-Stream")])
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while True:
                await send({"type": "http.response.body", "body": b":\n\n", "more_body": True})
                await anyio.sleep(pause)

    return app


async def stop_during(app, clock, seconds, *, method="GET", http2=False):
    """Return the whole response to a request, of a server that must stop within *seconds*."""
    async with trio.open_nursery() as nursery:
        server = await nursery.start(HttpServer(app, port=0, shutdown_timeout=60).serve)
        if http2:
            client = await Http2.connect(server)
            await client.ask("/", method)
        else:
            stream = await request(server, f"{method} /")
        await pass_time(clock, 0.5)
        server.request_stop()
        await pass_time(clock, seconds)
        assert server.statistics().active_jobs == 0
        if http2:
            async with client.stream:
                body = await client.body(1)
        else:
            async with stream:
                body = await read_until(stream, b"\r\n0\r\n\r\n")
            assert body.endswith(b"\r\n0\r\n\r\n")
        await pass_time(clock, 1)
        assert server.state is State.STOPPED
    return body


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize(
    ("app", "seconds"),
    [
        (streaming(10**9), 2),
        (never_receiving(pause=0.5), 3),
        (never_receiving(pause=1000), 3),
        (never_receiving(pause=0.5, delay=3), 5),
    ],
    ids=["listening", "sending", "quiet", "late"],
)
async def test_an_event_stream_ends_early_in_the_drain(mock_clock, caplog, app, seconds, http2):
    assert b"\n\n" in await stop_during(app, mock_clock, seconds, http2=http2)
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize("http2", [False, True])
async def test_the_background_task_of_an_event_stream_finishes(mock_clock, shop, http2):
    async def later():
        await anyio.sleep(3)
        shop.note("finished")

    await stop_during(
        streaming(10**9, background=BackgroundTask(later)), mock_clock, 5, http2=http2
    )
    assert shop.log == ["finished"]


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize(("method", "kind"), [("GET", "text/csv"), ("POST", "text/event-stream")])
async def test_any_other_stream_runs_to_its_end(mock_clock, method, kind, http2):
    body = await stop_during(streaming(12, kind), mock_clock, 6, method=method, http2=http2)
    assert body.count(b"tick") == 12
