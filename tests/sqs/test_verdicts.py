import asyncio
import contextvars
import dataclasses

import pytest
import trio

from tests.sqs.helpers import Handler, calls, counts, entries, fail, fill, succeed, visibilities
from trioruntime import Backoff
from trioruntime.local import Fault
from trioruntime.sqs import Consumer, Message


@pytest.mark.parametrize(
    ("retry", "times"),
    [
        (None, [0, 30, 60]),
        (4, [0, 4, 8]),
        (Backoff(2, jitter=0), [0, 2, 6]),
        (lambda message, error: message.receive_count * len(str(error)), [0, 12, 36]),
        (lambda message, error: None, [0, 30, 60]),
        (lambda message, error: 1 / 0, [0, 30, 60]),
        (lambda message, error: "soon", [0, 30, 60]),
    ],
)
async def test_retry_says_when_a_failed_message_returns(queue, retry, times, autojump_clock):
    fill(queue, "a")
    handler = Handler(failing="aa")
    async with Consumer("orders", handler, retry=retry).running():
        await queue.wait_for(acked=1, timeout=100)
    assert handler.times == pytest.approx(times, abs=0.3)


async def test_a_delay_fits_what_is_left_of_the_twelve_hours(
    local_aws, queue, observations, autojump_clock
):
    fill(queue, "a:10")
    handler = Handler(failing=["a:10"])
    async with Consumer("orders", handler, retry=43_200, observers=[observations]).running():
        await trio.sleep(11)
    assert 43_100 < visibilities(local_aws)[-1] <= 43_190
    assert observations.total("release") == 1


async def test_a_handler_timeout_fails_the_message(queue, observations, caplog, autojump_clock):
    fill(queue, "a:inf")
    options = {"handler_timeout": 2, "retry": 100, "observers": [observations]}
    async with Consumer("orders", Handler(), **options).running():
        await trio.sleep(3)
    assert observations.total("invoke", "timeout") == 1
    assert "handler_timeout of 2 s" in caplog.text
    assert counts(queue) == (0, 1, 0)


async def test_an_ack_with_now_acts_at_once_and_stands(queue, autojump_clock):
    async def handler(message: Message[str]):
        message.ack(now=True)
        message.retry(0)
        await queue.wait_for(acked=1, timeout=1)
        ended.set()
        raise RuntimeError("too late")

    ended = trio.Event()
    fill(queue, "a")
    async with Consumer("orders", handler, retry=0).running():
        await ended.wait()
    assert queue.statistics().received == 1


@pytest.mark.parametrize(("delay", "sent"), [(3, 3), (None, 9)])
async def test_an_explicit_retry_is_not_undone_by_returning(
    local_aws, queue, delay, sent, autojump_clock
):
    async def handler(message: Message[str]):
        if message.receive_count == 1:
            message.retry(delay)

    fill(queue, "a")
    async with Consumer("orders", handler, retry=9).running():
        await queue.wait_for(acked=1, received=2)
    assert visibilities(local_aws) == [sent]


async def test_a_def_handler_can_give_its_verdict_from_its_thread(local_aws):
    def handler(message: Message[str]):
        assert not trio.lowlevel.in_trio_task()
        if message.receive_count == 1:
            message.retry(0)

    queue = local_aws.create_queue("orders")
    fill(queue, "a")
    async with Consumer("orders", handler, finish_polls=False).running():
        await queue.wait_for(acked=1, received=2)


async def test_a_message_delivered_twice_is_deleted_by_its_newest_handle(
    local_aws, queue, autojump_clock
):
    [message_id] = fill(queue, "a:2")
    handler = Handler()
    async with Consumer("orders", handler).running():
        await handler.has_started(1)
        queue.duplicate(message_id)
        await queue.wait_for(received=2, acked=1, timeout=5)
    assert handler.started == ["a:2"]
    assert counts(queue) == (0, 0, 1)


async def test_a_server_fault_is_retried_and_a_sender_fault_reported(
    local_aws, queue, observations, caplog, autojump_clock
):
    fault = Fault.entries({0: "InternalError", 1: "ReceiptHandleIsInvalid"}, sender_fault={1})
    local_aws.inject("DeleteMessageBatch", fault)
    fill(queue, "a", "b", "c")
    async with Consumer("orders", succeed, observers=[observations]).running():
        await queue.wait_for(acked=2, timeout=1)
    handles = [entry["ReceiptHandle"] for entry in entries(local_aws, "DeleteMessageBatch")]
    assert handles[3:] == [handles[0]]
    assert observations.total("acknowledge") == 2
    assert observations.total("acknowledge", "failure") == 1
    assert caplog.text.count("ReceiptHandleIsInvalid") == 1


async def test_a_role_that_may_not_delete_is_named_and_counts_no_success(
    local_aws, queue, observations, caplog, autojump_clock
):
    local_aws.inject("DeleteMessageBatch", Fault.error("AccessDenied", status=403), times=None)
    fill(queue, "a")
    async with Consumer("orders", succeed, observers=[observations]).running():
        await trio.sleep(1)
    assert observations.total("acknowledge") == 0
    assert observations.total("acknowledge", "failure") == 1
    assert "AccessDenied" in caplog.text
    assert len(calls(local_aws, "DeleteMessageBatch")) == 1


async def test_an_expired_delete_is_reported_once_and_the_next_message_runs(
    local_aws, fifo, caplog, autojump_clock
):
    fault = Fault.entries({0: "InvalidParameterValue"}, sender_fault=True)
    local_aws.inject("DeleteMessageBatch", fault)
    fifo.send("a", group="1")
    fifo.send("b", group="2")
    handler = Handler()
    async with Consumer("orders.fifo", handler, concurrency=1).running():
        await fifo.wait_for(acked=1, timeout=1)
    assert handler.finished == ["a", "b"]
    assert caplog.text.count("could not acknowledge") == 1


async def test_a_failure_is_logged_with_traceback_and_id_but_never_the_body(
    queue, caplog, autojump_clock
):
    async def quote(body: str):
        raise ValueError(f"cannot ship {body}")

    for handler in fail, quote:
        caplog.clear()
        [message_id] = fill(queue, "card 4111 1111 1111 1111")
        async with Consumer("orders", handler, retry=900).running():
            await trio.sleep(1)
        assert message_id in caplog.text
        assert f"in {handler.__name__}" in caplog.text
        assert "4111" not in caplog.text


async def test_each_handler_has_a_context_of_its_own(queue, autojump_clock):
    variable, seen = contextvars.ContextVar("variable", default="clean"), []

    async def handler(body: str):
        seen.append(variable.get())
        variable.set(body)

    fill(queue, "a", "b", "c")
    async with Consumer("orders", handler, concurrency=1, prefetch=2).running():
        await queue.wait_for(acked=3)
    assert seen == ["clean"] * 3


async def test_every_stage_is_observed_and_no_tag_holds_data(queue, observations, autojump_clock):
    fill(queue, "secret-1", "secret-2")
    handler = Handler(failing=["secret-1"])
    async with Consumer(queue.url, handler, retry=0, observers=[observations]).running():
        await queue.wait_for(acked=2)
    stages = ("receive", "convert", "invoke", "acknowledge", "shutdown")
    assert [observations.total(stage) for stage in stages] == [3, 3, 2, 2, 1]
    assert observations.total("poll") >= 2
    assert observations.total("invoke", "failure") == observations.total("failure", "failure") == 1
    assert {(each.component, each.backend) for each in observations} == {("orders", "sqs")}
    assert "secret" not in str([dataclasses.astuple(each) for each in observations])


@pytest.mark.parametrize(
    ("body", "quote"),
    [
        ("secret-" * 100, int),
        ("a secret line\nanother secret", lambda body: ExceptionGroup("", [ValueError(body)])),
        ("비밀 secret", lambda body: ValueError(body.encode())),
    ],
)
async def test_a_body_is_withheld_however_it_is_quoted(queue, autojump_clock, caplog, body, quote):
    async def handler(text: str):
        raise quote(text)

    fill(queue, body)
    async with Consumer("orders", handler).running():
        await trio.sleep(1)
    assert "withheld" in caplog.text
    assert "secret" not in caplog.text


async def test_a_foreign_cancellation_is_the_handlers_failure(queue, autojump_clock):
    async def handler(message):
        if message.receive_count == 1:
            raise asyncio.CancelledError

    fill(queue, "a")
    async with Consumer("orders", handler, retry=1).running():
        await queue.wait_for(received=2, acked=1, timeout=2)


async def test_a_release_is_not_repeated_once_the_message_has_come_back(
    local_aws, queue, autojump_clock, caplog
):
    local_aws.inject("ChangeMessageVisibilityBatch", Fault.lose_reply())
    fill(queue, "a:1")
    async with Consumer("orders", Handler(failing=["a:1"]), retry=0).running():
        await queue.wait_for(acked=1)
    assert visibilities(local_aws) == [0]
    assert "could not" not in caplog.text
