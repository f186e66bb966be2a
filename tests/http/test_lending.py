"""A bridge's loop serves HTTP/1 by itself, and the server's promises hold while it does."""

import asyncio
import contextlib
import os
import socket
import sys
import threading

import fastapi
import h2.events
import pytest
import trio
import trio.testing

from tests.http.clients import Http2, client_of, hang_up, read_to_end, read_until, request
from trioruntime import App, Status
from trioruntime.bridge import AsyncioBridge, _stalls, running_in_asyncio
from trioruntime.http import HttpServer
from trioruntime.http._lending import host

WEBSOCKET = (
    "Connection: upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
)
START = {"type": "http.response.start", "status": 200}


def get(path, *headers):
    return "\r\n".join([f"GET {path} HTTP/1.1", "Host: a", *headers, "", ""]).encode()


class Service:
    def __init__(self, health=True, **options):
        self.log, self.began, self.go = [], threading.Event(), threading.Event()
        api = fastapi.FastAPI(lifespan=self.lifespan)
        for name in "hello", "block", "block_later", "thread", "leave", "exit", "cancel", "large":
            api.add_api_route(f"/{name}", getattr(self, name))
        self.bridge = AsyncioBridge(loop="thread")
        self.server = HttpServer(api, port=0, bridge=self.bridge, health=health, **options)
        self.app = App(self.bridge, self.server, signals=False)

    @contextlib.asynccontextmanager
    async def running(self):
        async with self.app.running():
            try:
                yield self.server
            finally:
                self.go.set()

    @contextlib.asynccontextmanager
    async def lifespan(self, api):
        yield
        self.log.append("shut down")

    def wait(self):
        self.began.set()
        assert self.go.wait(30)
        self.log.append("waited")

    async def has_begun(self):
        assert await trio.to_thread.run_sync(self.began.wait, 30)

    async def lent_connection(self):
        stream = await request(self.server, "GET /hello")
        await read_until(stream, b'"hello"')
        return stream

    async def hello(self):
        return "hello"

    async def block(self):
        self.wait()

    async def block_later(self, tasks: fastapi.BackgroundTasks):
        tasks.add_task(self.block)
        return "later"

    async def thread(self):
        await asyncio.to_thread(self.wait)

    async def leave(self):
        self.task = asyncio.create_task(self.thread())

    async def exit(self):
        async def child():
            sys.exit(3)

        await asyncio.gather(child(), asyncio.Event().wait(), return_exceptions=True)

    async def cancel(self):
        raise asyncio.CancelledError

    async def large(self):
        return fastapi.Response(bytes(range(256)) * 80_000)


def ask_without_trio(stream, times, timeout):
    """Make requests on *stream*, and keep Trio's thread blocked all the while."""
    with socket.socket(fileno=os.dup(stream.socket.fileno())) as blocking:
        blocking.settimeout(timeout)
        for _ in range(times):
            blocking.sendall(get("/hello"))
            data = b""
            while b'"hello"' not in data:
                data += (more := blocking.recv(1000))
                assert more


async def test_requests_are_served_while_trio_is_blocked_and_are_observed_later(observations):
    service = Service(observers=[observations])
    async with service.running(), await service.lent_connection() as stream:
        ask_without_trio(stream, 20, timeout=30)
    routes = [each.route for each in observations if each.stage == "request"]
    assert routes == ["/hello"] * 21


async def test_the_observations_that_wait_for_trio_are_bounded(monkeypatch, observations):
    monkeypatch.setattr(host, "MAX_UNREPORTED", 3)
    service = Service(observers=[observations])
    async with service.running(), await service.lent_connection() as stream:
        with pytest.raises(TimeoutError):
            ask_without_trio(stream, 5, timeout=0.3)
        await read_until(stream, b'"hello"')


@pytest.mark.parametrize("root_path", ["", "/api"])
async def test_a_blocked_loop_holds_up_no_probe_even_on_a_lent_connection(root_path):
    service = Service(root_path=root_path)
    async with service.running() as server:
        lent = await service.lent_connection()
        blocker = await request(server, "GET /block_later")
        await service.has_begun()
        await read_until(blocker, b'"later"')
        new = await trio.open_tcp_stream("127.0.0.1", server.port)
        for stream in new, lent, blocker:
            await stream.send_all(get("/healthz"))
            assert (await read_until(stream, b"}}")).startswith(b"HTTP/1.1 200 ")
        assert service.log == []
        service.go.set()
        for stream in new, lent, blocker:
            await stream.send_all(get("/hello", "Connection: close"))
            assert (await read_to_end(stream)).endswith(b'"hello"')


@pytest.mark.parametrize("why", ["timeout", "drain"])
async def test_an_idle_connection_closes_while_the_loop_is_blocked(why):
    service = Service(keep_alive_timeout=0.5 if why == "timeout" else 75)
    async with service.running() as server:
        idle = await service.lent_connection()
        busy = await request(server, "GET /block", "Connection: close")
        await service.has_begun()
        if why == "drain":
            server.request_stop()
        assert await read_to_end(idle) == b""
        assert service.log == []
        service.go.set()
        assert (await read_to_end(busy)).startswith(b"HTTP/1.1 200 ")


async def test_the_timeout_counts_from_the_last_request_and_not_from_part_of_a_head(mock_clock):
    service = Service()
    async with service.running(), await service.lent_connection() as stream:
        for _ in range(3):
            await service.bridge.run(asyncio.sleep, 0)
            mock_clock.jump(50)
            await trio.testing.wait_all_tasks_blocked()
            await stream.send_all(get("/hello"))
            assert (await read_until(stream, b'"hello"')).startswith(b"HTTP/1.1 200 ")
        await service.bridge.run(asyncio.sleep, 0)
        mock_clock.jump(50)
        await stream.send_all(b"GET / HT")
        await service.bridge.run(asyncio.sleep, 0)
        mock_clock.jump(25)
        assert await read_to_end(stream) == b""


async def test_a_route_that_blocks_the_loop_is_named(monkeypatch):
    monkeypatch.setattr(_stalls, "STALL_SECONDS", 0)
    service = Service()
    async with service.running() as server, await request(server, "GET /block"):
        await service.has_begun()
        await service.bridge.check()
        with pytest.raises(RuntimeError, match=r"blocked .*, at .* in wait"):
            await service.bridge.check()


async def test_pipelined_requests_keep_their_order_between_the_loops():
    paths = ["/hello", "/healthz", "/hello", "/large", "/healthz", "/hello"]
    service = Service()
    async with service.running() as server:
        rest = b"".join(map(get, paths[1:])) + get("/", *WEBSOCKET)
        reply = await read_to_end(await request(server, "GET /hello", body=rest))
    responses = [each.partition(b"\r\n\r\n") for each in reply.split(b"HTTP/1.1 ")[1:]]
    assert [head[:3] for head, _, _ in responses] == [b"200"] * 6 + [b"403"]
    starts = [body[:7] for _, _, body in responses[:6]]
    assert starts == [b'"hello"', b'{"statu', b'"hello"', bytes(range(7)), b'{"statu', b'"hello"']
    assert responses[3][2] == bytes(range(256)) * 80_000


async def test_a_lent_connection_can_change_to_http2():
    service = Service()
    async with service.running(), await service.lent_connection() as stream:
        client = Http2(stream)
        assert await client.body(await client.ask("/hello")) == b'"hello"'
        assert not any(isinstance(each, h2.events.StreamReset) for each in client.events)


async def test_the_stop_waits_for_a_task_that_a_route_left_behind():
    service = Service()
    async with service.running() as server:
        await read_to_end(await request(server, "GET /leave", "Connection: close"))
        await service.has_begun()
        service.app.request_stop()
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert service.log == []
    assert service.log == ["waited", "shut down"]


async def test_a_cancelled_request_lasts_until_its_thread_ends(observations):
    service = Service(cancel_on_disconnect=True, observers=[observations])
    async with service.running() as server:
        stream = await request(server, "GET /thread")
        await service.has_begun()
        await hang_up(stream, "FIN")
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert server.statistics().active_jobs == 1
    assert service.log == ["waited", "shut down"]
    assert observations.total("request", "cancelled") == 1


@pytest.mark.parametrize(("path", "logged"), [("/exit", "SystemExit: 3"), ("/cancel", "cancelled")])
async def test_an_error_that_asyncio_treats_specially_fails_only_its_request(path, logged, caplog):
    service = Service()
    async with service.running() as server, client_of(server) as client:
        assert (await client.get(path)).status_code == 500
        assert (await client.get("/hello")).status_code == 200
        assert (await service.bridge.health()).status is Status.UP
    assert logged in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.12 added eager tasks")
async def test_an_app_may_make_its_tasks_eager():
    async def make_eager():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)

    service = Service()
    async with service.running() as server:
        await service.bridge.run(make_eager)
        rest = get("/hello") * 2000 + get("/hello", "Connection: close")
        reply = await read_to_end(await request(server, "GET /hello", body=rest))
    assert reply.count(b'"hello"') == 2002


def test_a_hosts_loop_serves_the_requests():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await fastapi.Response(str(id(asyncio.get_running_loop())))(scope, receive, send)

    async def main():
        bridge = AsyncioBridge()
        server = HttpServer(app, port=0, bridge=bridge)
        async with running_in_asyncio(App(bridge, server)), client_of(server) as client:
            assert (await client.get("/")).json() == id(asyncio.get_running_loop())

    asyncio.run(main())


async def test_a_connection_closes_if_its_app_sends_only_a_head_after_the_client_left():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            while (await receive())["type"] != "http.disconnect":
                pass
            await send(START)

    bridge = AsyncioBridge(loop="thread")
    server = HttpServer(app, port=0, bridge=bridge)
    async with App(bridge, server, signals=False).running():
        stream = await request(server, "GET /")
        await stream.send_eof()
        assert (await read_to_end(stream)).startswith(b"HTTP/1.1 200 ")


async def test_a_client_that_does_not_read_holds_up_no_send_after_the_stops_cancellation():
    log = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send(START)
            try:
                await send({"type": "http.response.body", "body": bytes(2**25), "more_body": True})
            except asyncio.CancelledError:
                async with asyncio.timeout(10):
                    await send({"type": "http.response.body", "body": b"bye"})
                log.append("sent")
                raise

    bridge = AsyncioBridge(loop="thread")
    server = HttpServer(app, port=0, bridge=bridge, shutdown_timeout=0.1)
    async with App(bridge, server, signals=False).running():
        stream = await request(server, "GET /")
        await read_until(stream, b"\r\n\r\n")
    await stream.aclose()
    assert log == ["sent"]


async def test_a_request_that_came_in_time_is_served_although_the_loop_was_blocked(mock_clock):
    service = Service(health=False)
    async with service.running() as server:
        streams = [await service.lent_connection() for _ in range(10)]
        async with await request(server, "GET /block"):
            await service.has_begun()
            for stream in streams:
                await stream.send_all(get("/hello", "Connection: close"))
            mock_clock.jump(76)
            await trio.testing.wait_all_tasks_blocked()
            service.go.set()
            for stream in streams:
                assert (await read_to_end(stream)).endswith(b'"hello"')


async def test_a_request_that_came_in_time_is_served_although_trio_was_blocked(mock_clock):
    server = HttpServer(fastapi.Response("hello"), port=0)
    async with server.running(), await request(server, "GET /") as stream:
        await read_until(stream, b"hello")
        await trio.testing.wait_all_tasks_blocked()
        os.write(stream.socket.fileno(), get("/", "Connection: close"))
        mock_clock.jump(76)
        assert (await read_to_end(stream)).endswith(b"hello")


async def test_a_failure_to_start_one_request_closes_only_its_connection():
    def fail_once(loop, coroutine, **options):
        loop.set_task_factory(None)
        coroutine.close()
        raise RuntimeError("as planned")

    async def send_together():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda loop, report: errors.append(report["exception"]))
        loop.set_task_factory(fail_once)
        for stream in streams:
            os.write(stream.socket.fileno(), get("/hello", "Connection: close"))

    service, errors = Service(), []
    async with service.running() as server, contextlib.AsyncExitStack() as stack:
        streams = []
        for _ in range(4):
            stream = await trio.open_tcp_stream("127.0.0.1", server.port)
            streams.append(await stack.enter_async_context(stream))
            await stream.send_all(get("/hello"))
            await read_until(stream, b'"hello"')
        await service.bridge.run(send_together)
        with trio.fail_after(10):
            replies = sorted([(await read_to_end(stream))[:12] for stream in streams])
    assert replies == [b""] + [b"HTTP/1.1 200"] * 3
    assert [str(error) for error in errors] == ["as planned"]
