"""What holds on every transport."""

import json
import time
from datetime import datetime
from email.utils import formatdate

import pytest
import trio

from tests.aws.servers import failure_of, hang_up, refusal, reply, silence, then_hang_up
from trioruntime import LifecycleError
from trioruntime.aws import _service_client
from trioruntime.aws._transport import common, pool

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


async def test_calls_share_one_connection_until_the_client_closes(peer, aws):
    peer.will(reply({"QueueUrl": "u"}))
    for _ in range(3):
        assert await aws.call("sqs", "GetQueueUrl", QueueName="orders") == {"QueueUrl": "u"}
    await aws.aclose()
    await peer.until_all_closed()
    assert peer.accepted == 1
    assert [json.loads(request.body) for request in peer.requests] == [{"QueueName": "orders"}] * 3


@pytest.mark.parametrize(
    "answer",
    [
        CHUNKED + b'3\r\n{"a\r\n4\r\n":1}\r\n0\r\n\r\n',
        b"HTTP/1.1 100 Continue\r\n\r\n" + reply({"a": 1}),
        then_hang_up(b'HTTP/1.0 200 OK\r\n\r\n{"a":1}'),
        then_hang_up(reply({"a": 1}, headers={"Connection": "close"})),
    ],
    ids=["chunked", "after a 100", "ended by the close", "connection: close"],
)
async def test_every_legal_framing_is_read(peer, once, answer):
    peer.will(answer)
    assert [await once.call("sqs", "ListQueues") for _ in range(2)] == [{"a": 1}] * 2


@pytest.mark.parametrize(
    ("answer", "code", "status"),
    [
        (reply(b"", 500), "500", 500),
        (reply(b"<html>private</html>", 502), "502", 502),
        (reply(b"<html>private</html>"), "BadReply", 200),
        (reply(["private"]), "BadReply", 200),
        (then_hang_up(reply({"a": "private"})[:-3]), "ConnectionError", None),
        (then_hang_up(b"private words\r\n\r\n"), "ConnectionError", None),
        (hang_up, "ConnectionError", None),
    ],
    ids=["empty 500", "HTML 502", "HTML 200", "a list", "cut short", "not HTTP", "nothing"],
)
async def test_a_broken_reply_is_retried_and_never_quoted(peer, aws, once, answer, code, status):
    peer.will(answer, answer, reply({"a": 1}))
    error = await failure_of(once)
    assert (error.code, error.status, error.retryable) == (code, status, True)
    assert "private" not in str(error)
    assert await aws.call("sqs", "ListQueues") == {"a": 1}


async def test_a_refusal_leaves_the_connection_usable(peer, once):
    peer.will(refusal("QueueDoesNotExist"), reply())
    assert (await failure_of(once)).code == "QueueDoesNotExist"
    await once.call("sqs", "ListQueues")
    assert peer.accepted == 1


async def test_both_names_of_an_error_are_read(peer, once):
    legacy = "AWS.SimpleQueueService.NonExistentQueue"
    peer.will(refusal("QueueDoesNotExist", headers={"X-Amzn-Query-Error": f"{legacy};Sender"}))
    error = await failure_of(once)
    assert (error.code, error.legacy_code) == ("QueueDoesNotExist", legacy)


async def test_the_servers_date_corrects_a_clock_20_minutes_off(peer, aws):
    async def check_the_time(request):
        now = time.time() + 20 * 60
        signed_at = datetime.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%S%z")
        if abs(now - signed_at.timestamp()) < 5 * 60:
            return reply()
        return refusal("RequestExpired", headers={"Date": formatdate(now, usegmt=True)})

    peer.will(check_the_time)
    for _ in range(2):
        await aws.call("sqs", "ListQueues")
    assert len(peer.requests) == 3


async def test_the_deadline_ends_a_call_that_gets_no_answer(mock_clock, peer, aws):
    async def wait_out_the_deadline(request):
        mock_clock.jump(20)
        await silence(request)

    peer.will(wait_out_the_deadline, reply())
    error = await failure_of(aws)
    assert (error.code, error.status, error.retryable) == ("Timeout", None, True)
    await peer.until_all_closed()
    assert await aws.call("sqs", "ListQueues") == {}


async def test_dripping_bytes_do_not_stretch_the_deadline(mock_clock, peer, aws):
    async def drip(request):
        await request.stream.send_all(CHUNKED)
        for _ in range(20):
            await request.stream.send_all(b"1\r\n \r\n")
            mock_clock.jump(1)
        await silence(request)

    peer.will(drip)
    assert (await failure_of(aws)).code == "Timeout"
    assert trio.current_time() == 20


async def test_a_connection_closed_while_idle_costs_no_attempt(peer, once):
    await once.call("sqs", "ListQueues")
    await getattr(peer, "proxy", peer).close_connections()
    assert await once.call("sqs", "ListQueues") == {}
    assert (peer.accepted, len(peer.requests)) == (2, 2)


async def test_a_close_that_crosses_the_request_costs_no_attempt(peer, once):
    peer.will(reply(), hang_up, reply({"a": 1}))
    await once.call("sqs", "ListQueues")
    assert await once.call("sqs", "ListQueues") == {"a": 1}


async def test_a_request_is_not_replayed_once_its_reply_has_begun(peer, once):
    peer.will(reply(), then_hang_up(reply({"a": 1})[:-2]), reply())
    await once.call("sqs", "ListQueues")
    assert (await failure_of(once)).code == "ConnectionError"
    assert len(peer.requests) == 2


async def test_a_long_idle_connection_is_not_trusted(mock_clock, peer, once):
    await once.call("sqs", "ListQueues")
    mock_clock.jump(pool.MAX_IDLE_SECONDS)
    await once.call("sqs", "ListQueues")
    await peer.until(lambda: len(peer.connections) == 1)
    assert peer.accepted == 2


async def test_a_large_request_arrives_whole(peer, once):
    await once.call("sqs", "SendMessage", MessageBody="é" * 2**22)
    assert json.loads(peer.requests[0].body) == {"MessageBody": "é" * 2**22}


async def test_the_largest_legal_receive_fits(server, once):
    message = b'{"Body":"%s"}' % (rb"\u003c" * 2**20)
    server.will(reply(b'{"Messages":[%s]}' % b",".join([message] * 10)))
    received = await once.call("sqs", "ReceiveMessage")
    assert [len(message["Body"]) for message in received["Messages"]] == [2**20] * 10


async def test_an_endless_reply_is_cut_off(peer, aws, monkeypatch):
    async def flood(request):
        await request.stream.send_all(CHUNKED)
        while True:
            await request.stream.send_all(b"10000\r\n%s\r\n" % bytes(2**16))

    monkeypatch.setattr(common, "MAX_REPLY_BYTES", 2**20)
    peer.will(flood)
    error = await failure_of(aws)
    assert (error.code, error.retryable) == ("ReplyTooLarge", False)
    await peer.until_all_closed()


@pytest.mark.parametrize("piece", [b"x" * 4096, b"x\r\nx-pad: " * 400], ids=["one", "many"])
async def test_endless_headers_are_cut_off(peer, once, piece):
    async def flood(request):
        await request.stream.send_all(b"HTTP/1.1 200 OK\r\nx-pad: ")
        while True:
            await request.stream.send_all(piece)

    peer.will(flood)
    assert (await failure_of(once)).matches("ReplyTooLarge", "ConnectionError")
    await peer.until_all_closed()


async def test_oversize_headers_are_refused(peer, once):
    peer.will(reply(headers={"x-pad": "x" * common.MAX_HEADER_BYTES}))
    assert (await failure_of(once)).code == "ReplyTooLarge"


@pytest.mark.slow
async def test_long_polls_cannot_starve_other_calls(mock_clock, peer, once):
    peer.will(silence)
    async with trio.open_nursery() as nursery:
        for _ in range(_service_client.MAX_POLLS + 10):
            nursery.start_soon(once.call, "sqs", "ReceiveMessage")
        await peer.until_requests(_service_client.MAX_POLLS)
        peer.will(reply())
        assert await once.call("sqs", "DeleteMessageBatch") == {}
        assert peer.accepted == _service_client.MAX_POLLS + 1
        nursery.cancel_scope.cancel()
    await peer.until(lambda: len(peer.connections) == 1)


async def test_calls_cancelled_while_waiting_for_a_connection_cost_none(peer, once, monkeypatch):
    monkeypatch.setattr(_service_client, "MAX_OTHER_CALLS", 2)
    peer.will(silence)
    for round_ in range(1, 4):
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(once.call, "sqs", "ListQueues")
            await peer.until_requests(2 * round_)
            nursery.cancel_scope.cancel()
    peer.will(reply())
    assert await once.call("sqs", "ListQueues") == {}
    assert peer.accepted == 7


class CancelAtStep(trio.abc.Instrument):
    """Cancels `scope` when the current task has taken *steps* more steps."""

    def __init__(self, steps):
        self.scope = trio.CancelScope()
        self._task = trio.lowlevel.current_task()
        self._steps = steps

    def after_task_step(self, task):
        self._steps -= task is self._task
        if self._steps == 0:
            self.scope.cancel()


async def test_cancellation_at_any_step_leaks_nothing(peer, once, monkeypatch):
    monkeypatch.setattr(_service_client, "MAX_OTHER_CALLS", 1)
    peer.will(reply(headers={"Connection": "close"}))
    await once.call("sqs", "ListQueues")
    for steps in range(1, 200):
        canceller = CancelAtStep(steps)
        trio.lowlevel.add_instrument(canceller)
        with canceller.scope:
            await once.call("sqs", "ListQueues")
        trio.lowlevel.remove_instrument(canceller)
        await getattr(peer, "proxy", peer).until_all_closed()
        if not canceller.scope.cancel_called:
            break
    assert 1 < steps < 199


async def test_a_call_that_is_already_cancelled_sends_nothing(peer, once):
    await once.call("sqs", "ListQueues")
    with trio.CancelScope() as scope:
        scope.cancel()
        await once.call("sqs", "PurgeQueue")
    await once.call("sqs", "ListQueues")
    assert scope.cancelled_caught
    assert len(peer.requests) == 2


async def test_closing_ends_the_calls_on_the_wire(peer, aws):
    async def call():
        with pytest.raises(LifecycleError):
            await aws.call("sqs", "ListQueues")

    peer.will(reply(), silence)
    await aws.call("sqs", "ListQueues")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await peer.until_requests(2)
        await aws.aclose()
    await peer.until_all_closed()
    assert peer.accepted == 1


async def test_closing_works_under_cancellation(peer, aws):
    with trio.CancelScope() as scope:
        async with aws:
            await aws.call("sqs", "ListQueues")
            scope.cancel()
    await peer.until_all_closed()
    assert aws.closed
