"""Clients that can misbehave, and an app that records what becomes of its requests."""

import contextlib
import socket
import struct
from contextvars import ContextVar

import anyio
import h2.config
import h2.connection
import h2.events
import httpx
import sniffio
import trio
import trio.testing
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer, client_disconnected
from trioruntime.lowlevel import Notifier, call_in_trio

current_bridge = ContextVar("current_bridge")


class BridgedServer(HttpServer):
    """A server that holds a bridge of its own, on which its app runs."""

    def __init__(self, asgi_app=None, **options):
        self.bridge = AsyncioBridge()

        async def app(scope, receive, send):
            current_bridge.set(self.bridge)
            await asgi_app(scope, receive, send)

        if callable(asgi_app):
            super().__init__(app, **{"bridge": self.bridge, **options})
        else:
            super().__init__(asgi_app, **options)

    @contextlib.asynccontextmanager
    async def open(self):
        async with self.bridge.running(), super().open():
            yield


async def in_trio(async_fn, *args):
    """Await a function of Trio's, from an app on either loop."""
    if sniffio.current_async_library() == "trio":
        return await async_fn(*args)
    return await current_bridge.get().call_trio(async_fn, *args)


def client_of(server, **options):
    return httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=30, **options)


async def request(server, line="GET /", *headers, body=b""):
    stream = await trio.open_tcp_stream("127.0.0.1", server.port)
    head = "\r\n".join([f"{line} HTTP/1.1", "Host: test", *headers, "", ""])
    await stream.send_all(head.encode() + body)
    return stream


async def read_until(stream, end):
    data = b""
    while end not in data and (more := await stream.receive_some()):
        data += more
    return data


async def read_to_end(stream):
    async with stream:
        with contextlib.suppress(trio.BrokenResourceError):
            return b"".join([data async for data in stream])
    return b""


def count_tasks(task=None):
    """Count Trio's tasks but the lifespan's, which a bridge's thread starts in its own time."""
    task = task or trio.lowlevel.current_root_task()
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return ("LifespanProtocol" not in task.name) + sum(map(count_tasks, children))


async def wait_until(condition):
    """Wait for *condition*. Trio's tasks can all be blocked while a bridge's thread is not."""
    with trio.fail_after(30):
        while not condition():
            await trio.testing.wait_all_tasks_blocked(0.01)


async def hang_up(stream, how):
    if how == "RST":
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    await stream.aclose()


class Http2:
    def __init__(self, stream):
        self.stream = stream
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()
        self.events = []

    @classmethod
    async def connect(cls, server):
        return cls(await trio.open_tcp_stream("127.0.0.1", server.port))

    async def flush(self):
        await self.stream.send_all(self.h2.data_to_send())

    async def ask(self, path, method="GET", end_stream=True):
        stream_id = self.h2.get_next_available_stream_id()
        head = {":method": method, ":path": path, ":scheme": "http", ":authority": "test"}
        self.h2.send_headers(stream_id, list(head.items()), end_stream=end_stream)
        await self.flush()
        return stream_id

    async def wait_for(self, kind, stream_id=None):
        def matches(event):
            return isinstance(event, kind) and getattr(event, "stream_id", None) == stream_id

        while not any(map(matches, self.events)):
            data = await self.stream.receive_some()
            assert data, f"the connection closed before {kind.__name__}"
            self.events += self.h2.receive_data(data)

    async def status(self, stream_id):
        await self.wait_for(h2.events.ResponseReceived, stream_id)
        responses = (e for e in self.events if isinstance(e, h2.events.ResponseReceived))
        return next(dict(e.headers)[":status"] for e in responses if e.stream_id == stream_id)

    async def body(self, stream_id):
        await self.wait_for(h2.events.StreamEnded, stream_id)
        parts = (e for e in self.events if isinstance(e, h2.events.DataReceived))
        return b"".join(part.data for part in parts if part.stream_id == stream_id)


class Chunks:
    """Not a generator, because Starlette doesn't close one that it has abandoned."""

    def __aiter__(self):
        return self

    async def __anext__(self):
        return b"x" * 65_536


class Shop:
    def __init__(self):
        self.log = []
        self.go = trio.Event()
        self._changes = Notifier()
        self._token = None

    def note(self, what):
        self.log.append(what)
        if self._token is not None:
            call_in_trio(self._token, self._changes.notify)

    async def noted(self, what, times=1):
        self._token = trio.lowlevel.current_trio_token()
        with trio.fail_after(30):
            await self._changes.wait_until(lambda: self.log.count(what) >= times)

    def app(self, **options):
        names = ["slow", "upload", "endless", "background", "early", "crash", "torn"]
        routes = [Route(f"/{name}", getattr(self, name), methods=["GET", "POST"]) for name in names]
        return Starlette(routes=[Route("/", self.early), *routes], **options)

    async def slow(self, request):
        async def wait(name):
            try:
                self.note(f"{name} began")
                await in_trio(self.go.wait)
                self.note(f"{name} finished")
            except anyio.get_cancelled_exc_class():
                self.note(f"{name} {'abandoned' if client_disconnected() else 'shut down'}")
                raise

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait, "child")
            await wait("handler")
        return PlainTextResponse("slow done")

    async def upload(self, request):
        self.note("upload began")
        return PlainTextResponse(str(len(await request.body())))

    async def endless(self, request):
        self.note("stream began")
        return StreamingResponse(Chunks())

    async def background(self, request):
        async def later():
            await in_trio(self.go.wait)
            await anyio.lowlevel.checkpoint()
            self.note("background finished")

        return PlainTextResponse("accepted", background=BackgroundTask(later))

    async def early(self, request):
        return PlainTextResponse("hello")

    async def crash(self, request):
        raise RuntimeError("a bug")

    async def torn(self, request):
        async def chunks():
            yield b"half"
            raise RuntimeError("a bug")

        return StreamingResponse(chunks())
