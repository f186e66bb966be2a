import trio

from tests.sqs.helpers import Handler, counts, fill
from trioruntime.local import Fault
from trioruntime.sqs import Consumer


def fill_groups(fifo, *bodies):
    for body in bodies:
        fifo.send(body, group=body[0])


async def test_a_group_runs_serially_and_groups_side_by_side(fifo, autojump_clock):
    fill_groups(fifo, *(f"{group}{n:02}:1" for n in range(15) for group in "ABC"))
    handler = Handler()
    async with Consumer("orders.fifo", handler).running():
        await fifo.wait_for(acked=45, timeout=30)
    for group in "ABC":
        finished = [body for body in handler.finished if body[0] == group]
        assert finished == [f"{group}{n:02}:1" for n in range(15)]
    assert handler.most_running == 3


async def test_a_failure_releases_its_group_and_spares_the_others(fifo, autojump_clock):
    fill_groups(fifo, "A1", "A2", "B1")
    handler = Handler(failing=["A1"])
    async with Consumer("orders.fifo", handler, retry=2).running():
        await fifo.wait_for(acked=3, timeout=3)
    assert handler.finished == ["B1", "A1", "A2"]
    assert handler.started.count("A2") == 1


async def test_a_body_that_does_not_decode_fails_in_its_turn(fifo, autojump_clock):
    seen = []

    async def handler(number: int):
        seen.append(number)

    fill(fifo, "1", "junk", "3", group="A")
    async with Consumer("orders.fifo", handler).running():
        await trio.sleep(10)
    assert seen == [1]
    assert [message.body for message in fifo.messages()] == ["junk", "3"]


async def test_a_group_does_not_wait_for_a_batch_of_deletes_to_fill(fifo, autojump_clock):
    fill_groups(fifo, *(f"A{n}" for n in range(20)))
    async with Consumer("orders.fifo", Handler(), concurrency=1).running():
        await fifo.wait_for(acked=20, timeout=0.04)


async def test_no_delete_overtakes_a_failing_one_of_its_group(local_aws, fifo, autojump_clock):
    fill_groups(fifo, "A1", "A2:0.2", "B1:0.3")
    local_aws.inject("DeleteMessageBatch", Fault.hang())
    handler = Handler()
    async with Consumer("orders.fifo", handler).running():
        await trio.sleep(5)
        assert handler.finished == ["A1", "A2:0.2", "B1:0.3"]
        # A kill now would bring back both, and not the older one alone.
        assert [message.body for message in fifo.messages()] == ["A1", "A2:0.2"]
        await fifo.wait_for(acked=3, timeout=10)


async def test_the_stop_releases_the_rest_of_a_group(fifo, autojump_clock):
    fill_groups(fifo, "A1:1", "A2:1", "A3:1")
    handler = Handler()
    async with Consumer("orders.fifo", handler).running():
        await handler.has_started(1)
    assert handler.finished == ["A1:1"]
    assert counts(fifo) == (2, 0, 1)


async def test_groups_on_a_standard_queue_impose_no_order(queue, autojump_clock):
    fill(queue, "a:1", "b:1", group="tenant")
    handler = Handler()
    async with Consumer("orders", handler).running():
        await queue.wait_for(acked=2)
    assert handler.most_running == 2


async def test_a_message_that_fails_just_as_it_comes_again_is_not_overtaken(fifo, autojump_clock):
    started, came_again = [], trio.Event()

    def observer(seen):
        if seen.stage == "receive" and started:
            came_again.set()

    async def handler(body: str):
        started.append(body)
        if started == ["A1"]:
            fill_groups(fifo, "A2")
            await came_again.wait()  # Its visibility runs out, and it arrives with A2 behind it.
            raise RuntimeError("too late")

    fill_groups(fifo, "A1")
    options = {"heartbeat": False, "on_lease_lost": "continue", "retry": 1}
    async with Consumer("orders.fifo", handler, observers=[observer], **options).running():
        await fifo.wait_for(acked=2, timeout=120)
    assert started == ["A1", "A1", "A2"]
