"""`Message.attempt` and `Message.dead_letter`, from a consumer and from `testing.message`."""

import pytest
import trio

from tests.sqs.helpers import fail, fill
from trioruntime import testing
from trioruntime.sqs import Consumer, DeadLetter, Message

NOTE = "trioruntime.dead_letter"


async def test_attempt_counts_a_failure_but_not_a_try_that_the_stop_cut_short(
    local_aws, autojump_clock
):
    async def handle(message: Message[str]):
        attempts.append(message.attempt)
        if len(attempts) == 2:
            await trio.sleep_forever()
        if len(attempts) < 4:
            raise OSError("no stock")

    dead, attempts = local_aws.create_queue("dead"), []
    queue = local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=5)
    fill(queue, "a")
    for _ in range(2):
        async with Consumer("orders", handle, retry=1, shutdown_timeout=10).running():
            await trio.sleep(10)
    assert attempts == [1, 2, 2, 3]


async def test_a_dead_letter_shows_its_note_apart_from_its_attributes(
    local_aws, queue, autojump_clock
):
    async def inspect(message: Message[str]):
        seen.append(message)

    dead, seen = local_aws.create_queue("dead"), []
    original = queue.send("a", attributes={"tenant": "7"})
    limit = DeadLetter("dead", max_receives=2)
    async with Consumer("orders", fail, retry=0, dead_letter=limit).running():
        await queue.wait_for(acked=1)
    async with Consumer("dead", inspect).running():
        await dead.wait_for(acked=1)
    [message] = seen
    note = {"reason": "RuntimeError: out of stock", "message_id": original, "receive_count": 2}
    assert note.items() <= message.dead_letter.items()
    assert (message.attributes, message.attempt) == ({"tenant": "7"}, 1)


def test_a_tests_message_has_an_attempt_which_is_its_receive_count_by_default():
    assert testing.message("a").attempt == 1
    assert testing.message("a", receive_count=3).attempt == 3
    message = testing.message("a", receive_count=3, attempt=2)
    assert (message.receive_count, message.attempt) == (3, 2)


def test_a_tests_message_is_a_dead_letter_if_it_has_the_attribute():
    assert testing.message("a").dead_letter is None
    message = testing.message("a", attributes={NOTE: '{"reason": "no stock"}'})
    assert (message.dead_letter, message.attributes) == ({"reason": "no stock"}, {})


@pytest.mark.parametrize("note", ["junk", "[1]", b"\xff", b'{"a": "\xff"}', '{"a":' + "[" * 10_000])
def test_a_note_that_cannot_be_read_is_no_note(note):
    assert testing.message("a", attributes={NOTE: note}).dead_letter is None
