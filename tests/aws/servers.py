"""Small loopback servers that answer as a test tells them to."""

import json
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import h11
import pytest
import trio

from trioruntime.aws import AwsError

GONE = (trio.BrokenResourceError, trio.ClosedResourceError, h11.RemoteProtocolError)


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes
    stream: trio.abc.Stream = field(repr=False)

    @property
    def scope(self) -> list[str]:
        """The access key, date, region and service that it was signed with."""
        return self.headers["authorization"].split("Credential=")[1].split("/")[:4]

    @property
    def access_key(self) -> str:
        return self.scope[0]


# Bytes to send, or a function that returns them. If it returns None, the server hangs up.
Answer = bytes | Callable[[Request], Awaitable[bytes | None]]


def reply(body=b"{}", status=200, headers=None) -> bytes:
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Length": len(body), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Reason\r\n{lines}\r\n".encode() + body


def refusal(code, status=400, message="No.", headers=None) -> bytes:
    return reply({"__type": f"com.amazonaws.sqs#{code}", "message": message}, status, headers)


async def silence(request):
    """Never answer, but notice when the client leaves."""
    await request.stream.receive_some()


async def hang_up(request):
    return None


def then_hang_up(data: bytes) -> Answer:
    async def answer(request):
        await request.stream.send_all(data)

    return answer


async def failure_of(aws, service="sqs", operation="ListQueues", **params) -> AwsError:
    with pytest.raises(AwsError) as caught:
        await aws.call(service, operation, **params)
    return caught.value


class Server:
    """Gives its `answers` in order, and then repeats the last one."""

    def __init__(self, tls: ssl.SSLContext | None = None):
        self.answers: list[Answer] = [reply()]
        self.requests: list[Request] = []
        self.accepted = 0
        self.connections: set[trio.SocketStream] = set()
        self._tls = tls
        self._changed = trio.Event()

    async def start(self, nursery):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.port = listeners[0].socket.getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        await nursery.start(trio.serve_listeners, self._serve, listeners)
        return self

    def will(self, *answers: Answer):
        self.answers = list(answers)

    async def until(self, condition):
        while not condition():
            await self._changed.wait()

    async def until_requests(self, count):
        await self.until(lambda: len(self.requests) >= count)

    async def until_all_closed(self):
        await self.until(lambda: not self.connections)

    async def close_connections(self):
        for connection in list(self.connections):
            await connection.aclose()
        await self.until_all_closed()

    def _notify(self):
        self._changed.set()
        self._changed = trio.Event()

    async def _serve(self, tcp):
        self.accepted += 1
        self.connections.add(tcp)
        stream = trio.SSLStream(tcp, self._tls, server_side=True) if self._tls else tcp
        try:
            with suppress(*GONE):
                await self._converse(stream)
        finally:
            self.connections.discard(tcp)
            self._notify()

    async def _converse(self, stream):
        while request := await _read_request(stream):
            self.requests.append(request)
            self._notify()
            answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
            data = answer if isinstance(answer, bytes) else await answer(request)
            if data is None:
                return
            await stream.send_all(data)


async def _read_request(stream) -> Request | None:
    parser, body = h11.Connection(h11.SERVER), bytearray()
    while True:
        match event := parser.next_event():
            case h11.NEED_DATA:
                parser.receive_data(await stream.receive_some())
            case h11.Request():
                head = event
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                headers = {name.decode(): value.decode() for name, value in head.headers}
                method, target = head.method.decode(), head.target.decode()
                return Request(method, target, headers, bytes(body), stream)
            case _:
                return None


def tunnel_to(server: Server) -> Answer:
    """Answer a CONNECT as a proxy does, but only ever with a tunnel to *server*."""

    async def copy(source, sink, scope):
        with suppress(*GONE):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def answer(request):
        async with await trio.open_tcp_stream("127.0.0.1", server.port) as upstream:
            await request.stream.send_all(b"HTTP/1.1 200 Connected\r\n\r\n")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(copy, request.stream, upstream, nursery.cancel_scope)
                nursery.start_soon(copy, upstream, request.stream, nursery.cancel_scope)

    return answer
