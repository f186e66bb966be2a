"""The least CPU that an ASGI server on Trio could spend on `http_load`'s requests.

One task reads every socket, so that none is registered anew for each request. Each connection has
a task that calls the app, and a response takes one write. There is no request body, pipelining,
backpressure, timeout, check of the app's messages, Date header or handling of errors.
"""

import selectors
import socket
from typing import Any

import httptools
import trio
from trio.lowlevel import Abort, current_task, reschedule, wait_readable, wait_task_rescheduled

from .. import meter

SCOPE = {
    "type": "http",
    "asgi": {"version": "3.0", "spec_version": "2.3"},
    "http_version": "1.1",
    "scheme": "http",
    "root_path": "",
}


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.parser = httptools.HttpRequestParser(self)

    async def serve(self, app: Any, selector: selectors.BaseSelector) -> None:
        self.task = current_task()
        selector.register(self.sock, selectors.EVENT_READ, self)
        while True:
            self.headers: list[tuple[bytes, bytes]] = []
            await wait_task_rescheduled(lambda _: Abort.SUCCEEDED)
            path, _, query = self.url.partition(b"?")
            scope = {
                **SCOPE,
                "method": self.parser.get_method().decode(),
                "path": path.decode(),
                "query_string": query,
                "headers": self.headers,
            }
            await app(scope, self.receive, self.send)

    def on_url(self, url: bytes) -> None:
        self.url = url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_message_complete(self) -> None:
        reschedule(self.task)

    async def receive(self) -> dict[str, str]:
        return {"type": "http.request"}

    async def send(self, message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            lines = b"".join([b"%b: %b\r\n" % header for header in message["headers"]])
            self.head = b"HTTP/1.1 %d \r\n%b\r\n" % (message["status"], lines)
        else:
            self.sock.sendall(self.head + message["body"])


async def serve(app: Any, host: str) -> None:
    with socket.create_server((host, 0)) as listener, selectors.DefaultSelector() as selector:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it.
        selector.register(listener, selectors.EVENT_READ)
        meter.ready(port=str(listener.getsockname()[1]))
        async with trio.open_nursery() as nursery:
            while True:
                await wait_readable(selector)
                for key, _ in selector.select(0):
                    if key.data is None:
                        nursery.start_soon(Connection(listener.accept()[0]).serve, app, selector)
                        continue
                    try:
                        data = key.data.sock.recv(4096)
                    except ConnectionResetError:
                        data = b""
                    if data:
                        key.data.parser.feed_data(data)
                    else:
                        selector.unregister(key.fileobj)
