"""Whatever is in an envelope, it opens or gives a `DecodeError` that quotes none of it."""

import json
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sqs.test_bodies import Order
from trioruntime._messaging.envelopes import NothingToHandle, unwrapper_for
from trioruntime._messaging.wire import Received
from trioruntime.sqs import DecodeError, EventBridge, Router, S3Event, Sns

SECRET = "hunter2"
TIME = "2026-01-02T03:04:05.000Z"

texts = st.text(max_size=8).map(lambda text: SECRET + text)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.just(SECRET + "\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


class Quoted(list):
    """Holds one value, which travels as JSON inside a string."""


def order(sku=SECRET):
    return {"id": 1, "sku": sku, "type": "order"}


def s3(key=SECRET):
    entity = {"bucket": {"name": "photos"}, "object": {"key": quote_plus(key), "size": 1}}
    return {"Records": [{"eventName": "ObjectCreated:Put", "eventTime": TIME, "s3": entity}]}


def sns(inner):
    return {
        "Type": "Notification",
        "TopicArn": "arn:t",
        "Timestamp": TIME,
        "Message": Quoted([inner]),
        "MessageAttributes": {SECRET: {"Type": "Binary", "Value": "/w=="}},
    }


def event(inner):
    return {"detail": inner, "detail-type": "a", "source": "b", "time": TIME, "resources": ["c"]}


def dump(tree):
    def plain(node):
        if isinstance(node, Quoted):
            return dump(node[0])
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items()}
        return [plain(item) for item in node] if isinstance(node, list) else node

    return json.dumps(plain(tree))


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def received(body):
    return Received("id", "handle", body)


def opener(annotation):
    return lambda body: unwrapper_for(annotation)(body, received(body))


def route(body):
    def handler(order: Order): ...

    chosen = Router({"order": handler}, field="type").select(received(body))
    return chosen.decode(body, received(body))


# How to open it, how to make it around some text, and where that text comes out.
CASES = {
    "Sns": (opener(Sns[Order]), lambda text: sns(order(text)), lambda got: got.message.sku),
    "S3Event": (opener(S3Event), s3, lambda got: got.records[0].key),
    "Sns[S3Event]": (
        opener(Sns[S3Event]),
        lambda text: sns(s3(text)),
        lambda got: got.message.records[0].key,
    ),
    "Sns[EventBridge]": (
        opener(Sns[EventBridge[Order]]),
        lambda text: sns(event(order(text))),
        lambda got: got.message.detail.sku,
    ),
    "Router": (route, lambda text: sns(order(text)), lambda got: got.sku),
}
each_envelope = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def expect_no_leak(open_body, body):
    try:
        open_body(body)
    except (DecodeError, NothingToHandle) as error:
        assert SECRET not in str(error)


@each_envelope
@given(text=st.text())
def test_any_text_comes_out_as_it_went_in(case, text):
    open_body, make, find = case
    assert find(open_body(dump(make(text)))) == text


@each_envelope
@given(data=st.data())
def test_any_field_may_be_missing_or_wrong(case, data):
    open_body, make, _ = case
    spots = list(places(tree := make(SECRET)))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if isinstance(node, dict) and data.draw(st.booleans()):
        del node[key]
    else:
        node[key] = data.draw(texts | values)
    expect_no_leak(open_body, dump(tree))


@each_envelope
@given(at=st.floats(0, 1), cut=st.integers(0, 300), noise=st.text(max_size=4))
def test_any_stretch_of_the_body_may_be_garbled(case, at, cut, noise):
    open_body, make, _ = case
    body = dump(make(SECRET))
    start = int(at * len(body))
    expect_no_leak(open_body, body[:start] + noise + body[start + cut :])
