"""A well-formed reply with anything in its fields may fail a call, but never a component."""

import json
from contextlib import suppress

import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock

from trioruntime import App, Backoff
from trioruntime.aws import AwsError
from trioruntime.local import Fault, LocalAws
from trioruntime.sqs import Consumer, DeadLetter, Publisher

texts = st.sampled_from(["", "0", "1", "-1", "9" * 5000, "²", "String"]) | st.text(max_size=3)


def shapes(optional=None, **required):
    return st.fixed_dictionaries(required, optional=optional)


messages = shapes(
    MessageId=texts,
    ReceiptHandle=texts,
    Body=texts,
    Attributes=shapes(
        dict.fromkeys(["ApproximateReceiveCount", "SentTimestamp", "MessageGroupId"], texts)
    ),
    MessageAttributes=st.dictionaries(
        texts, shapes({"StringValue": texts | st.none()}, DataType=texts), max_size=1
    ),
)
entries = st.lists(shapes({"SenderFault": st.booleans()}, Id=texts, Code=texts), max_size=2)
batch_replies = shapes({"Successful": entries | st.none(), "Failed": entries | st.none()})
replies = shapes(
    ReceiveMessage=shapes(Messages=st.lists(messages, min_size=1, max_size=3)),
    DeleteMessageBatch=batch_replies,
    ChangeMessageVisibilityBatch=batch_replies,
    SendMessageBatch=batch_replies,
)


async def go_on_after(replies, suffix):
    local = LocalAws()
    settings = {"content_based_deduplication": True} if suffix else {}
    queue, dead = (local.create_queue(name + suffix, **settings) for name in ("orders", "dead"))

    async def handle(body: str):
        if body != "genuine":
            raise RuntimeError("it was made up")

    with local.standing_in():
        publisher, dead_letter = Publisher(queue.name), DeadLetter(dead.name, max_receives=2)
        consumer = Consumer(queue.name, handle, retry=Backoff(1), dead_letter=dead_letter)
        for operation, reply in replies.items():
            local.inject(operation, Fault.reply(200, json.dumps(reply).encode()))
        async with (app := App(publisher, consumer)).running():
            with suppress(AwsError):
                await publisher.send("genuine", group="a")
            queue.send("genuine", group="b")
            await trio.sleep(60)
    assert not queue.messages()
    assert app.statistics().restarts == consumer.statistics().restarts == 0


@given(replies, st.sampled_from(["", ".fifo"]))
def test_a_consumer_and_a_publisher_go_on_after_any_reply(replies, suffix):
    trio.run(go_on_after, replies, suffix, clock=MockClock(autojump_threshold=0))
