import gc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.local.helpers import Remote, refused
from trioruntime.aws import AwsClient
from trioruntime.local import LocalAws, LocalMessage, QueueStatistics
from trioruntime.local._sqs.heap import Heap
from trioruntime.local._sqs.ordering import MessageGroup, StoredMessage


async def test_snapshots_show_what_was_sent_in_order(remote, queue):
    first = queue.send({"id": 1}, attributes={"a": "x", "b": b"\0", "c": 1.5}, group="g")
    queue.send("plain")
    queue.send("later", delay=900)
    await remote.receive(1)
    assert queue.messages()[0] == LocalMessage(
        id=first,
        body='{"id":1}',
        attributes={"a": "x", "b": b"\0", "c": "1.5"},
        group="g",
        receive_count=1,
        visible=False,
    )
    assert [(m.body, m.visible) for m in queue.messages()[1:]] == [
        ("plain", True),
        ("later", False),
    ]
    assert queue.statistics() == QueueStatistics(
        visible=1, hidden=1, delayed=1, sent=3, received=1, acked=0, redriven=0
    )


def test_equal_fifo_sends_get_distinct_ids_in_every_run():
    queues = [LocalAws().create_queue("orders.fifo") for _ in range(2)]
    first, second = ([queue.send("a", group="g") for _ in range(3)] for queue in queues)
    assert len({*first, *second}) == 6


async def test_a_duplicate_is_delivered_once_and_outdates_the_old_handle(remote, queue):
    message_id = queue.send("a")
    with pytest.raises(ValueError, match="no hidden message"):
        queue.duplicate(message_id)
    [first] = await remote.receive()
    queue.duplicate(message_id)
    await remote.hide(first, 60)
    [second] = await remote.receive()
    assert await remote.receive() == []
    await remote.delete(first)
    assert queue.statistics().acked == 0
    await remote.delete(second)
    assert queue.statistics().acked == 1


async def test_a_redriven_fifo_message_keeps_its_id_and_frees_its_group(local, aws):
    dead = local.create_queue("dead.fifo")
    queue = local.create_queue("orders.fifo", dead_letter_queue="dead.fifo", max_receives=2)
    remote, poison = Remote(aws, queue.url), queue.send("poison", group="g")
    queue.send("next", group="g")
    bodies = [await remote.bodies(1, VisibilityTimeout=0) for _ in range(3)]
    assert bodies == [["poison"], ["poison"], ["next"]]
    assert queue.statistics().redriven == 1
    [message] = await Remote(aws, dead.url).receive()
    assert message["MessageId"] == poison
    assert message["Attributes"]["DeadLetterQueueSourceArn"] == queue.arn


async def test_a_queue_is_made_on_lookup_only_if_asked(aws):
    with refused("QueueDoesNotExist"):
        await aws.call("sqs", "GetQueueUrl", QueueName="orders")
    local = LocalAws(region="eu-west-1", auto_create=True)
    with local.standing_in():
        async with AwsClient() as client:
            await client.call("sqs", "GetQueueUrl", QueueName="orders.fifo")
    assert local.queues["orders.fifo"].arn == "arn:aws:sqs:eu-west-1:000000000000:orders.fifo"


async def test_queues_are_listed_page_by_page(local, aws):
    urls = [local.create_queue(name).url for name in "abc"]
    first = await aws.call("sqs", "ListQueues", MaxResults=2)
    rest = await aws.call("sqs", "ListQueues", MaxResults=2, NextToken=first["NextToken"])
    assert (first["QueueUrls"], rest) == (urls[:2], {"QueueUrls": urls[2:]})


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a b", {}, "QueueName"),
        ("a", {"visibility_timeout": 0.5}, "visibility_timeout"),
        ("a", {"delay": 901}, "DelaySeconds"),
        ("a", {"dead_letter_queue": "absent"}, "'absent' does not exist"),
        ("a.fifo", {"dead_letter_queue": "orders"}, "same kind"),
        ("orders", {"delay": 1}, "already exists"),
    ],
)
def test_a_bad_queue_is_refused_with_the_cause(local, queue, name, options, cause):
    with pytest.raises(ValueError, match=cause):
        local.create_queue(name, **options)
    assert dict(local.queues) == {"orders": queue}


@pytest.mark.parametrize("name", ["orders", "orders.fifo"])
async def test_nothing_is_kept_of_deleted_messages(local, aws, name):
    def kept():
        gc.collect()
        return sum(type(each) in (StoredMessage, MessageGroup) for each in gc.get_objects())

    queue = local.create_queue(name)
    remote = Remote(aws, queue.url)
    queue.send("stays at the front", group="stuck")
    await remote.receive()
    before = kept()
    for group in range(100):
        queue.send("a", group=str(group))
        await remote.delete(*await remote.receive())
    assert kept() - before <= 2


@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.integers(0, 5))))
def test_the_heap_always_offers_the_lowest_rank_that_came_first(steps):
    heap, model = Heap(), {}
    for member, rank in steps:
        model.pop(member, None)
        if rank is None:
            heap.discard(member)
        else:
            heap.put(member, rank)
            model[member] = rank
        assert (heap.first() if heap else None) == min(model, key=model.get, default=None)
