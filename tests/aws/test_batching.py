"""What a `BatchSender` does when more messages are offered than it has room for."""

from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trioruntime import LifecycleError
from trioruntime._messaging.batching import (
    MAX_PENDING_BYTES,
    MAX_PENDING_MESSAGES,
    BatchSender,
)
from trioruntime._messaging.pending import PendingMessage, SendRequest


class Service:
    """Answers each call at once while `answering` is set, and records what it is sent."""

    def __init__(self):
        self.answering = trio.Event()
        self.offered, self.batches, self.results, self.most_pending = [], [], {}, 0
        self.sender = BatchSender(
            "sender",
            self.answer,
            service="SQS",
            max_bytes=2**20,
            strict_order=False,
            observe=lambda *args, **options: None,
        )

    async def answer(self, entries):
        await self.answering.wait()
        self.most_pending = max(self.most_pending, self.sender.pending_count)
        self.batches.append([entry["number"] for entry in entries])
        return [SimpleNamespace(message_id=str(entry["number"])) for entry in entries]

    async def send(self, number, size=1, group=None):
        message = PendingMessage({"number": number}, size, group, SendRequest())
        self.offered.append(number)
        await self.sender.put(message)
        await message.request.wait()
        self.results[number] = message.result

    def sent(self):
        return [number for batch in self.batches for number in batch]


@pytest.mark.parametrize(
    ("size", "group", "room"),
    [
        (1, None, MAX_PENDING_MESSAGES),
        (1, "g", MAX_PENDING_MESSAGES),
        (2**16, None, MAX_PENDING_BYTES // 2**16),
    ],
)
async def test_a_backlog_gives_full_batches_in_order_and_within_bounds(nursery, size, group, room):
    service = Service()
    service.answering.set()
    nursery.start_soon(service.sender.run)
    async with trio.open_nursery() as senders:
        for number in range(5000):
            senders.start_soon(service.send, number, size, group)
    assert len(service.batches) <= 501
    assert service.most_pending == room
    assert service.results == {number: str(number) for number in range(5000)}
    if group:
        assert service.sent() == service.offered


async def test_a_send_that_is_cancelled_while_it_waits_for_room_is_not_sent(
    nursery, autojump_clock
):
    service = Service()
    nursery.start_soon(service.sender.run)
    for number in range(32):
        nursery.start_soon(service.send, number, 2**20)
    await wait_all_tasks_blocked()
    with trio.move_on_after(1):
        await service.send(-1)
    service.answering.set()
    await service.send(32)
    await service.sender.close()
    assert sorted(service.sent()) == list(range(33))


async def test_a_close_refuses_the_sends_that_wait_for_room(nursery):
    service = Service()
    nursery.start_soon(service.sender.run)
    for number in range(34):
        nursery.start_soon(service.send, number, 2**20)
    await wait_all_tasks_blocked()
    nursery.start_soon(service.sender.close)
    await wait_all_tasks_blocked()
    assert [type(result) for result in service.results.values()] == [LifecycleError] * 2
    service.answering.set()
    await wait_all_tasks_blocked()
    assert sorted(service.sent()) == sorted(service.offered[:32])
