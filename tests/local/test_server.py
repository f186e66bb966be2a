import json
import re
import uuid
from contextlib import closing

import boto3
import httpx
import pytest
import trio

from trioruntime import LifecycleError
from trioruntime.local._server import url_of

LIST = b"POST / HTTP/1.1\r\nX-Amz-Target: AmazonSQS.ListQueues\r\nContent-Length: 2\r\n\r\n{}"


def request(operation, body):
    head = f"POST / HTTP/1.1\r\nX-Amz-Target: AmazonSQS.{operation}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@pytest.fixture
async def url(local):
    async with local.serving() as url:
        yield url


async def connect(url):
    return await trio.open_tcp_stream("127.0.0.1", int(url.rpartition(":")[2]))


async def exchange(stream, data):
    await stream.send_all(data)
    return b"".join([chunk async for chunk in stream])


async def test_boto3_can_use_the_server(url, local):
    def round_trip():
        with closing(boto3.Session().client("sqs", endpoint_url=url)) as sqs:
            with pytest.raises(sqs.exceptions.QueueDoesNotExist, match="NonExistentQueue"):
                sqs.get_queue_url(QueueName="orders")
            queue = {"QueueUrl": sqs.create_queue(QueueName="orders")["QueueUrl"]}
            assert queue["QueueUrl"] == f"{url}/000000000000/orders"
            with pytest.raises(sqs.exceptions.InvalidMessageContents):
                sqs.send_message(**queue, MessageBody="\ud800")
            attributes = {"blob": {"DataType": "Binary", "BinaryValue": b"\0\xff"}}
            sqs.send_message(**queue, MessageBody="Zoë", MessageAttributes=attributes)
            [message] = sqs.receive_message(**queue, MessageAttributeNames=["All"])["Messages"]
            assert (message["Body"], message["MessageAttributes"]) == ("Zoë", attributes)
            sqs.delete_message(**queue, ReceiptHandle=message["ReceiptHandle"])

    await trio.to_thread.run_sync(round_trip)
    assert local.queues["orders"].statistics().acked == 1


@pytest.mark.parametrize(
    ("data", "status", "code"),
    [
        (b"not HTTP\r\n\r\n", 400, "MalformedHttpRequest"),
        (request("Dance", b"{}"), 400, "UnknownOperation"),
        (request("ListQueues", b"[]"), 400, "Serialization"),
        (request("ListQueues", b"[" * 100_000), 400, "Serialization"),
        (request("GetQueueUrl", b"{}"), 400, "MissingParameter"),
        (request("ListQueues", b" " * 9 * 2**20), 413, "RequestEntityTooLarge"),
    ],
    ids=["garbage", "operation", "array", "deep", "incomplete", "huge"],
)
async def test_a_bad_request_is_refused_and_harms_no_other_connection(url, data, status, code):
    async with await connect(url) as good, await connect(url) as bad:
        await good.send_all(LIST[:30])
        reply = await exchange(bad, data)
        assert reply.startswith(b"HTTP/1.1 %d" % status)
        assert code.encode() in reply
        replies = await exchange(good, LIST[30:] + LIST * 3 + request("ListQueues", b"{}"))
        assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200"] * 5


@pytest.mark.parametrize(("outlive", "received"), [(False, 0), (True, 1)])
async def test_hanging_up_ends_a_poll_unless_polls_outlive(url, local, queue, outlive, received):
    local.polls_outlive_clients = outlive
    poll = json.dumps({"QueueUrl": queue.url, "WaitTimeSeconds": 20}).encode()
    async with await connect(url) as stream:
        await stream.send_all(request("ReceiveMessage", poll))
        while not local.calls:
            await trio.lowlevel.checkpoint()
        await stream.send_eof()
        assert await stream.receive_some() == b""
    queue.send("a")
    assert queue.statistics().received == received


async def test_leaving_closes_the_port_and_passes_an_error_on_unchanged(local, queue):
    before = queue.url
    with pytest.raises(KeyError):
        async with local.serving() as url:
            assert queue.url.startswith(url)
            raise KeyError
    assert queue.url == before
    async with local.serving(int(url.rpartition(":")[2])) as again:
        assert again == url


async def test_it_serves_at_one_address_at_a_time(url, local):
    with pytest.raises(LifecycleError, match="already serving"):
        async with local.serving():
            pass


async def test_each_reply_has_a_request_id_of_its_own(local):
    ids = set()
    async with local.serving() as url, httpx.AsyncClient(trust_env=False) as client:
        for operation, status in ("ListQueues", 200), ("GetQueueUrl", 400), ("Unknown", 400):
            headers = {"x-amz-target": f"AmazonSQS.{operation}"}
            reply = await client.post(url, headers=headers, json={})
            assert reply.status_code == status
            ids.add(uuid.UUID(reply.headers["x-amzn-RequestId"]))
    assert len(ids) == 3


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("0.0.0.0", "http://127.0.0.1:80"),
        ("::", "http://[::1]:80"),
        ("127.0.0.2", "http://127.0.0.2:80"),
    ],
)
def test_the_url_of_a_listener_is_one_that_a_client_can_use(address, url):
    assert url_of(address, 80) == url
