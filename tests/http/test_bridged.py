"""With `bridge=`, an app that was written for asyncio runs unchanged."""

import _asyncio
import asyncio
import contextlib
import threading

import fastapi
import pytest
import trio
import wsproto
import wsproto.events
from fastapi.responses import StreamingResponse

from tests.http.clients import client_of, hang_up, request
from trioruntime import App, ConfigError, StartError
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer, client_disconnected

pytestmark = pytest.mark.usefixtures("loop_kind")


class Service:
    def __init__(self, **options):
        self.log, self.began, self.ended = [], threading.Event(), threading.Event()
        self.api = fastapi.FastAPI(lifespan=self.lifespan)
        for name in "loop", "upload", "stream", "hang", "poll", "crash", "blocking":
            self.api.add_api_route(f"/{name}", getattr(self, name), methods=["GET", "POST"])
        self.api.add_api_websocket_route("/socket", self.socket)
        bridge = AsyncioBridge()
        self.server = HttpServer(self.api, port=0, bridge=bridge, health=True, **options)
        self.app = App(bridge, self.server, signals=False)

    @contextlib.asynccontextmanager
    async def lifespan(self, api):
        await asyncio.sleep(0)
        yield {"loop": asyncio.get_running_loop()}
        await asyncio.sleep(0)
        self.log.append("shut down")

    async def loop(self, request: fastapi.Request):
        return request.state.loop is asyncio.get_running_loop()

    async def upload(self, request: fastapi.Request):
        return len(await request.body())

    async def stream(self):
        async def parts():
            for part in "abc":
                await asyncio.sleep(0)
                yield part

        return StreamingResponse(parts())

    async def hang(self):
        try:
            self.began.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.log.append("abandoned" if client_disconnected() else "stopped")
            self.ended.set()
            raise

    async def poll(self, request: fastapi.Request):
        self.began.set()
        while not await request.is_disconnected():  # noqa: ASYNC110 - this is how apps ask
            await asyncio.sleep(0.001)
        self.ended.set()

    async def crash(self):
        raise RuntimeError("a bug")

    def blocking(self):
        return "from a thread"

    async def socket(self, websocket: fastapi.WebSocket):
        await websocket.accept()
        await websocket.send_text((await websocket.receive_text()).upper())
        await websocket.close()


async def happens(event):
    assert await trio.to_thread.run_sync(event.wait, 30)


async def test_routes_and_the_lifespan_share_the_bridges_loop(caplog):
    service = Service()
    async with service.app.running(), client_of(service.server) as client:
        assert (await client.get("/loop")).json() is True
        assert (await client.post("/upload", content=bytes(3_000_000))).json() == 3_000_000
        assert (await client.get("/stream")).text == "abc"
        assert (await client.get("/blocking")).json() == "from a thread"
        assert (await client.get("/readyz")).status_code == 200
        assert not caplog.text
        assert (await client.get("/crash")).status_code == 500
    assert "RuntimeError: a bug" in caplog.text
    assert service.log == ["shut down"]


@pytest.mark.parametrize("how", ["FIN", "RST"])
async def test_a_disconnect_cancels_the_asyncio_task(how, caplog, observations):
    service = Service(cancel_on_disconnect=True, observers=[observations])
    async with service.app.running():
        stream = await request(service.server, "GET /hang")
        await happens(service.began)
        await hang_up(stream, how)
        await happens(service.ended)
    assert service.log == ["abandoned", "shut down"]
    assert observations.total("request", "cancelled") == 1
    assert not caplog.text


async def test_the_stop_cancels_a_request_before_the_lifespan_ends():
    service = Service(shutdown_timeout=0.05)
    async with contextlib.AsyncExitStack() as stack, service.app.running():
        await stack.enter_async_context(await request(service.server, "GET /hang"))
        await happens(service.began)
    assert service.log == ["stopped", "shut down"]


async def test_a_route_can_poll_for_a_disconnect():
    service = Service()
    async with service.app.running():
        stream = await request(service.server, "GET /poll")
        await happens(service.began)
        await hang_up(stream, "FIN")
        await happens(service.ended)


async def test_a_websocket_crosses_the_bridge():
    service, client, texts = Service(), wsproto.WSConnection(wsproto.ConnectionType.CLIENT), []
    async with (
        service.app.running(),
        await trio.open_tcp_stream("127.0.0.1", service.server.port) as stream,
    ):
        await stream.send_all(client.send(wsproto.events.Request("test", "/socket")))
        while not texts:
            client.receive_data(await stream.receive_some())
            for event in client.events():
                if isinstance(event, wsproto.events.AcceptConnection):
                    await stream.send_all(client.send(wsproto.events.TextMessage("abc")))
                elif isinstance(event, wsproto.events.TextMessage):
                    texts.append(event.data)
    assert texts == ["ABC"]


async def test_a_lifespan_that_fails_stops_the_start():
    @contextlib.asynccontextmanager
    async def lifespan(api):
        raise RuntimeError("no database")
        yield

    bridge = AsyncioBridge()
    server = HttpServer(fastapi.FastAPI(lifespan=lifespan), port=0, bridge=bridge)
    with pytest.raises(StartError, match="no database"):
        await App(bridge, server, signals=False).serve()


async def test_a_bridge_that_is_not_open_stops_the_start():
    server = HttpServer(fastapi.FastAPI(), port=0, bridge=AsyncioBridge())
    with pytest.raises(StartError, match="list it before"), trio.fail_after(10):
        await App(server, signals=False).serve()


def test_a_bridge_needs_an_app():
    with pytest.raises(ConfigError, match="no ASGI app"):
        HttpServer(bridge=AsyncioBridge())


async def test_anyio_finds_the_loop_if_it_was_imported_before_the_bridge(monkeypatch, loop_kind):
    # This is what anyio's own import gave it, before trio-asyncio replaced the function.
    monkeypatch.setattr("anyio._backends._asyncio.get_running_loop", _asyncio.get_running_loop)
    service = Service()
    async with service.app.running(), client_of(service.server) as client:
        assert (await client.get("/blocking")).json() == "from a thread"
