"""Behaviour that follows published replies of real SQS and SNS."""

import pytest

from tests.local.helpers import Remote, refused, text
from trioruntime import ConfigError
from trioruntime.local import Fault
from trioruntime.sqs._queue import Address

IDS = {"MessageGroupId": "g", "MessageDeduplicationId": "d"}
DENIED = Fault.error("AccessDenied", status=403)


def without(name):
    return {key: value for key, value in IDS.items() if key != name}


@pytest.fixture
def fifo(local):
    return local.create_queue("orders.fifo")


async def test_a_released_fifo_head_comes_back_while_its_follower_is_in_flight(aws, fifo):
    remote = Remote(aws, fifo.url)
    for body in "abc":
        fifo.send(body, group="g")
    first, _ = await remote.receive(2)
    await remote.hide(first, 0)
    [again] = await remote.receive()
    assert again["Body"] == "a"
    await remote.delete(again)
    assert await remote.bodies() == []


async def test_a_released_fifo_follower_waits_for_the_head(aws, fifo):
    remote = Remote(aws, fifo.url)
    for body in "ab":
        fifo.send(body, group="g")
    first, second = await remote.receive()
    await remote.hide(second, 0)
    assert await remote.bodies() == []
    await remote.delete(first)
    assert await remote.bodies() == ["b"]


@pytest.mark.parametrize("lacking", IDS)
async def test_an_entry_without_a_fifo_id_fails_the_whole_send(aws, fifo, lacking):
    entries = [{"MessageBody": "a"} | IDS, {"MessageBody": "b"} | without(lacking)]
    with refused("InvalidParameterValue"):
        await Remote(aws, fifo.url).batch("SendMessage", *entries)
    assert fifo.messages() == []


async def test_a_forbidden_character_fails_only_its_own_fifo_entry(aws, fifo):
    entries = [{"MessageBody": "\0"} | IDS, {"MessageBody": "b"} | IDS]
    reply = await Remote(aws, fifo.url).batch("SendMessage", *entries)
    assert [each["Id"] for each in reply["Failed"]] == ["0"]
    assert [each.body for each in fifo.messages()] == ["b"]


@pytest.mark.parametrize("lacking", IDS)
async def test_an_entry_without_a_fifo_id_fails_the_whole_publish(local, aws, fifo, lacking):
    topic = local.create_topic("orders.fifo")
    topic.subscribe(fifo)
    entries = [{"Id": "0", "Message": "a"} | IDS, {"Id": "1", "Message": "b"} | without(lacking)]
    with refused("InvalidParameter"):
        await aws.call(
            "sns", "PublishBatch", TopicArn=topic.arn, PublishBatchRequestEntries=entries
        )
    assert fifo.messages() == []


@pytest.mark.parametrize(
    "policy", [{"a.b.c": ["paid"]}, {"a": {"b.c": ["paid"]}}, {"a": {"b": {"c": ["paid"]}}}]
)
@pytest.mark.parametrize(
    ("body", "delivered"),
    [
        ({"a": {"b": {"c": "paid"}}}, 1),
        ({"a.b.c": "paid"}, 1),
        ({"a.b": [{"c": "new"}, {"c": "paid"}]}, 1),
        ({"a": {"b": {"c": "new"}}}, 0),
        ({"a": {"b": "paid"}}, 0),
        ({"a": {"bc": "paid"}}, 0),
    ],
)
def test_a_dotted_key_and_a_nested_one_are_the_same_path(local, queue, policy, body, delivered):
    topic = local.create_topic("orders")
    topic.subscribe(queue, filter_policy=policy, filter_on_body=True)
    topic.send(body)
    assert len(queue.messages()) == delivered


@pytest.mark.parametrize("pattern", ["*", ".*", "All"])
async def test_a_wildcard_asks_for_every_attribute(remote, pattern):
    attributes = {"kind": text("paid"), "shop.id": text("7")}
    await remote.send("a", MessageAttributes=attributes)
    [message] = await remote.receive(MessageAttributeNames=[pattern])
    assert message["MessageAttributes"] == attributes


async def test_subscribing_again_with_the_default_scope_returns_the_same_arn(local, aws, queue):
    request = {"TopicArn": local.create_topic("t").arn, "Protocol": "sqs", "Endpoint": queue.arn}

    async def subscribe(**attributes):
        reply = await aws.call("sns", "Subscribe", **request, Attributes=attributes)
        return reply["SubscriptionArn"]

    assert await subscribe() == await subscribe(FilterPolicyScope="MessageAttributes")
    with refused("InvalidParameter"):
        await subscribe(FilterPolicyScope="MessageBody")


async def test_an_operation_can_be_denied_on_one_queue_before_its_entries_are_checked(
    local, aws, queue, remote
):
    dead = local.create_queue("dead")
    local.inject("SendMessageBatch", DENIED, times=None, queue=queue)
    for entries in ([{"MessageBody": "a"}], [{"MessageBody": "\0"}], []):
        with refused("AccessDenied"):
            await remote.batch("SendMessage", *entries)
    await Remote(aws, dead.url).batch("SendMessage", {"MessageBody": "a"})
    assert (len(queue.messages()), len(dead.messages())) == (0, 1)


async def test_a_call_to_another_queue_does_not_use_up_a_fault(local, aws, queue, fifo):
    local.inject("*", DENIED, queue="orders")
    await aws.call("sqs", "GetQueueUrl", QueueName=fifo.name)
    with refused("AccessDenied"):
        await aws.call("sqs", "GetQueueUrl", QueueName=queue.name)


def test_a_fault_that_no_call_to_the_queue_could_get_is_refused(local, queue):
    with pytest.raises(ConfigError, match="a queue's name"):
        local.inject("SendMessage", DENIED, queue=queue.url)
    with pytest.raises(ConfigError, match="one of SQS"):
        local.inject("Publish", DENIED, queue=queue)


async def test_a_receive_asks_for_sequence_numbers_only_on_a_fifo_queue(local, aws, queue, fifo):
    for body in "ab":
        fifo.send(body, group="g")
    first, second = await (await Address.parse("test", fifo.url).resolve(aws)).receive(10, 0, 30)
    assert int(first.attributes.sequence_number) < int(second.attributes.sequence_number)
    await (await Address.parse("test", queue.url).resolve(aws)).receive(10, 0, 30)
    assert "SequenceNumber" not in local.calls[-1].params["MessageSystemAttributeNames"]
