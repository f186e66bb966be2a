"""SQS's rules that moto leaves out."""

import pytest
import trio

from tests.local.helpers import FIFO, Remote, refused, text
from trioruntime.local._sqs import receive

INVALID = "InvalidParameterValue"


@pytest.mark.parametrize(
    ("code", "params"),
    [
        ("MissingParameter", {"MessageBody": ""}),
        ("InvalidMessageContents", {"MessageBody": "a\x00"}),
        ("InvalidMessageContents", {"MessageBody": "\uffff"}),
        (INVALID, {"MessageAttributes": {"a": text("\x01")}}),
        (INVALID, {"MessageBody": 5}),
        (INVALID, {"DelaySeconds": 901}),
        (INVALID, {"MessageGroupId": "a b"}),
        (INVALID, {"MessageGroupId": "g" * 129}),
        (INVALID, {"MessageDeduplicationId": "only-for-fifo"}),
        (INVALID, {"MessageSystemAttributes": {"Other": text("a")}}),
        (INVALID, {"MessageAttributes": {f"a{n}": text("a") for n in range(11)}}),
        *(
            (INVALID, {"MessageAttributes": {name: text("a")}})
            for name in ("", "aWs.a", "Amazon.a", ".a", "a.", "a..b", "é", "a" * 257)
        ),
        *(
            (INVALID, {"MessageAttributes": {"a": value}})
            for value in (text(""), text("a", "Text"), text("a", "Binary"))
        ),
        *(
            (INVALID, {"MessageAttributes": {"a": text(number, "Number")}})
            for number in ("nan", "1e127", "1e-129", "1" * 39)
        ),
    ],
)
async def test_a_bad_message_is_refused_and_costs_its_neighbours_nothing(remote, code, params):
    bad = {"MessageBody": "a"} | params
    with refused(code):
        await remote.call("SendMessage", **bad)
    if bad["MessageBody"] != 5:  # A wrong type fails the whole request.
        reply = await remote.batch("SendMessage", bad, {"MessageBody": "good"})
        assert [(each["Id"], each["Code"]) for each in reply["Failed"]] == [("0", code)]
        assert await remote.bodies() == ["good"]


async def test_size_counts_utf8_bytes_and_attributes(remote):
    attributes = {"ab": text("cd")}
    body = "é" * ((2**20 - len("abStringcd")) // 2)
    await remote.send(body, MessageAttributes=attributes)
    with refused(INVALID):
        await remote.send(body + "a", MessageAttributes=attributes)


async def test_a_queue_can_have_a_lower_size_limit(aws):
    remote = await Remote.create(aws, MaximumMessageSize="1024")
    await remote.send("a" * 1024)
    with refused(INVALID):
        await remote.send("a" * 1025)


async def test_visibility_ends_twelve_hours_after_the_receive(remote, queue, autojump_clock):
    queue.send("a")
    [message] = await remote.receive()
    await trio.sleep(10)
    with refused(INVALID):
        await remote.hide(message, 43_191)
    await remote.hide(message, 43_190)
    await queue.wait_for(visible=1, timeout=50_000)
    assert trio.current_time() == 43_200


async def test_a_stale_handle_succeeds_without_deleting(remote, queue):
    queue.send("a")
    [stale] = await remote.receive(VisibilityTimeout=0)
    [latest] = await remote.receive()
    await remote.delete(stale)
    assert await remote.levels() == (0, 1, 0)
    await remote.delete(latest)
    await remote.delete(latest)
    assert queue.statistics().acked == 1
    with refused(INVALID):
        await remote.hide(latest, 5)


async def test_an_old_handle_changes_visibility_on_a_standard_queue(remote, queue):
    queue.send("a")
    [old] = await remote.receive(VisibilityTimeout=0)
    await remote.receive()
    await remote.hide(old, 0)
    assert await remote.bodies() == ["a"]


async def test_a_released_message_can_be_hidden_again(remote, queue, autojump_clock):
    queue.send("a")
    [message] = await remote.receive()
    await remote.hide(message, 0)
    await remote.hide(message, 5)
    assert await remote.bodies(WaitTimeSeconds=20) == ["a"]
    assert trio.current_time() == 5


@pytest.mark.parametrize("operation", ["DeleteMessage", "ChangeMessageVisibility"])
async def test_a_stale_fifo_handle_has_another_code_in_a_batch(aws, operation):
    remote = await Remote.create(aws, **FIFO)
    await remote.send("a", MessageGroupId="g")
    [message] = await remote.receive(VisibilityTimeout=0)
    entry = {"ReceiptHandle": message["ReceiptHandle"], "VisibilityTimeout": 5}
    with refused(INVALID):
        await remote.call(operation, **entry)
    [failed] = (await remote.batch(operation, entry))["Failed"]
    assert (failed["Code"], failed["SenderFault"]) == ("ReceiptHandleIsInvalid", True)


def test_an_empty_attribute_value_is_refused_in_the_words_of_sqs(queue):
    with pytest.raises(ValueError, match="'note' must contain a non-empty value of type 'String'"):
        queue.send("a", attributes={"note": ""})


async def test_an_expired_handle_still_deletes(remote, queue):
    queue.send("a")
    [message] = await remote.receive(VisibilityTimeout=0)
    await remote.delete(message)
    assert await remote.receive() == []


async def test_a_fifo_queue_refuses_an_expired_handle(aws):
    remote = await Remote.create(aws, **FIFO)
    await remote.send("a", MessageGroupId="g")
    [message] = await remote.receive(VisibilityTimeout=0)
    with refused(INVALID) as caught:
        await remote.delete(message)
    assert "expired" in str(caught.value)
    assert await remote.bodies() == ["a"]


async def test_a_handle_is_good_only_for_its_own_queue(aws, remote, queue):
    queue.send("a")
    [message] = await remote.receive()
    with refused("ReceiptHandleIsInvalid"):
        await (await Remote.create(aws)).delete(message)


async def test_a_fifo_message_has_no_delay_of_its_own(aws):
    remote = await Remote.create(aws, **FIFO)
    with refused(INVALID):
        await remote.send("a", MessageGroupId="g", DelaySeconds=1)


async def test_too_many_messages_in_flight_stop_the_receives(remote, queue, monkeypatch):
    monkeypatch.setattr(receive, "MAX_IN_FLIGHT", 1)
    queue.send("a")
    await remote.receive()
    with refused("OverLimit"):
        await remote.receive()


@pytest.mark.parametrize(
    ("code", "attributes"),
    [
        ("InvalidAttributeName", {"Colour": "red"}),
        ("InvalidAttributeName", {"ContentBasedDeduplication": "true"}),
        ("InvalidAttributeValue", {"VisibilityTimeout": "43201"}),
        ("InvalidAttributeValue", {"DelaySeconds": "soon"}),
        (INVALID, {"RedrivePolicy": "[]"}),
        (INVALID, {"RedrivePolicy": '{"deadLetterTargetArn": "a", "maxReceiveCount": 0}'}),
        (INVALID, {"RedrivePolicy": '{"deadLetterTargetArn": "nowhere"}'}),
    ],
)
async def test_bad_queue_attributes_change_nothing(aws, remote, code, attributes):
    before = await remote.attributes()
    with refused(code):
        await Remote.create(aws, **attributes)
    with refused(code):
        await remote.call("SetQueueAttributes", Attributes=attributes)
    assert await remote.attributes() == before
