"""What a backlog costs in the turns of other tasks, in lines of the log and in calls."""

import itertools

import trio

from tests.sqs.helpers import calls, counts, fill, succeed
from trioruntime.sqs import Consumer, Message


async def test_other_tasks_run_between_slow_decodings(queue, autojump_clock):
    def decode(body):
        autojump_clock.jump(0.01)
        decoded_in.append(turn)
        return body

    turn, decoded_in = 0, []
    fill(queue, *range(200))
    async with Consumer("orders", succeed, decode=decode, concurrency=200).running():
        while len(decoded_in) < 200:
            turn += 1
            assert turn < 100_000
            await trio.lowlevel.checkpoint()
        await queue.wait_for(acked=200)
    # Trio runs the tasks of one turn in any order, so the converter may run twice in a row.
    assert max(len(list(run)) for _, run in itertools.groupby(decoded_in)) <= 6


async def test_repeated_failures_are_summed_up_with_their_count(
    queue, observations, caplog, autojump_clock
):
    async def handle(body: int):
        if body == 999:
            raise KeyError("another kind")
        raise ConnectionError("refused")

    fill(queue, *range(1001))
    async with Consumer("orders", handle, retry=900, observers=[observations]).running():
        await trio.sleep(10)
    in_full = [record.exc_info[0] for record in caplog.records if record.exc_info]
    assert in_full == [ConnectionError] * 5 + [KeyError]
    assert "the same ConnectionError has occurred 1000 times" in caplog.text
    assert len(caplog.records) < 20
    assert observations.total("failure", "failure") == 1001


async def test_a_failure_is_logged_in_full_again_after_a_minute(queue, caplog, autojump_clock):
    async def handle(body: int):
        raise ConnectionError("refused")

    fill(queue, *range(7))
    async with Consumer("orders", handle, retry=100).running():
        await trio.sleep(150)
    kinds = ["traceback" if each.exc_info else "7 times" in each.message for each in caplog.records]
    assert kinds == (["traceback"] * 5 + [True]) * 2


async def defer(message: Message[str]):
    message.defer(900)


async def test_deferrals_share_their_calls(local_aws, queue, autojump_clock):
    fill(queue, *range(200))
    async with Consumer("orders", defer).running():
        await queue.wait_for(acked=200)
    assert sorted(int(each.body) for each in queue.messages()) == list(range(200))
    assert counts(queue)[0] == 0
    assert len(local_aws.calls) / 200 < 0.35


async def test_the_copies_of_large_bodies_are_split_to_fit_a_call(
    local_aws, queue, caplog, autojump_clock
):
    bodies = [str(number) + "é" * 200_000 for number in range(10)]
    originals = fill(queue, *bodies)
    async with Consumer("orders", defer).running():
        await queue.wait_for(acked=10, timeout=1)
    assert sorted(each.body for each in queue.messages()) == bodies
    assert not {each.id for each in queue.messages()} & set(originals)
    assert [len(call.params["Entries"]) for call in calls(local_aws, "SendMessageBatch")] == [2] * 5
    assert "could not" not in caplog.text


async def test_a_deferred_copy_is_the_same_event_and_has_had_no_try(queue, autojump_clock):
    async def handle(message: Message[str]):
        seen.append((message.event_id, message.attempt, dict(message.attributes)))
        if len(seen) < 3:
            message.defer(900)

    seen, [original] = [], fill(queue, "a")
    async with Consumer("orders", handle).running():
        await queue.wait_for(acked=3, timeout=2000)
    assert seen == [(original, 1, {})] * 3
