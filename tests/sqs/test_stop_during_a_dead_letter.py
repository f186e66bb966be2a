"""A stop that comes while a FIFO message is on its way to the dead-letter queue."""

import pytest
import trio

from tests.sqs.helpers import Handler, fill
from trioruntime.local import Fault
from trioruntime.sqs import BatchConsumer, Consumer, Message


class Orders:
    """A group that is running out of receives. Its first message takes *seconds* to move."""

    def __init__(self, local_aws, seconds):
        self.dead = local_aws.create_queue("dead.fifo")
        self.queue = local_aws.create_queue(
            "orders.fifo", dead_letter_queue=self.dead, max_receives=5
        )
        fill(self.queue, "bad", "good", group="A")
        for stored in self.queue._store.messages.values():
            stored.receive_count = 2
        local_aws.inject("SendMessageBatch", Fault.slow(seconds), queue=self.dead)
        self.handled, self.rejected = [], trio.Event()

    async def handle(self, messages: list[Message[str]]):
        for message in messages:
            if message.body == "bad":
                message.reject("no such product")
                self.rejected.set()
            else:
                self.handled.append(message.body)

    async def run_until_rejected(self, **options):
        consumer = BatchConsumer("orders.fifo", self.handle, finish_polls=False, **options)
        async with consumer.running():
            await self.rejected.wait()
            await trio.sleep(0.5)


async def test_the_drain_handles_a_follower_that_cannot_go_back(local_aws, autojump_clock):
    orders = Orders(local_aws, seconds=2)
    await orders.run_until_rejected()
    assert orders.handled == ["good"]
    assert [message.body for message in orders.dead.messages()] == ["bad"]
    assert orders.queue.messages() == []


@pytest.mark.parametrize("shutdown_timeout", [1, 15])
async def test_the_other_consumers_of_the_process_go_on(
    local_aws, shutdown_timeout, autojump_clock
):
    orders, other, handler = Orders(local_aws, seconds=2), local_aws.create_queue("b"), Handler()
    async with Consumer("b", handler).running():
        await orders.run_until_rejected(shutdown_timeout=shutdown_timeout)
        assert len(orders.dead.messages()) == 1
        other.send("b")
        await other.wait_for(acked=1, timeout=1)
    assert handler.finished == ["b"]
