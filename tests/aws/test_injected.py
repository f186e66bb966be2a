"""A real httpx transport that was handed in. Its connections are its own business."""

import httpx
import pytest

from tests.aws.servers import failure_of, hang_up, reply, silence, then_hang_up
from trioruntime.aws import AwsClient
from trioruntime.aws._transport import common

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
async def aws():
    async with httpx.AsyncHTTPTransport() as transport, AwsClient(transport=transport) as aws:
        yield aws


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (reply(b"", 500), "500"),
        (reply(b"<html>private</html>", 502), "502"),
        (reply(b"<html>private</html>"), "BadReply"),
        (then_hang_up(b"private words\r\n\r\n"), "ConnectionError"),
        (hang_up, "ConnectionError"),
    ],
    ids=["empty 500", "HTML 502", "HTML 200", "not HTTP", "nothing"],
)
async def test_a_broken_reply_is_retried_and_never_quoted(server, aws, once, answer, code):
    server.will(answer, answer, reply({"a": 1}))
    error = await failure_of(once)
    assert error.code == code and "private" not in str(error)
    assert await aws.call("sqs", "ListQueues") == {"a": 1}


async def test_the_deadline_ends_a_reply_that_stalls(mock_clock, server, aws):
    async def stall(request):
        await request.stream.send_all(CHUNKED + b"1\r\n \r\n")
        mock_clock.jump(20)
        await silence(request)

    server.will(stall, reply())
    assert (await failure_of(aws)).code == "Timeout"
    await server.until_all_closed()
    assert await aws.call("sqs", "ListQueues") == {}


async def test_an_oversize_reply_is_refused(server, aws, monkeypatch):
    monkeypatch.setattr(common, "MAX_REPLY_BYTES", 2**16)
    server.will(reply(bytes(2**20)))
    assert (await failure_of(aws)).code == "ReplyTooLarge"
