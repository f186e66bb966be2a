import pytest
import trio

from tests.sqs.helpers import Handler, counts, fill
from trioruntime.sqs import Consumer, Message


def layer(name, log):
    async def middleware(message, call_next):
        log.append(f"{name} in")
        try:
            await call_next(message)
        finally:
            log.append(f"{name} out")

    return middleware


@pytest.mark.parametrize(("body", "acked"), [("a", 1), ("a:inf", 0)])
async def test_the_first_middleware_is_outermost_also_when_cancelled(
    queue, autojump_clock, body, acked
):
    log = []
    fill(queue, body)
    async with Consumer("orders", Handler(), middleware=[layer(n, log) for n in "12"]).running():
        await trio.sleep(1)
    assert log == ["1 in", "2 in", "2 out", "1 out"]
    assert counts(queue) == (1 - acked, 0, acked)


async def test_decode_stands_in_for_the_annotation_and_fails_alone(queue, autojump_clock, caplog):
    async def handler(message: Message[complex]):
        seen.append(message.body)

    seen = []
    fill(queue, "1", "a secret body")
    async with Consumer("orders", handler, decode=float).running():
        await queue.wait_for(acked=1)
    assert (seen, "ValueError" in caplog.text, "secret" in caplog.text) == ([1], True, False)


@pytest.mark.parametrize("rate", [0.2, 5, 300])
async def test_the_rate_limit_holds_before_the_receive_also_after_a_lull(
    local_aws, queue, autojump_clock, rate
):
    local_aws.latency = 0.02
    async with Consumer("orders", Handler(), rate_limit=rate, concurrency=100).running():
        await trio.sleep(100)
        fill(queue, *map(str, range(int(rate * 30))))
        await trio.sleep(20)
        assert rate * 19 <= queue.statistics().received <= rate * 20.6 + 1
    assert queue.statistics().hidden == 0


async def test_a_pause_finishes_what_runs_and_lets_go_of_the_rest(queue, autojump_clock):
    fill(queue, "a:2", "b", "c")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=1, prefetch=9).running() as consumer:
        await handler.has_started(1)
        consumer.pause()
        fill(queue, "d")
        await trio.sleep(100)
        assert (handler.started, counts(queue)) == (["a:2"], (3, 0, 1))
        assert consumer.statistics().paused
        consumer.resume()
        await queue.wait_for(acked=4, timeout=1)


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_consumer_that_starts_paused_stops_at_once(queue, autojump_clock, cancel):
    fill(queue, "a")
    consumer = Consumer("orders", Handler(), rate_limit=1)
    consumer.pause()
    with trio.move_on_after(50 if cancel else 100):
        async with consumer.running():
            await trio.sleep(100 if cancel else 50)
    assert (trio.current_time(), queue.statistics().received) == (50, 0)


async def test_a_long_hold_is_warned_of_and_shown(queue, autojump_clock, caplog):
    [message_id] = fill(queue, "a:inf")
    async with Consumer("orders", Handler()).running() as consumer:
        await trio.sleep(800)
        assert (caplog.text, consumer.statistics().oldest_age) == ("", 800)
        await trio.sleep(1100)
    assert caplog.text.count(f"has held message {message_id}") == 2
