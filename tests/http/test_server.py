import contextlib
import os
import resource
import ssl
import sys

import anyio
import fastapi
import h2.events
import pytest
import trio
import trustme
import wsproto
from starlette.responses import FileResponse
from trio.testing import wait_all_tasks_blocked
from wsproto import events as ws

from tests.http.clients import Http2, client_of, hang_up, read_to_end, read_until, request
from trioruntime import (
    App,
    Component,
    ConfigError,
    LifecycleError,
    ShutdownError,
    StartError,
    StartTimeout,
    State,
)
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")


async def test_fastapi_is_served_with_its_lifespan_state(observations):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"greeting": "hello"}
        log.append("shut down")

    api = fastapi.FastAPI(lifespan=lifespan)
    log = []

    @api.get("/orders/{number}")
    def order(number: int, request: fastapi.Request):
        return [request.state.greeting, number]

    server = HttpServer(api, port=0, observers=[observations])
    with pytest.raises(LifecycleError):
        _ = server.port
    async with server.running(), client_of(server) as client:
        assert (await client.get("/orders/7")).json() == ["hello", 7]
        assert (await client.get("/healthz")).status_code == 404
    assert log == ["shut down"]
    assert observations.total("request") == 2
    routes = [each.route for each in observations if each.stage == "request"]
    assert routes == ["/orders/{number}", "unmatched"]


@pytest.mark.parametrize(("http2", "version"), [(False, "HTTP/1.1"), (True, "HTTP/2")])
async def test_tls_carries_both_versions_and_files(http2, version):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await FileResponse(__file__, headers={"scheme": scope["scheme"]})(scope, receive, send)

    authority = trustme.CA()
    ours = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs := ssl.create_default_context())
    async with HttpServer(app, port=0, ssl_context=ours).running() as server:
        assert b"HTTP" not in await read_to_end(await request(server))
        async with client_of(server, verify=theirs, http2=http2) as client:
            reply = await client.get("/")
    assert (reply.http_version, reply.headers["scheme"]) == (version, "https")
    assert len(reply.content) == os.path.getsize(__file__)


async def test_a_websocket_echoes_and_is_closed_at_the_drain():
    api = fastapi.FastAPI()
    codes = []

    @api.websocket("/")
    async def echo(socket: fastapi.WebSocket):
        await socket.accept()
        try:
            while True:
                await socket.send_text(await socket.receive_text())
        except fastapi.WebSocketDisconnect as left:
            codes.append(left.code)

    async def exchange(event=None):
        if event:
            await stream.send_all(client.send(event))
        client.receive_data(await stream.receive_some())
        return next(client.events())

    client = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
    async with HttpServer(api, port=0, shutdown_timeout=100).running() as server:
        stream = await trio.open_tcp_stream("127.0.0.1", server.port)
        assert isinstance(await exchange(ws.Request("test", "/")), ws.AcceptConnection)
        assert (await exchange(ws.TextMessage("hi"))).data == "hi"
    async with stream:
        assert ((await exchange()).code, codes) == (1012, [1012])


async def test_a_busy_port_fails_the_start(shop):
    async with HttpServer(shop.app(), port=0).running() as first:
        with pytest.raises(
            StartError, match=f"cannot listen on 127.0.0.1 port {first.port}.*another"
        ):
            await HttpServer(shop.app(), port=first.port).serve()


@pytest.mark.parametrize(
    ("phase", "error", "says"),
    [
        ("startup", StartError, "no database"),
        ("hang", StartTimeout, "did not start"),
        ("shutdown", ShutdownError, "no database"),
    ],
)
async def test_a_lifespan_that_fails_is_the_servers_failure(autojump_clock, phase, error, says):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        await anyio.sleep(100 if phase == "hang" else 0)
        if phase == "shutdown":
            yield
        raise RuntimeError("no database")

    with pytest.raises(error, match=says):
        async with HttpServer(fastapi.FastAPI(lifespan=lifespan), port=0).running():
            pass


@pytest.mark.parametrize(
    "junk",
    [
        b"\x16\x03\x01 not HTTP\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\1\4\0\0\0\0\0x",
        b"GET / HTTP/1.1\r\nHost: a\r\nX: " + b"x" * 100_000,
        b"GET /crash HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        b"GET /torn HTTP/1.1\r\nHost: a\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\nGET / HTTP/1.1\r\n\r\n",
    ],
    ids=lambda junk: repr(junk[:24]),
)
async def test_an_error_on_one_connection_reaches_no_other(shop, junk):
    async with HttpServer(shop.app(), port=0).running() as server:
        bystander = await request(server, "GET /slow", "Connection: close")
        stream = await trio.open_tcp_stream("127.0.0.1", server.port)
        await stream.send_all(junk)
        await read_to_end(stream)
        shop.go.set()
        assert (await read_to_end(bystander)).endswith(b"slow done")
    assert server.statistics().restarts == 0


async def test_a_crash_is_a_500_that_is_logged_and_observed(observations, caplog):
    async def app(scope, receive, send):
        raise RuntimeError(f"no {scope['type']}")

    server = HttpServer(app, port=0, observers=[observations])
    async with server.running(), client_of(server) as client:
        assert (await client.get("/")).status_code == 500
    assert "RuntimeError: no http" in caplog.text
    assert observations.total("request", "failure") == 1


async def test_http2_survives_late_data_a_torn_response_and_a_post_in_the_drain(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        client = await Http2.connect(server)
        early = await client.ask("/early", "POST", end_stream=False)
        assert await client.body(early) == b"hello"
        client.h2.send_data(early, b"late", end_stream=True)
        await client.wait_for(h2.events.StreamReset, await client.ask("/torn"))
        slow = await client.ask("/slow")
        await shop.noted("handler began")
        server.request_stop()
        await wait_all_tasks_blocked()
        refused = await client.ask("/upload", "POST", end_stream=False)
        client.h2.send_data(refused, b"body", end_stream=True)
        await client.flush()
        await client.wait_for(h2.events.StreamReset, refused)
        shop.go.set()
        assert await client.body(slow) == b"slow done"
        await client.wait_for(h2.events.ConnectionTerminated)
    await client.stream.aclose()


@pytest.mark.parametrize("cancel", [False, True])
async def test_an_early_reply_to_a_large_upload_arrives(shop, cancel):
    server = HttpServer(shop.app(), port=0, cancel_on_disconnect=cancel)
    async with server.running(), client_of(server) as client:
        assert (await client.post("/early", content=b"x" * 20_000_000)).text == "hello"


async def test_a_client_that_closed_only_its_half_gets_the_reply(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        stream = await request(server, "GET /slow")
        await stream.send_eof()
        await shop.noted("handler began")
        await wait_all_tasks_blocked()
        shop.go.set()
        assert (await read_to_end(stream)).endswith(b"slow done")


async def test_pipelined_requests_are_answered_and_an_idle_connection_is_closed(shop):
    async with HttpServer(shop.app(), port=0, keep_alive_timeout=0.5).running() as server:
        stream = await request(server, body=b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
        assert (await read_to_end(stream)).count(b"hello") == 2


async def test_the_drain_finishes_requests_and_closes_idle_connections(shop, observations):
    server = HttpServer(shop.app(), port=0, shutdown_timeout=100, observers=[observations])
    async with server.running():
        idle = await request(server)
        busy = await request(server, "GET /slow")
        await read_until(idle, b"hello")
        await shop.noted("handler began")
        assert server.statistics().active_jobs == 1
        server.request_stop()
        assert await read_to_end(idle) == b""
        with pytest.raises(OSError, match="connect"):
            await request(server)
        shop.go.set()
        reply = await read_to_end(busy)
    assert reply.endswith(b"slow done")
    assert b"connection: close" in reply.lower()
    assert observations.total("shutdown") == 1


async def test_the_deadline_ends_a_handler_and_a_client_that_stopped_reading(shop, observations):
    options = {"shutdown_timeout": 0.2, "cancel_on_disconnect": True, "observers": [observations]}
    async with HttpServer(shop.app(), port=0, **options).running() as server:
        streams = [await request(server, "GET /slow"), await request(server, "GET /endless")]
        await shop.noted("handler began")
        await shop.noted("stream began")
    assert {"handler shut down", "child shut down"} <= set(shop.log)
    assert observations.total("request", "cancelled") == 2
    assert b"500" not in await read_to_end(streams[0])
    await hang_up(streams[1], "FIN")


async def test_running_out_of_descriptors_pauses_accepting(shop, caplog):
    async with HttpServer(shop.app(), port=0).running() as server:
        await wait_all_tasks_blocked()  # The server's `work` opens descriptors of its own.
        socket = trio.socket.socket()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            await socket.connect(("127.0.0.1", server.port))
            while "paused accepting" not in caplog.text:
                await wait_all_tasks_blocked()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        stream = trio.SocketStream(socket)
        await stream.send_all(b"GET / HTTP/1.0\r\n\r\n")
        assert (await read_to_end(stream)).endswith(b"hello")
    assert server.statistics().restarts == 0


@pytest.mark.parametrize(
    "options",
    [
        {"port": 70_000},
        {"drain_delay": -1},
        {"drain_delay": 5, "shutdown_timeout": 5},
        {"ssl_context": "cert.pem"},
        {"ssl_context": ""},
        {"health": "yes"},
        {"asgi_app": "main:app"},
    ],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        HttpServer(**options)


async def test_a_drain_delay_must_fit_the_apps_timeout():
    with pytest.raises(StartError, match="drain_delay must be less than"):
        await App(HttpServer(port=0, drain_delay=5), shutdown_timeout=3).serve()


async def test_a_drain_delay_that_cannot_fit_the_grace_period_opens_nothing():
    first = Component(name="first")
    app = App(first, App(HttpServer(port=0, drain_delay=25), name="web"), grace_period=30)
    with pytest.raises(ConfigError, match=r"drain_delay must be less than .* of 19\.\d+ s"):
        await app.serve()
    assert first.state is State.NEW


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "anycorn", None)
    with pytest.raises(ConfigError, match="'http' extra"):
        HttpServer()


async def test_large_http2_bodies_arrive_whole_both_ways_also_in_the_drain():
    async def echo(scope, receive, send):
        if scope["type"] == "http":
            body = await fastapi.Request(scope, receive).body()
            if scope["path"] == "/last":
                server.request_stop()
            await fastapi.Response(body)(scope, receive, send)

    server = HttpServer(echo, port=0)
    async with server.running(), client_of(server, http1=False, http2=True) as client:
        for path, size in [
            *(("/", size) for size in range(1, 200_000, 9_999)),
            ("/last", 3 * 10**6),
        ]:
            assert len((await client.post(path, content=bytes(size))).content) == size


async def test_an_unread_http2_upload_holds_up_no_other_stream(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        client = await Http2.connect(server)
        upload = await client.ask("/slow", "POST", end_stream=False)
        for _ in range(40):
            if room := min(client.h2.local_flow_control_window(upload), 16_384):
                client.h2.send_data(upload, bytes(room))
            assert await client.body(await client.ask("/")) == b"hello"
        assert client.h2.local_flow_control_window(upload) == 0
        shop.go.set()
        await client.stream.aclose()


@pytest.mark.parametrize("kind", ["stream", "websocket", "oversized"])
async def test_an_app_that_sends_on_after_a_disconnect_is_stopped(shop, kind, caplog):
    async def chatter(scope, receive, send):
        if scope["type"] == "lifespan":
            return
        first = {"type": "websocket.accept"}
        more = {"type": "websocket.send", "text": "x"}
        if kind == "stream":
            first = {"type": "http.response.start", "status": 200}
            more = {"type": "http.response.body", "body": b"x", "more_body": True}
        try:
            await send(first)
            while True:
                await send(more)
        finally:
            shop.note("stopped")

    client = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
    async with HttpServer(chatter, port=0).running() as server:
        stream = await trio.open_tcp_stream("127.0.0.1", server.port)
        plain = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"
        await stream.send_all(plain if kind == "stream" else client.send(ws.Request("test", "/")))
        await stream.receive_some()
        if kind == "oversized":
            with pytest.raises(trio.BrokenResourceError):
                await stream.send_all(b"\x82\xff" + (2**30).to_bytes(8) + bytes(60 * 2**20))
        await stream.aclose()
        await shop.noted("stopped")
    assert caplog.text == ""
