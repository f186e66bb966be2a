"""An SQS server that costs far less than its clients, so that it is never what gets measured.

Its replies have the size and shape of SQS's, and that is as far as the likeness goes. Every name
means the same standard queue, signatures and limits go unchecked, message attributes are dropped,
and a received message comes back only if it is released with a visibility of zero.

Beside SQS's operations it answers some of its own, such as `Control.Load`; see `control.py`.
The same port serves the CloudWatch Logs of `log_sink.py`, and the SNS of `topic.py`.
"""

import argparse
import asyncio
import base64
import hashlib
import itertools
import os
import socket
import ssl
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

import httptools
import msgspec
import trustme

from . import meter
from .log_sink import LOG_OPERATIONS, LogSink, Unavailable
from .topic import answer_sns
from .workload import order_body

Json = dict[str, Any]
Reply = Json | asyncio.Future[Json]

HOST = "127.0.0.1"
ACCOUNT = "123456789012"
DISTINCT_BODIES = 100
MAX_HOLD_TIMES = 100_000
HANDLE_PADDING = base64.b64encode(os.urandom(291)).decode()
RESPONSE = (
    b"HTTP/1.1 %d %b\r\n"
    b"x-amzn-RequestId: 5f0c7c1e-8a5b-5d47-9c3e-2b6f1d0a4e98\r\n"
    b"Date: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
    b"Content-Type: application/x-amz-json-1.0\r\n"
    b"Content-Length: %d\r\n"
    b"Connection: keep-alive\r\n"
    b"\r\n%b"
)


class Refused(Exception):
    """The request is at fault. The argument is SQS's error code."""


class Body:
    """A message body, encoded and hashed once however often it is delivered."""

    def __init__(self, text: str) -> None:
        self.json = msgspec.Raw(msgspec.json.encode(text))
        self.md5 = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


class Message:
    def __init__(self, body: Body) -> None:
        self.id = str(uuid.uuid4())
        self.body = body
        self.sent_at = str(time.time_ns() // 1_000_000)
        self.receives = 0
        self.delivered_at = 0.0

    def deliver(self, handle: str, wanted: list[str]) -> Json:
        self.receives += 1
        self.delivered_at = time.perf_counter()
        delivery: Json = {
            "MessageId": self.id,
            "ReceiptHandle": handle,
            "MD5OfBody": self.body.md5,
            "Body": self.body.json,
        }
        if wanted:
            attributes = {
                "SenderId": ACCOUNT,
                "SentTimestamp": self.sent_at,
                "ApproximateReceiveCount": str(self.receives),
                "ApproximateFirstReceiveTimestamp": self.sent_at,
            }
            delivery["Attributes"] = pick(attributes, wanted)
        return delivery


class Queue:
    """The state behind the operations. Each takes a request and returns the reply."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.requests: Counter[str] = Counter()
        self.visible: deque[Message] = deque()
        self.in_flight: dict[str, Message] = {}
        self.polls: deque[tuple[Json, asyncio.Future[Json]]] = deque()
        self.waits: dict[asyncio.Future[Json], tuple[float, int]] = {}  # Start and length.
        self.watchers: list[asyncio.Future[Json]] = []
        self.hold_times: deque[float] = deque(maxlen=MAX_HOLD_TIMES)
        self.serials = itertools.count()
        self.added = self.deleted = 0
        self.loaded_at = self.last_deleted_at = 0.0

    def get_url(self, request: Json) -> Json:
        return {"QueueUrl": f"{self.url}/{ACCOUNT}/{request['QueueName']}"}

    def get_attributes(self, request: Json) -> Json:
        name = request["QueueUrl"].rpartition("/")[2]
        attributes = {
            "QueueArn": f"arn:aws:sqs:us-east-1:{ACCOUNT}:{name}",
            "ApproximateNumberOfMessages": str(len(self.visible)),
            "ApproximateNumberOfMessagesNotVisible": str(len(self.in_flight)),
            "DelaySeconds": "0",
            "MaximumMessageSize": "1048576",
            "MessageRetentionPeriod": "345600",
            "ReceiveMessageWaitTimeSeconds": "0",
            "VisibilityTimeout": "30",
        }
        return {"Attributes": pick(attributes, request.get("AttributeNames", []))}

    def send(self, request: Json) -> Json:
        message = Message(Body(request["MessageBody"]))
        self.added += 1
        self._offer(message)
        return {"MessageId": message.id, "MD5OfMessageBody": message.body.md5}

    def publish(self, request: bytes) -> bytes:
        """Answer a request to SNS. Its messages are counted and dropped."""
        operation, published, reply = answer_sns(request)
        self.requests[operation] += 1
        self.added += published
        return reply

    def receive(self, request: Json) -> Reply:
        if self.visible or not request.get("WaitTimeSeconds"):
            return self._take(request)
        reply = reply_within(request["WaitTimeSeconds"], otherwise=dict)
        self.polls.append((request, reply))
        self.waits[reply] = (time.monotonic(), request["WaitTimeSeconds"])
        reply.add_done_callback(self.waits.pop)
        return reply

    def delete(self, request: Json) -> Json:
        if message := self.in_flight.pop(request["ReceiptHandle"], None):
            self.deleted += 1
            self.last_deleted_at = time.perf_counter()
            self.hold_times.append(self.last_deleted_at - message.delivered_at)
        while self.deleted == self.added and self.watchers:
            settle(self.watchers.pop(), self._counts)
        return {}

    def change_visibility(self, request: Json) -> Json:
        if request["ReceiptHandle"] not in self.in_flight:
            raise Refused("MessageNotInflight")
        if request.get("VisibilityTimeout") == 0:
            self._offer(self.in_flight.pop(request["ReceiptHandle"]))
        return {}

    def load(self, request: Json) -> Json:
        bodies = [Body(order_body(n, request["BodySize"])) for n in range(DISTINCT_BODIES)]
        messages = [Message(bodies[n % len(bodies)]) for n in range(request["Messages"])]
        self.added += len(messages)
        self._offer(*messages)
        self.loaded_at = self.last_deleted_at = time.perf_counter()
        return {}

    def send_stamped(self, request: Json) -> Json:
        return self.send({"MessageBody": order_body(time.monotonic_ns(), request["BodySize"])})

    def requests_spent(self, request: Json) -> Json:
        now = time.monotonic()
        unspent = sum(1 - (now - start) / length for start, length in self.waits.values())
        return {"requests": self.requests.total() - unspent, "at": now}

    def hold_time(self, request: Json) -> Json:
        times = sorted(self.hold_times)
        return {"p99": times[len(times) * 99 // 100]}

    def counts(self, request: Json) -> Reply:
        if self.deleted == self.added:
            return self._counts()
        self.watchers.append(reply_within(request["WaitTimeSeconds"], otherwise=self._counts))
        return self.watchers[-1]

    def _counts(self) -> Json:
        return {
            "requests": dict(self.requests),
            "added": self.added,
            "deleted": self.deleted,
            "seconds": self.last_deleted_at - self.loaded_at,
        }

    def _offer(self, *messages: Message) -> None:
        self.visible.extend(messages)
        # Later, so that a waiting poll gets the whole of a batch rather than its first entry.
        if self.polls:
            asyncio.get_running_loop().call_soon(self._answer_polls)

    def _answer_polls(self) -> None:
        while self.visible and self.polls:
            request, reply = self.polls.popleft()
            if not reply.done():
                reply.set_result(self._take(request))

    def _take(self, request: Json) -> Json:
        wanted = request.get("MessageSystemAttributeNames", []) + request.get("AttributeNames", [])
        deliveries = []
        for _ in range(min(request.get("MaxNumberOfMessages", 1), len(self.visible))):
            handle = f"AQEB{next(self.serials):08x}{HANDLE_PADDING}"
            message = self.in_flight[handle] = self.visible.popleft()
            deliveries.append(message.deliver(handle, wanted))
        return {"Messages": deliveries} if deliveries else {}


def pick(attributes: Json, wanted: list[str]) -> Json:
    if "All" in wanted:
        return attributes
    return {name: attributes[name] for name in wanted if name in attributes}


def reply_within(seconds: float, *, otherwise: Callable[[], Json]) -> asyncio.Future[Json]:
    loop = asyncio.get_running_loop()
    reply = loop.create_future()
    loop.call_later(seconds, settle, reply, otherwise)
    return reply


def settle(reply: asyncio.Future[Json], result: Callable[[], Json]) -> None:
    if not reply.done():
        reply.set_result(result())


def batched(operation: Callable[[Queue, Json], Json]) -> Callable[[Queue, Json], Json]:
    def for_each_entry(queue: Queue, request: Json) -> Json:
        successful, failed = [], []
        for entry in request["Entries"]:
            try:
                successful.append({"Id": entry["Id"], **operation(queue, entry)})
            except Refused as error:
                failed.append({"Id": entry["Id"], "SenderFault": True, "Code": str(error)})
        return {"Successful": successful, "Failed": failed}

    return for_each_entry


OPERATIONS: dict[str, Callable[[Queue, Json], Reply]] = {
    "AmazonSQS.GetQueueUrl": Queue.get_url,
    "AmazonSQS.GetQueueAttributes": Queue.get_attributes,
    "AmazonSQS.SendMessage": Queue.send,
    "AmazonSQS.SendMessageBatch": batched(Queue.send),
    "AmazonSQS.ReceiveMessage": Queue.receive,
    "AmazonSQS.DeleteMessage": Queue.delete,
    "AmazonSQS.DeleteMessageBatch": batched(Queue.delete),
    "AmazonSQS.ChangeMessageVisibility": Queue.change_visibility,
    "AmazonSQS.ChangeMessageVisibilityBatch": batched(Queue.change_visibility),
    "Control.Load": Queue.load,
    "Control.SendStamped": Queue.send_stamped,
    "Control.RequestsSpent": Queue.requests_spent,
    "Control.HoldTime": Queue.hold_time,
    "Control.Counts": Queue.counts,
}


class Connection(asyncio.BufferedProtocol):
    """One keep-alive connection, which carries one request at a time."""

    def __init__(self, queue: Queue, sink: LogSink, latency: float) -> None:
        self.queue = queue
        self.sink = sink
        self.latency = latency
        self.parser = httptools.HttpRequestParser(self)
        self.buffer = memoryview(bytearray(2**16))  # A plain Protocol allocates 256 KiB a read.
        self.pending: asyncio.Future[Json] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.pending:
            self.pending.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.parser.feed_data(self.buffer[:nbytes])

    def on_message_begin(self) -> None:
        self.target = ""
        self.body = bytearray()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-amz-target":
            self.target = value.decode()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        if not self.target:
            self._respond(self.queue.publish(bytes(self.body)))
            return
        try:
            reply = self._dispatch()
        except Refused as error:
            fault = {"__type": f"com.amazonaws.sqs#{error}", "message": self.target}
            self._respond(fault, HTTPStatus.BAD_REQUEST)
            return
        except Unavailable:
            self._respond({"__type": "ServiceUnavailableException"}, HTTPStatus.SERVICE_UNAVAILABLE)
            return
        if isinstance(reply, dict):
            self._respond(reply)
        else:
            self.pending = reply
            reply.add_done_callback(self._respond_late)

    def _dispatch(self) -> Reply:
        service, _, operation = self.target.partition(".")
        if service != "Control":
            self.queue.requests[operation] += 1
        if self.target in LOG_OPERATIONS:
            return LOG_OPERATIONS[self.target](self.sink, msgspec.json.decode(self.body))
        if self.target not in OPERATIONS:
            raise Refused("UnsupportedOperation")
        return OPERATIONS[self.target](self.queue, msgspec.json.decode(self.body))

    def _respond_late(self, reply: asyncio.Future[Json]) -> None:
        if not reply.cancelled():
            self._respond(reply.result())

    def _respond(self, reply: Json | bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        body = reply if isinstance(reply, bytes) else msgspec.json.encode(reply)
        response = RESPONSE % (status, status.phrase.encode(), len(body), body)
        if self.latency and not self.target.startswith("Control."):
            asyncio.get_running_loop().call_later(self.latency, self._write, response)
        else:
            self._write(response)

    def _write(self, response: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(response)


def tls_context(ca_bundle: Path) -> ssl.SSLContext:
    """Certify this server with a new authority, and write that to *ca_bundle* for clients."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_bundle)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(context)
    return context


async def serve(latency: float, ca_bundle: Path | None) -> None:
    listener = socket.create_server((HOST, 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it.
    queue = Queue(f"{'https' if ca_bundle else 'http'}://{HOST}:{listener.getsockname()[1]}")
    sink = LogSink()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(queue, sink, latency),
        sock=listener,
        backlog=1024,
        ssl=tls_context(ca_bundle) if ca_bundle else None,
    )
    meter.ready(url=queue.url)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve SQS and Logs on a free loopback port.")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds added to each reply")
    parser.add_argument("--ca-bundle", type=Path, help="serve TLS, and write the authority here")
    options = parser.parse_args()
    asyncio.run(serve(options.latency, options.ca_bundle))
