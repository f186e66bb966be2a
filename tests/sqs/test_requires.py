import trio

from tests.sqs.helpers import Handler, calls, counts, fill
from trioruntime import App, Component
from trioruntime.sqs import Consumer, DeadLetter


class Dependency(Component):
    up = True

    async def check(self):
        await trio.sleep(0.01)
        if not self.up:
            raise OSError("down")


async def test_nothing_is_polled_until_what_it_requires_is_up(local_aws, queue, autojump_clock):
    db = Dependency()
    db.up = False
    fill(queue, "a")
    async with App(db, Consumer("orders", Handler(), requires=[db])).running():
        await trio.sleep(100)
        assert calls(local_aws, "ReceiveMessage") == []
        db.up = True
        await queue.wait_for(acked=1, timeout=1.2)


async def test_an_outage_costs_a_message_one_receive_at_most(queue, autojump_clock, caplog):
    async def handler(message):
        receives.append(message.receive_count)
        db.up &= len(receives) != 15
        await trio.sleep(0.001)
        if not db.up:
            raise OSError("down")

    db, receives = Dependency(), []
    fill(queue, *map(str, range(100)))
    async with App(db, Consumer("orders", handler, retry=0, requires=[db])).running():
        await trio.sleep(600)
        assert len(receives) <= 20
        db.up = True
        await queue.wait_for(acked=100, timeout=2)
    assert max(receives) == 2
    assert caplog.text.count("stopped polling") == 1


async def test_what_an_open_poll_brings_in_an_outage_waits_and_is_released(queue, autojump_clock):
    db, handler = Dependency(), Handler()
    async with App(db, Consumer("orders", handler, requires=[db])).running():
        await trio.sleep(0.5)
        db.up = False
        await trio.sleep(2)
        fill(queue, "a")
        await trio.sleep(100)
        assert counts(queue) == (0, 1, 0)
    assert (handler.started, counts(queue)) == ([], (1, 0, 0))


async def test_a_known_outage_is_no_try_even_if_the_next_check_passes(
    local_aws, queue, autojump_clock
):
    async def handler(message):
        attempts.append(message.attempt)
        if len(attempts) == 1:
            db.up = False
            await trio.sleep(1.5)  # A health check fails meanwhile.
            db.up = True
            raise OSError("down")

    db, attempts, dead = Dependency(), [], local_aws.create_queue("dead")
    fill(queue, "a")
    dead_letter = DeadLetter("dead", max_receives=1)
    consumer = Consumer("orders", handler, requires=[db], dead_letter=dead_letter)
    async with App(db, consumer).running():
        await queue.wait_for(acked=1, timeout=5)
    assert (attempts, dead.messages()) == ([1, 1], [])
