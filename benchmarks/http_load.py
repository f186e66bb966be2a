"""A keep-alive HTTP/1.1 client that costs far less than the servers it loads."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager

import httptools

from .harness import REPLY_TIMEOUT, BenchmarkError

HOST = "127.0.0.1"
REQUEST = f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()


class Connection(asyncio.Protocol):
    """Has one request in flight at a time. Any reply but a 200 is a `BenchmarkError`.

    Attributes:
        latencies: The seconds that each request of the latest `send` took.
    """

    def __init__(self) -> None:
        self.latencies: list[float] = []
        self._sent_at = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._replies = 0

    async def send(self, tickets: Iterator[int]) -> None:
        """Make one request for each ticket that this connection gets to take."""
        self._done = asyncio.get_running_loop().create_future()
        self._tickets = tickets
        self.latencies = []
        self._send_next()
        while not self._done.done():
            replies = self._replies
            await asyncio.wait([self._done], timeout=REPLY_TIMEOUT)
            if self._replies == replies:
                self._fail(f"gave no reply for {REPLY_TIMEOUT:g} s")
        self._done.result()

    def close(self) -> None:
        self._done.cancel()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("closed a keep-alive connection")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(f"sent a malformed reply: {error}")

    def on_message_complete(self) -> None:
        self._replies += 1
        self.latencies.append(time.perf_counter() - self._sent_at)
        if (status := self._parser.get_status_code()) == 200:
            self._send_next()
        else:
            self._fail(f"replied with status {status}")

    def _send_next(self) -> None:
        if self._transport.is_closing():
            self._fail("closed a keep-alive connection")
        elif next(self._tickets, None) is None:
            self._done.set_result(None)
        else:
            self._sent_at = time.perf_counter()
            self._transport.write(REQUEST)

    def _fail(self, what: str) -> None:
        if not self._done.done():
            self._done.set_exception(BenchmarkError(f"the server {what}"))


@asynccontextmanager
async def connect(port: int, count: int) -> AsyncIterator[list[Connection]]:
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        connections = []
        for _ in range(count):
            _, connection = await loop.create_connection(Connection, HOST, port)
            stack.callback(connection.close)
            connections.append(connection)
        yield connections


async def send(connections: list[Connection], requests: int) -> None:
    """Share *requests* among *connections*, and wait for every reply."""
    tickets = iter(range(requests))
    await asyncio.gather(*(connection.send(tickets) for connection in connections))
