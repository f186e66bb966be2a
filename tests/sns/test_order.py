"""A FIFO group reaches a queue or a topic in order, whichever entries of a call AWS fails."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.sqs.helpers import calls
from trioruntime import ConfigError
from trioruntime._messaging.pending import PendingMessage, WaitingMessages
from trioruntime.local import Fault
from trioruntime.sqs import Outgoing, PublishError

NUMBERS = list("01234")


@pytest.mark.parametrize("failures", [1, 4])
@pytest.mark.parametrize("blocking", [False, True])
async def test_sending_the_failed_messages_again_keeps_the_order(
    local_aws, fifo, failures, blocking
):
    local_aws.inject(fifo.operation, Fault.entries({0: "InternalError"}), times=failures)
    items = [Outgoing(body, group="g") for body in NUMBERS]
    async with fifo.publisher().running() as publisher:
        while items:
            try:
                if blocking:
                    await trio.to_thread.run_sync(publisher.send_many_sync, items)
                else:
                    await publisher.send_many(items)
                break
            except PublishError as error:
                pairs = zip(items, error.results, strict=True)
                items = [item for item, result in pairs if isinstance(result, Exception)]
    assert fifo.bodies() == NUMBERS


async def test_concurrent_sends_to_one_group_survive_a_failed_entry(
    local_aws, fifo, autojump_clock
):
    local_aws.inject(fifo.operation, Fault.entries({0: "InternalError"}))
    async with fifo.publisher().running() as publisher, trio.open_nursery() as nursery:
        for body in NUMBERS:
            nursery.start_soon(publisher.send_many, [Outgoing(body, group="g")])
    assert sorted(fifo.bodies()) == NUMBERS


@pytest.mark.parametrize(
    ("groups", "strict_order", "call_count"), [(1, True, 30), (10, True, 3), (1, False, 3)]
)
async def test_groups_share_calls_and_one_group_does_only_on_request(
    local_aws, fifo, groups, strict_order, call_count, autojump_clock
):
    async with fifo.publisher(strict_order=strict_order).running() as publisher:
        await publisher.send_many(Outgoing(str(n), group=str(n % groups)) for n in range(30))
    assert fifo.bodies() == [str(n) for n in range(30)]
    assert len(calls(local_aws, fifo.operation)) == call_count


def test_strict_order_must_be_a_bool(publisher_class):
    with pytest.raises(ConfigError, match="strict_order must be of type bool"):
        publisher_class("events.fifo", strict_order="no")


shapes = st.tuples(
    st.integers(1, 2**20) | st.just(1), st.sampled_from([None, *"abc"]), st.booleans()
)


@given(st.lists(shapes), st.booleans(), st.randoms(use_true_random=False))
def test_batches_fit_the_limits_and_keep_each_group_in_order(shapes, strict_order, random):
    waiting = WaitingMessages(max_bytes=2**20, strict_order=strict_order)
    messages = [
        PendingMessage({}, size, group, None, upload=object() if uploads else None)
        for size, group, uploads in shapes
    ]
    for message in messages:
        waiting.add(message)
    uploading = [message for message in messages if message.upload]
    busy, taken = [], []
    while True:
        while batch := waiting.take_batch():
            groups = [message.group for message in batch if message.group]
            assert len(batch) <= 10
            assert sum(message.size for message in batch) <= 2**20
            assert set(busy).isdisjoint(groups)
            assert len(set(groups)) == len(groups) or not strict_order
            assert not any(message.upload for message in batch)
            busy += dict.fromkeys(groups)
            taken += batch
        if busy and (not uploading or random.random() < 0.5):
            waiting.release(busy.pop(random.randrange(len(busy))))
        elif not uploading:
            break
        elif random.random() < 0.5:
            message = uploading.pop(random.randrange(len(uploading)))
            message.set_uploaded({}, 1)
            waiting.mark_uploaded(message)
        else:
            message = uploading.pop(random.randrange(len(uploading)))
            waiting.discard_upload(message)
            messages.remove(message)
    assert (len(taken), set(taken)) == (len(messages), set(messages))
    for group in "abc":
        in_order = [message for message in messages if message.group == group]
        assert [message for message in taken if message.group == group] == in_order
