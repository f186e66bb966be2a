"""A consumer's log lines, statistics and signature say what really happens."""

import asyncio
import threading

import pytest
import trio

from tests.sqs.helpers import calls, fill, succeed, visibilities
from trioruntime import Backoff, ComponentOptions, testing
from trioruntime.local import Fault
from trioruntime.sqs import BatchConsumer, Consumer, ConsumerOptions, DeadLetter, Router
from trioruntime.sqs._consumer.options import OPTION_NAMES

THREE_DAYS = 3 * 86_400
CUT = "returns 43200 s after its receive, which is SQS's limit, and not in 259200 s"


@pytest.mark.parametrize(
    ("delay", "retry"),
    [
        (THREE_DAYS, None),
        (None, lambda message, error: THREE_DAYS),
        (None, Backoff(THREE_DAYS, limit=THREE_DAYS, jitter=0)),
    ],
)
async def test_a_delay_past_twelve_hours_is_cut_with_a_warning(
    queue, delay, retry, caplog, autojump_clock
):
    verdicts = []

    async def handler(message):
        message.retry(delay)
        verdicts.append(message.verdict)

    fill(queue, "a")
    async with Consumer("orders", handler, retry=retry).running():
        await trio.sleep(1)
    assert [verdict.delay for verdict in verdicts] == [43_200]
    assert caplog.text.count(CUT) == 1


def test_the_test_double_cuts_a_delay_too(caplog):
    message = testing.message("a")
    message.retry(THREE_DAYS)
    assert message.verdict.delay == 43_200
    assert CUT in caplog.text


async def test_a_delay_that_a_long_handler_has_shortened_is_logged(
    local_aws, queue, caplog, autojump_clock
):
    async def handler(message):
        await trio.sleep(300)
        message.retry(43_100)

    fill(queue, "a")
    async with Consumer("orders", handler, concurrency=1).running():
        await trio.sleep(301)
    assert f"returns in {visibilities(local_aws)[-1]} s" in caplog.text


async def test_asyncio_code_in_a_handler_is_told_of_the_bridge(queue, caplog, autojump_clock):
    async def handler(message):
        await asyncio.sleep(1)

    fill(queue, "a")
    async with Consumer("orders", handler).running():
        await trio.sleep(1)
    assert "AsyncioBridge" in caplog.text


@pytest.mark.parametrize(
    ("body", "reason"),
    [("not a number", "DecodeError: the body is not a valid int"), ("123456789012", "<withheld")],
)
async def test_the_moved_line_has_the_id_and_the_reason_but_not_the_body(
    local_aws, queue, body, reason, caplog, autojump_clock
):
    async def handler(number: int):
        pass

    async def reject(message, call_next):
        message.reject(f"cannot ship {message.raw}")

    local_aws.create_queue("dead")
    [message_id] = fill(queue, body)
    dead_letter = DeadLetter("dead", max_receives=1)
    async with Consumer("orders", handler, dead_letter=dead_letter, middleware=[reject]).running():
        await queue.wait_for(acked=1)
    [line] = [line for line in caplog.messages if f"moved message {message_id} to dead" in line]
    assert reason in line
    assert body not in caplog.text


async def test_an_observe_override_that_raises_strands_no_message(queue, caplog, autojump_clock):
    class Broken(Consumer):
        def observe(self, *args, **kwargs):
            raise RuntimeError("no metrics today")

    fill(queue, *"abc")
    async with Broken("orders", succeed, concurrency=1).running() as consumer:
        await queue.wait_for(received=3, acked=3, timeout=5)
    assert (consumer.statistics().restarts, consumer.statistics().unsent_verdicts) == (0, 0)
    assert "no metrics today" in caplog.text


@pytest.mark.parametrize(
    ("handler", "warns"),
    [
        (succeed, True),
        (lambda message: None, False),
        (Router({"a": succeed}, field="type"), True),
        (Router({"a": succeed}, field="type", default=lambda message: None), False),
    ],
)
def test_a_limiter_that_no_handler_uses_is_warned_of(handler, warns, caplog):
    Consumer("orders", handler, limiter=trio.CapacityLimiter(1))
    assert ("limiter has no effect" in caplog.text) == warns


@pytest.mark.parametrize(("kind", "options"), [(Consumer, {}), (BatchConsumer, {"batch_size": 1})])
async def test_a_message_that_waits_for_a_thread_is_counted_once(queue, kind, options):
    started, go = trio.Event(), threading.Event()

    def handler(message):
        trio.from_thread.run_sync(started.set)
        go.wait()

    fill(queue, *"abc")
    consumer = kind("orders", handler, concurrency=3, limiter=trio.CapacityLimiter(1), **options)
    async with consumer.running():
        await started.wait()
        statistics = consumer.statistics()
        go.set()
    assert (statistics.active_jobs, statistics.buffered_events) == (1, 2)


def test_the_documented_options_are_the_checked_ones():
    inherited = {"aws", *ComponentOptions.__annotations__}
    assert ConsumerOptions.__annotations__.keys() - inherited == OPTION_NAMES
    assert all(f"{name}: " in ConsumerOptions.__doc__ for name in OPTION_NAMES)


@pytest.mark.parametrize("kind", [Consumer, BatchConsumer])
@pytest.mark.parametrize("keyword", ["concurency", "batching"])
def test_an_unknown_option_is_named(kind, keyword):
    with pytest.raises(TypeError, match=keyword):
        kind("orders", succeed, **{keyword: 5})


async def test_none_means_no_middleware_and_no_requirement(queue, autojump_clock):
    fill(queue, "a")
    async with Consumer("orders", succeed, middleware=None, requires=None).running():
        await queue.wait_for(acked=1)
    assert queue.messages() == []


async def test_only_a_failed_fifo_receive_is_repeated_with_its_attempt_id(
    local_aws, fifo, autojump_clock
):
    local_aws.inject("ReceiveMessage", Fault.lose_reply(), times=2)
    fill(fifo, "a", group="A")
    async with Consumer("orders.fifo", succeed).running():
        await trio.sleep(20)
    ids = [call.params["ReceiveRequestAttemptId"] for call in calls(local_aws, "ReceiveMessage")]
    assert ids[0] == ids[1] == ids[2]
    assert len(set(ids)) == len(ids) - 2 > 1
