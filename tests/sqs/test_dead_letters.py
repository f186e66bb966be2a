import json

import pytest
import trio

from tests.sqs.helpers import Handler, counts, fail, fill
from trioruntime import ConfigError, StartError
from trioruntime.local import Fault
from trioruntime.sqs import Consumer, DeadLetter

NOTE = "trioruntime.dead_letter"


async def reject(message):
    message.reject("no such sku \0")


@pytest.fixture
def dead(local_aws):
    return local_aws.create_queue("dead")


async def test_the_last_failure_is_copied_and_only_then_deleted(
    local_aws, queue, dead, autojump_clock
):
    message_id = queue.send("상자", attributes={"blob": b"\xff"}, group="tenant")
    async with Consumer(
        "orders", fail, retry=1, dead_letter=DeadLetter("dead", max_receives=3)
    ).running():
        await queue.wait_for(acked=1)
    [copy] = dead.messages()
    assert (copy.body, copy.attributes["blob"], copy.group) == ("상자", b"\xff", "tenant")
    assert json.loads(copy.attributes[NOTE]) == {
        "reason": "RuntimeError: out of stock",
        "source": queue.url,
        "message_id": message_id,
        "receive_count": 3,
    }
    operations = [call.operation for call in local_aws.calls]
    assert operations.index("SendMessageBatch") < operations.index("DeleteMessageBatch")


@pytest.mark.parametrize(
    "fault", [Fault.error("AccessDenied"), Fault.hang(), Fault.entries({0: "Oops"})]
)
async def test_a_message_whose_copy_fails_is_not_deleted(
    local_aws, queue, dead, autojump_clock, caplog, fault
):
    local_aws.inject("SendMessageBatch", fault, times=None)
    fill(queue, "a")
    async with Consumer("orders", reject, dead_letter=DeadLetter("dead")).running():
        await trio.sleep(200)
        assert (queue.statistics().acked, "could not move" in caplog.text) == (0, True)
        local_aws.clear_faults()
        await queue.wait_for(acked=1, timeout=100)
    assert dead.statistics().sent == 1


async def test_a_retry_on_the_last_try_makes_a_dead_letter(queue, dead, autojump_clock):
    async def postpone(message):
        attempts.append(message.attempt)
        message.retry(10)

    attempts = []
    fill(queue, "a")
    async with Consumer(
        "orders", postpone, dead_letter=DeadLetter("dead", max_receives=3)
    ).running():
        await trio.sleep(600)
    [copy] = dead.messages()
    assert attempts == [1, 2, 3]
    assert "asked for a retry on try 3" in json.loads(copy.attributes[NOTE])["reason"]


async def test_reject_falls_back_on_the_redrive_target_and_then_on_failing(
    local_aws, queue, dead, autojump_clock, caplog
):
    redriven = local_aws.create_queue("redriven", dead_letter_queue=dead)
    for each in queue, redriven:
        each.send(each.name)
        async with Consumer(each.name, reject, retry=100).running():
            await trio.sleep(1)
    assert (counts(queue), counts(redriven)) == ((0, 1, 0), (0, 0, 1))
    assert json.loads(dead.messages()[0].attributes[NOTE])["reason"] == "no such sku ?"
    assert "it was rejected ('no such sku \\x00')" in caplog.text


@pytest.mark.parametrize(
    ("body", "attributes"),
    [("x" * 2**20, {}), ("a", {f"a{n}": "x" for n in range(10)})],
    ids=["size", "count"],
)
async def test_a_full_message_is_moved_without_the_note(
    queue, dead, autojump_clock, body, attributes
):
    queue.send(body, attributes=attributes)
    async with Consumer("orders", reject, dead_letter=DeadLetter("dead")).running():
        await queue.wait_for(acked=1)
    assert [(copy.body, copy.attributes) for copy in dead.messages()] == [(body, attributes)]


async def test_a_fifo_group_keeps_its_name_and_goes_on(local_aws, fifo, autojump_clock):
    dead = local_aws.create_queue("dead.fifo")
    handler = Handler(failing=["A1"])
    local_aws.inject("SendMessageBatch", Fault.lose_reply())
    fill(fifo, "A1", "A2", group="A")
    async with Consumer(
        "orders.fifo", handler, dead_letter=DeadLetter("dead.fifo", max_receives=1)
    ).running():
        await fifo.wait_for(acked=2, timeout=5)
    assert ([(m.body, m.group) for m in dead.messages()], handler.finished) == (
        [("A1", "A")],
        ["A2"],
    )


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_move_is_finished_at_a_stop_and_under_cancellation(
    local_aws, queue, dead, autojump_clock, cancel
):
    async def handler(message):
        message.reject("late")
        scope.cancel() if cancel else consumer.request_stop()

    local_aws.latency = 0.4
    fill(queue, "a")
    consumer = Consumer("orders", handler, dead_letter=DeadLetter("dead"), finish_polls=False)
    with trio.CancelScope() as scope:
        await consumer.serve()
    assert (counts(queue), dead.statistics().sent) == ((0, 0, 1), 1)


async def test_settings_that_cannot_work_are_told_early(local_aws, dead, autojump_clock, caplog):
    queue = local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=2)
    async with Consumer("orders", fail, dead_letter=DeadLetter("dead", max_receives=3)).running():
        assert "max_receives=3 can never be reached" in caplog.text
    with pytest.raises(StartError, match="'missing' does not exist"):
        await Consumer("orders", fail, dead_letter=DeadLetter("missing")).serve()
    with pytest.raises(ConfigError, match="another queue"):
        Consumer("orders", fail, dead_letter=DeadLetter(queue.arn))


async def test_a_reason_that_the_handler_words_holds_no_secret_of_a_url(
    queue, dead, autojump_clock
):
    async def handler(message):
        message.reject("403 from https://ada:hunter2@carrier.example/book?token=s3cret")

    fill(queue, "a")
    async with Consumer("orders", handler, dead_letter=DeadLetter("dead")).running():
        await queue.wait_for(acked=1)
    reason = json.loads(dead.messages()[0].attributes[NOTE])["reason"]
    assert reason.startswith("403 from https://")
    assert "hunter2" not in reason
    assert "s3cret" not in reason
