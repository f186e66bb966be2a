"""Pings, close reasons and paths, on WebSockets over HTTP/1.1 and HTTP/2."""

import contextlib

import h2.events
import pytest
import trio
import trio.testing
import wsproto
from wsproto.events import BytesMessage, CloseConnection, Ping, TextMessage

from tests.http.clients import Http2, read_until, request
from trioruntime.http import HttpServer
from trioruntime.http._asgi import reply

HANDSHAKE = (
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
)


@pytest.fixture
def clock():
    """Virtual time that passes only when a test says so, since the sockets are real."""
    return trio.testing.MockClock()


async def settle():
    await trio.testing.wait_all_tasks_blocked(0.02)


async def pass_time(clock, seconds):
    for _ in range(seconds // 5):
        await settle()
        clock.jump(5)
    await settle()


class Api:
    """Accepts a WebSocket, and records what it receives once `reads` is set."""

    def __init__(self):
        self.events = []
        self.reads = trio.Event()
        self.ended = trio.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "websocket":
            return
        self.scope = scope
        await receive()
        await send({"type": "websocket.accept"})
        await self.reads.wait()
        while not self.ended.is_set():
            self.events.append(await receive())
            if self.events[-1]["type"] == "websocket.disconnect":
                self.ended.set()


class Peer:
    """A client that reads all the time, and answers pings while `answers` is true."""

    def __init__(self, stream, http2):
        self.answers = True
        self.pings = 0
        self.dropped = False
        self._stream, self._http2 = stream, http2
        self._frames = wsproto.Connection(wsproto.ConnectionType.CLIENT)
        self._unsent = b""
        self._lock = trio.Lock()

    async def send(self, event):
        self._unsent += self._frames.send(event)
        await self._flush()

    async def _flush(self):
        async with self._lock:
            if self._http2 is None:
                data, self._unsent = self._unsent, b""
            else:
                h2 = self._http2.h2
                while self._unsent and (room := min(h2.local_flow_control_window(1), 16_384)):
                    h2.send_data(1, self._unsent[:room])
                    self._unsent = self._unsent[room:]
                data = h2.data_to_send()
            await self._stream.send_all(data)

    async def read(self):
        async for data in self._stream:
            if self._http2 is not None:
                events = self._http2.h2.receive_data(data)
                if any(isinstance(event, h2.events.StreamReset) for event in events):
                    break
                data = b"".join(getattr(event, "data", b"") for event in events)
            self._frames.receive_data(data)
            for event in self._frames.events():
                if isinstance(event, Ping):
                    self.pings += 1
                    if self.answers:
                        self._unsent += self._frames.send(event.response())
            await self._flush()
        self.dropped = True


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
def connected(request):
    return contextlib.asynccontextmanager(
        lambda api, **options: serve_one_peer(request.param, api, **options)
    )


async def serve_one_peer(version, api, path="/", **options):
    async with HttpServer(api, port=0, keep_alive_timeout=1000, **options).running() as server:
        if version == "HTTP/2":
            client = await Http2.connect(server)
            head = {":method": "CONNECT", ":protocol": "websocket", ":scheme": "http"}
            head |= {":path": path, ":authority": "test", "sec-websocket-version": "13"}
            client.h2.send_headers(1, list(head.items()))
            await client.flush()
            await client.wait_for(h2.events.ResponseReceived, 1)
            stream = client.stream
        else:
            client, stream = None, await request(server, f"GET {path}", *HANDSHAKE)
            assert b" 101 " in await read_until(stream, b"\r\n\r\n")
        async with stream, trio.open_nursery() as nursery:
            peer = Peer(stream, client)
            nursery.start_soon(peer.read)
            try:
                yield peer
            finally:
                api.reads.set()
            nursery.cancel_scope.cancel()


@pytest.fixture
def api():
    api = Api()
    api.reads.set()
    return api


async def test_a_peer_stays_while_it_answers_and_is_dropped_when_it_stops(connected, api, clock):
    async with connected(api) as peer:
        await pass_time(clock, 60)
        assert (peer.pings, api.events) == (3, [])
        peer.answers = False
        await pass_time(clock, 35)
        assert (peer.pings, api.events) == (4, [])
        await pass_time(clock, 10)
        assert api.events == [{"type": "websocket.disconnect", "code": 1006}]
        assert peer.dropped


async def test_pings_can_be_turned_off(connected, api, clock):
    async with connected(api, ws_ping_interval=None) as peer:
        await pass_time(clock, 60)
        assert (peer.pings, api.events) == (0, [])


async def test_a_peer_is_not_dropped_for_a_pong_that_the_server_has_not_read(connected, clock):
    api = Api()
    async with connected(api, ws_ping_interval=5) as peer:
        # On HTTP/1.1 these fill the app's buffer. On HTTP/2 they use up the stream's window.
        for _ in range(5):
            await peer.send(BytesMessage(bytes(70_000)))
        await pass_time(clock, 30)
        api.reads.set()
        await pass_time(clock, 15)
        assert [event["type"] for event in api.events] == ["websocket.receive"] * 5


async def test_a_peer_that_is_sending_need_not_answer(connected, api, clock):
    async with connected(api, ws_ping_interval=10) as peer:
        peer.answers = False
        for _ in range(8):
            await peer.send(TextMessage("a", message_finished=False))
            await pass_time(clock, 5)
        assert (peer.pings, api.events) == (4, [])


@pytest.mark.parametrize("reason", ["logged out", ""])
async def test_the_app_gets_the_code_and_the_reason_of_a_close(connected, api, clock, reason):
    # The clock stands still, so this also shows that the stop does not wait for the next ping.
    async with connected(api) as peer:
        await peer.send(CloseConnection(4001, reason))
        await api.ended.wait()
    assert api.events == [{"type": "websocket.disconnect", "code": 4001, "reason": reason}]


async def test_a_websockets_path_may_have_a_stray_percent_sign(connected, api):
    async with connected(api, path="/p/50%off%20x%?a=5%"):
        seen = [api.scope[key] for key in ("path", "raw_path", "query_string")]
    assert seen == ["/p/50%off x%", b"/p/50%off%20x%", b"a=5%"]


@pytest.mark.parametrize(
    ("target", "status", "body"),
    [("/p/50%off%20x?a=5%", "200", b'["/p/50%off x", "/p/50%off%20x"]'), ("/%ff", "400", b"")],
)
async def test_an_http2_path_may_have_a_stray_percent_sign(target, status, body):
    async def api(scope, receive, send):
        if scope["type"] == "http":
            await reply(send, 200, [scope["path"], scope["raw_path"].decode()])

    async with HttpServer(api, port=0).running() as server:
        client = await Http2.connect(server)
        async with client.stream:
            assert await client.body(await client.ask(target)) == body
    [response] = [each for each in client.events if isinstance(each, h2.events.ResponseReceived)]
    assert dict(response.headers)[":status"] == status


@pytest.mark.parametrize(
    "headers", [(*HANDSHAKE, "Upgrade: h2c"), ("Upgrade: h2c", *HANDSHAKE)], ids=["last", "first"]
)
async def test_a_handshake_cannot_turn_the_connection_into_http2(api, headers):
    async with (
        HttpServer(api, port=0).running() as server,
        await request(server, "GET /", *headers, "HTTP2-Settings: AAMAAABk") as stream,
    ):
        head = await read_until(stream, b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 ")
    assert b"h2c" not in head
