"""Polls and deletes that are in flight while Trio's thread is blocked."""

import pytest
import trio

from tests.sqs.helpers import Handler, calls, fill, succeed
from tests.sqs.test_blocked_thread import ONE_AT_A_TIME, Service, until
from trioruntime.local import Fault
from trioruntime.sqs import Consumer
from trioruntime.sqs._consumer.stalls import Stalls


@pytest.mark.parametrize(
    ("ticks", "asked_at", "now", "lost"),
    [
        pytest.param(range(20), 0, 19.5, 0, id="a long poll with no stall"),
        pytest.param([0, 1, 2], 0, 10, 8, id="read before the tick that ends the stall"),
        pytest.param([0, 1, 2, 10], 0, 10.5, 8.5, id="read after that tick"),
        pytest.param([0, 1, 2], 2.5, 10, 7.5, id="sent after the last tick"),
        pytest.param([0, 1, 2, 10], 0, 18, 16, id="two stalls in a row"),
        pytest.param([0, 1, 2], 0, 25, 30, id="too little is left"),
        pytest.param([0, 90], 90.1, 90.2, 0, id="sent after the stall"),
        pytest.param([0, 8, 9, 10], 0, 10.5, 0, id="answered well after the stall"),
        pytest.param([], 0, 100, 0, id="not timed"),
    ],
)
def test_a_lease_counts_from_when_its_reply_may_have_arrived(ticks, asked_at, now, lost):
    stalls = Stalls(visibility=30)
    for tick in ticks:
        stalls.tick(tick)
    assert stalls.time_lost(asked_at, now) == lost


@pytest.mark.slow
@pytest.mark.parametrize("heartbeat", [True, False])
async def test_a_message_that_ran_out_in_an_unread_reply_does_not_begin(tmp_path, heartbeat):
    service, rival = Service(tmp_path / "output"), Handler()
    mail = service.local.create_queue("mail")

    def polls_of_mail():
        polls = calls(service.local, "ReceiveMessage")
        return [each for each in polls if each.params["QueueUrl"].endswith("/mail")]

    async with service.serving():
        options = {**ONE_AT_A_TIME, "wait_time": 20, "heartbeat": heartbeat}
        worker = await service.start_worker(orders=ONE_AT_A_TIME, mail=options)
        await until(polls_of_mail)
        fill(service.queue, "until told")
        await service.has_printed("began until told")
        fill(mail, "late")
        await mail.wait_for(received=1, timeout=10)
        async with service.rival("mail", rival):
            await mail.wait_for(acked=1, timeout=10)
        await worker.stdin.send_all(b"\n")
        fill(mail, "next")
        await service.has_printed("ended next")
    assert rival.finished == ["late"]
    assert "began late" not in service.output


async def test_a_delete_is_tried_again_however_long_its_first_attempt_was_blocked(
    local_aws, queue, autojump_clock
):
    local_aws.inject("DeleteMessageBatch", Fault.hang())
    fill(queue, "a")
    async with Consumer("orders", succeed, visibility_timeout=3600).running():
        await trio.sleep(1)
        autojump_clock.jump(300)
        await queue.wait_for(acked=1, timeout=10)
    assert queue.statistics().received == 1
