"""The least CPU that a consumer on Trio could spend: receive a batch, decode it, delete it.

It signs nothing, retries nothing and starts no task for a message, so it is no use against SQS.
Its deletes do not overlap its receives, so under latency its throughput is no ceiling.
"""

import os
import ssl
from typing import Any, Self
from urllib.parse import urlsplit

import httptools
import msgspec
import trio

from .. import meter
from ..workload import QUEUE, WAIT_TIME, Order, Workload

REQUEST = (
    b"POST / HTTP/1.1\r\n"
    b"Host: 127.0.0.1\r\n"
    b"Content-Type: application/x-amz-json-1.0\r\n"
    b"X-Amz-Target: AmazonSQS.%b\r\n"
    b"Content-Length: %d\r\n"
    b"\r\n%b"
)


class Message(msgspec.Struct, rename="pascal"):
    receipt_handle: str
    body: str


class Received(msgspec.Struct, rename="pascal"):
    messages: list[Message] = msgspec.field(default_factory=list)


decode_received = msgspec.json.Decoder(Received).decode
decode_order = msgspec.json.Decoder(Order).decode


class Connection:
    def __init__(self, stream: trio.abc.Stream) -> None:
        self.stream = stream
        self.parser = httptools.HttpResponseParser(self)

    @classmethod
    async def open(cls, tls: ssl.SSLContext | None) -> Self:
        url = urlsplit(os.environ["AWS_ENDPOINT_URL"])
        assert url.hostname and url.port
        stream = await trio.open_tcp_stream(url.hostname, url.port)
        return cls(trio.SSLStream(stream, tls, server_hostname=url.hostname) if tls else stream)

    @staticmethod
    def encode(operation: bytes, body: bytes) -> bytes:
        return REQUEST % (operation, len(body), body)

    async def call(self, operation: bytes, **request: Any) -> bytearray:
        await self.send(operation, **request)
        return await self.receive()

    async def send(self, operation: bytes, **request: Any) -> None:
        await self.stream.send_all(self.encode(operation, msgspec.json.encode(request)))

    async def receive(self) -> bytearray:
        self.reply, self.complete = bytearray(), False
        while not self.complete:
            if not (data := await self.stream.receive_some()):
                raise ConnectionError("The server hung up")
            self.parser.feed_data(data)
        return self.reply

    def on_body(self, body: bytes) -> None:
        self.reply += body

    def on_message_complete(self) -> None:
        self.complete = True


async def lane(tls: ssl.SSLContext | None, url: str, size: int, handler_time: float) -> None:
    sqs = await Connection.open(tls)
    while True:
        reply = await sqs.call(
            b"ReceiveMessage", QueueUrl=url, MaxNumberOfMessages=size, WaitTimeSeconds=WAIT_TIME
        )
        entries = []
        for n, message in enumerate(decode_received(reply).messages):
            decode_order(message.body)
            entries.append({"Id": str(n), "ReceiptHandle": message.receipt_handle})
        if entries:
            if handler_time:
                await trio.sleep(handler_time)
            await sqs.call(b"DeleteMessageBatch", QueueUrl=url, Entries=entries)


async def main(workload: Workload) -> None:
    tls = ssl.create_default_context(cafile=os.environ["AWS_CA_BUNDLE"]) if workload.tls else None
    sqs = await Connection.open(tls)
    url = msgspec.json.decode(await sqs.call(b"GetQueueUrl", QueueName=QUEUE))["QueueUrl"]
    meter.ready()
    async with trio.open_nursery() as nursery:
        for size in workload.lanes():
            nursery.start_soon(lane, tls, url, size, workload.handler_time)


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line())
