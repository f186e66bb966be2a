"""`Message.event_id`, and the attributes that a handler does not see."""

import json

import pytest

from trioruntime.testing import message

EVENT_ID = "trioruntime.event_id"
EVENT = {"id": "bridge", "detail-type": "Paid", "source": "shop", "detail": {"order": 7}}


def sns(body, **fields):
    envelope = {"Type": "Notification", "TopicArn": "arn", "MessageId": "sns"}
    return envelope | {"Message": json.dumps(body)} | fields


def stamp(value, kind="String"):
    return {EVENT_ID: {"Type": kind, "Value": value}}


@pytest.mark.parametrize(
    ("body", "attributes", "expected"),
    [
        ("text", {}, "sqs"),
        ({"id": "order-7"}, {}, "sqs"),
        ("text", {EVENT_ID: "sender"}, "sender"),
        ("text", {EVENT_ID: b"binary"}, "sqs"),
        (EVENT, {}, "bridge"),
        (EVENT, {EVENT_ID: "sender"}, "sender"),
        (EVENT | {"detail": {"score": float("nan")}}, {}, "bridge"),
        (EVENT | {"id": ""}, {}, "sqs"),
        (EVENT | {"id": 7}, {}, "sqs"),
        ({"id": "order-7", "detail-type": "Paid"}, {}, "sqs"),
        (sns("text"), {}, "sns"),
        (sns(EVENT), {}, "bridge"),
        (sns(EVENT, MessageAttributes=stamp("sender")), {}, "sender"),
        (sns("text", MessageAttributes=stamp("YQ==", "Binary")), {}, "sns"),
        (sns("text", MessageAttributes=[]), {}, "sns"),
        (sns("text", MessageId=None), {}, "sqs"),
        (sns("text", Timestamp="soon"), {}, "sqs"),
        (sns("text", Type="SubscriptionConfirmation"), {}, "sqs"),
        pytest.param('{"detail-type":1,"detail":' + "[" * 100_000, {}, "sqs", id="deep"),
    ],
)
def test_the_event_id_is_the_one_that_most_copies_share(body, attributes, expected):
    assert message(body, attributes=attributes, id="sqs").event_id == expected


def test_a_handler_sees_none_of_our_own_attributes():
    attributes = {EVENT_ID: "1", "trioruntime.dead_letter": "{}", "trioruntime": "a", "kind": "b"}
    assert message("x", attributes=attributes).attributes == {"trioruntime": "a", "kind": "b"}
