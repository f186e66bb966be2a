"""What the specifications of HTTP and ASGI require of a server."""

import h2.events
import pytest
from h2.errors import ErrorCodes

from tests.http.clients import Http2, in_trio, read_to_end, request
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")


@pytest.mark.parametrize("excess", [1, 150])
async def test_only_the_http2_streams_past_the_limit_are_refused(shop, excess):
    async with HttpServer(shop.app(), port=0, shutdown_timeout=1).running() as server:
        client = await Http2.connect(server)
        async with client.stream:
            # The client has not read the server's settings yet, so it knows of no limit.
            accepted = [await client.ask("/slow") for _ in range(100)]
            refused = [await client.ask("/slow") for _ in range(excess)]
            await client.wait_for(h2.events.StreamReset, refused[-1])
            resets = [e for e in client.events if isinstance(e, h2.events.StreamReset)]
            assert [reset.stream_id for reset in resets] == refused
            assert {reset.error_code for reset in resets} == {ErrorCodes.REFUSED_STREAM}
            assert client.h2.remote_settings.max_concurrent_streams == 100
            shop.go.set()
            for stream_id in accepted:
                assert await client.body(stream_id) == b"slow done"
            assert await client.body(await client.ask("/")) == b"hello"


async def test_the_lifespan_scope_gives_its_versions():
    async def app(scope, receive, send):
        seen.append(scope["asgi"])

    seen = []
    async with HttpServer(app, port=0).running():
        assert seen == [{"version": "3.0", "spec_version": "2.0"}]


@pytest.mark.parametrize("cancel", [False, True])
async def test_the_apps_events_are_not_changed(cancel):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await in_trio(request_stop)  # The server now adds a header to each response.
            await send(start)
            await send({"type": "http.response.body"})

    async def request_stop():
        server.request_stop()

    start = {"type": "http.response.start", "status": 200, "headers": ((b"a", b"b"),)}
    original = dict(start)
    async with HttpServer(app, port=0, cancel_on_disconnect=cancel).running() as server:
        reply = await read_to_end(await request(server))
    assert b"a: b" in reply
    assert b"connection: close" in reply.lower()
    assert start == original
