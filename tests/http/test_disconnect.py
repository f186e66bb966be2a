import asyncio
import os
import random
import socket

import pytest
import trio
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from trio.testing import wait_all_tasks_blocked

from tests.http.clients import (
    Http2,
    client_of,
    count_tasks,
    hang_up,
    read_to_end,
    read_until,
    request,
    wait_until,
)
from trioruntime.http import CancelOnDisconnect, HttpServer, client_disconnected

pytestmark = pytest.mark.usefixtures("driver")


async def pass_on(request, call_next):
    return await call_next(request)


BASE = Middleware(BaseHTTPMiddleware, dispatch=pass_on)
CANCEL = Middleware(CancelOnDisconnect)


@pytest.fixture(params=["option", "both", "inside", "outside"])
def server(request, shop):
    middleware = {"both": [CANCEL], "inside": [BASE, CANCEL], "outside": [CANCEL, BASE]}
    app = shop.app(middleware=middleware.get(request.param))
    return HttpServer(app, port=0, cancel_on_disconnect=request.param in ("option", "both"))


@pytest.mark.parametrize("how", ["FIN", "RST"])
async def test_a_disconnect_cancels_that_request_and_nothing_else(shop, server, how, caplog):
    async with server.running():
        leaving = await request(server, "GET /slow")
        staying = await request(server, "GET /slow", "Connection: close")
        await shop.noted("child began", 2)
        await hang_up(leaving, how)
        await shop.noted("handler abandoned")
        await shop.noted("child abandoned")
        shop.go.set()
        assert (await read_to_end(staying)).endswith(b"slow done")
    assert shop.log.count("handler finished") == 1
    assert caplog.text == ""


async def test_an_http2_reset_cancels_only_its_stream(shop, server, caplog):
    async with server.running():
        client = await Http2.connect(server)
        leaving = await client.ask("/slow")
        staying = await client.ask("/slow")
        await shop.noted("child began", 2)
        client.h2.reset_stream(leaving)
        await client.flush()
        await shop.noted("handler abandoned")
        shop.go.set()
        assert await client.body(staying) == b"slow done"
        await client.stream.aclose()
    assert caplog.text == ""


async def test_a_chunked_upload_arrives_whole(server):
    async def chunks():
        for _ in range(500):
            yield b"x" * 10_001

    async with server.running(), client_of(server) as client:
        assert (await client.post("/upload", content=chunks())).text == "5000500"


async def test_a_background_task_survives_the_clients_close(shop, server):
    async with server.running():
        stream = await request(server, "GET /background")
        await read_until(stream, b"accepted")
        await stream.send_eof()
        await wait_all_tasks_blocked(0.01)
        shop.go.set()
        await shop.noted("background finished")
        await stream.aclose()


async def test_an_unread_upload_is_buffered_only_so_far(shop, server):
    async with server.running():
        stream = await request(server, "POST /slow", "Content-Length: 100000000")
        sent = 0
        await shop.noted("handler began")
        with trio.move_on_after(0.3):
            while sent < 10**8:
                sent += await stream.socket.send(bytes(65_536))
        assert sent < 30_000_000  # The kernel's buffers hold several megabytes.
        shop.go.set()
        assert b"slow done" in await read_until(stream, b"slow done")
        await stream.aclose()


@pytest.mark.parametrize("how", ["FIN", "RST"])
async def test_by_default_a_request_goes_on_and_nothing_is_logged(shop, how, caplog):
    async with HttpServer(shop.app(), port=0).running() as server:
        slow = await request(server, "GET /slow")
        upload = await request(server, "POST /upload", "Content-Length: 9", body=b"half")
        await shop.noted("child began")
        await shop.noted("upload began")
        for stream in slow, upload:
            await hang_up(stream, how)
        await wait_all_tasks_blocked(0.01)
        shop.go.set()
        await shop.noted("handler finished")
    assert caplog.text == ""


async def test_it_can_go_around_a_single_route(shop):
    routes = [Route("/cancels", shop.slow, middleware=[CANCEL]), Route("/goes-on", shop.slow)]
    async with HttpServer(Starlette(routes=routes), port=0).running() as server:
        streams = [await request(server, f"GET {route.path}") for route in reversed(routes)]
        await shop.noted("child began", 2)
        for stream in streams:
            await hang_up(stream, "FIN")
        await shop.noted("handler abandoned")
        shop.go.set()
        await shop.noted("handler finished")


@pytest.mark.slow
@pytest.mark.parametrize("cancel", [False, True])
async def test_a_thousand_abandoned_requests_leave_nothing_behind(shop, cancel, driver, caplog):
    chance = random.Random(4)
    room = trio.Semaphore(50)

    async def abandon(path, http2, steps, how):
        async with room:
            if http2:
                stream = (client := await Http2.connect(server)).stream
                await client.ask(path, "POST", end_stream=steps % 2)
            else:
                rest = b"1234" + b"GET / HTTP/1.1\r\nHost: test\r\n\r\n" * (steps % 3 - 1)
                stream = await request(
                    server, f"POST {path}", "Content-Length: 4", body=rest[steps % 2 :]
                )
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            await hang_up(stream, how)

    def held():
        return count_tasks(), len(os.listdir("/dev/fd"))

    paths = ["/slow", "/upload", "/endless", "/background", "/early"]
    async with HttpServer(shop.app(), port=0, cancel_on_disconnect=cancel).running() as server:
        await wait_all_tasks_blocked()
        tasks, descriptors = held()
        async with trio.open_nursery() as nursery:
            for _ in range(1000):
                plan = chance.choice(paths), chance.random() < 0.3, chance.randrange(12)
                nursery.start_soon(abandon, *plan, chance.choice(["FIN", "RST"]))
        shop.go.set()
        await wait_all_tasks_blocked(0.2)
        await wait_until(lambda: held()[0] == tasks and held()[1] <= descriptors)
    # A bridge's thread may find that a client has gone before it has begun the request.
    assert shop.log.count("handler began") > (100 if driver == "trio" else 10)
    assert caplog.text == ""


def test_the_middleware_works_under_uvicorn_on_asyncio(caplog):
    async def slow(request):
        log.put_nowait(len(await request.body()))
        try:
            await asyncio.Event().wait()
        finally:
            log.put_nowait(client_disconnected())

    async def background(request):
        async def later():
            await closed.wait()
            log.put_nowait("background finished")

        return PlainTextResponse("accepted", background=BackgroundTask(later))

    async def main(listener):
        routes = [Route("/slow", slow, methods=["POST"]), Route("/background", background)]
        app = CancelOnDisconnect(Starlette(routes=routes))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        _, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"POST /slow HTTP/1.1\r\nHost: a\r\nContent-Length: 3000000\r\n\r\n")
        writer.write(bytes(3_000_000))
        assert await log.get() == 3_000_000
        writer.close()
        assert await log.get() is True
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET /background HTTP/1.1\r\nHost: a\r\n\r\n")
        await reader.readuntil(b"accepted")
        writer.write_eof()
        await reader.read()
        writer.close()
        closed.set()
        assert await log.get() == "background finished"
        server.should_exit = True
        await serving

    log = asyncio.Queue()
    closed = asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))
    assert caplog.text == ""


@pytest.mark.parametrize("how", ["FIN", "RST"])
async def test_a_later_request_of_a_connection_is_cancelled_too(shop, server, how, caplog):
    async with server.running():
        stream = await request(server)
        await read_until(stream, b"hello")
        await stream.send_all(b"GET /slow HTTP/1.1\r\nHost: test\r\n\r\n")
        await shop.noted("child began")
        await wait_all_tasks_blocked()
        await hang_up(stream, how)
        await shop.noted("handler abandoned")
    assert caplog.text == ""


async def test_a_cancelled_request_gives_a_half_closed_client_a_499(shop):
    async with HttpServer(shop.app(), port=0, cancel_on_disconnect=True).running() as server:
        stream = await request(server)
        await read_until(stream, b"hello")
        await stream.send_all(b"GET /slow HTTP/1.1\r\nHost: test\r\n\r\n")
        await shop.noted("child began")
        await stream.send_eof()
        assert (await read_to_end(stream)).startswith(b"HTTP/1.1 499 ")
