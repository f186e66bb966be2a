from contextlib import suppress

import pytest
import trio

from trioruntime._messaging.pointer import Pointer
from trioruntime._messaging.transfer import PayloadRefused, fetch
from trioruntime.aws import AwsClient
from trioruntime.s3 import S3Payloads


async def test_an_object_of_unstated_length_is_refused_as_it_arrives(nursery):
    async def send_without_end(stream):
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
            await stream.send_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            while True:
                await stream.send_all(b"1000\r\n" + b"x" * 0x1000 + b"\r\n")

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, send_without_end, listeners)
    port = listeners[0].socket.getsockname()[1]
    async with AwsClient(endpoint_url=f"http://127.0.0.1:{port}") as aws:
        with pytest.raises(PayloadRefused, match="over max_bytes, which is 100,000"):
            await fetch(aws, S3Payloads("payloads", max_bytes=100_000), Pointer("payloads", "key"))
