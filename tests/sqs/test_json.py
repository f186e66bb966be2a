"""What the standard library's JSON can carry through SQS can be sent and read."""

import collections
import dataclasses
import enum
import json
import math
import re
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.sqs.test_bodies import Order, OrderDict, OrderModel, OrderStruct, received_as
from tests.sqs.test_envelope_fuzz import opener, received
from tests.sqs.test_envelopes import in_sns
from trioruntime import testing
from trioruntime._messaging.outgoing import SendLimits
from trioruntime.sqs import (
    DecodeError,
    EventBridge,
    InvalidMessage,
    Outgoing,
    Publisher,
    Router,
    Sns,
)

NAN, INF = math.nan, math.inf


class Text(str):
    def __str__(self):
        return "overridden"


class Whole(int): ...


class Real(float): ...


class Table(dict): ...


class Level(int, enum.Enum):
    HIGH = 3


@dataclasses.dataclass
class Reading:
    value: float


class ReadingStruct(msgspec.Struct, rename="pascal"):
    value: float


class ReadingModel(pydantic.BaseModel):
    value: float = 0
    extra: Any = None


class SpelledOut(pydantic.BaseModel):
    value: float
    unit: None = None

    @pydantic.field_serializer("value", when_used="json")
    def spell(self, value):
        return str(value)


AWKWARD = ["\ud83d", "\ude00", "\ufffe", "\uffff", "\0", "\x7f", "\\", "ud83d", '"', "NaN", "null"]
texts = st.lists(st.sampled_from(AWKWARD) | st.characters(), max_size=4).map("".join)
integers = st.integers() | st.integers(-(10**400), 10**400)
finite = st.floats(allow_nan=False, allow_infinity=False)


def scalars(floats):
    subclasses = texts.map(Text) | integers.map(Whole) | floats.map(Real) | st.just(Level.HIGH)
    return st.none() | st.booleans() | texts | integers | floats | subclasses


def trees(floats):
    # msgspec and `json` spell an exponent differently, which shows in a key.
    keys = scalars(st.integers(-9999, 9999).map(lambda number: number / 8))

    def containers(inner):
        lists = st.lists(inner, max_size=3)
        dicts = st.dictionaries(keys, inner, max_size=3)
        subclasses = dicts.map(Table) | dicts.map(collections.OrderedDict)
        return lists | lists.map(tuple) | dicts | subclasses

    return st.recursive(scalars(floats), containers, max_leaves=8)


def sent(body, **options):
    entry, _ = SendLimits(fifo=False).entry(Outgoing(body, **options))
    return entry


def as_read(value):
    """Return *value* as text that can be compared, with U+FFFD for each lone surrogate."""
    text = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))
    return json.dumps(json.loads(text))


def in_event(detail):
    return f'{{"detail-type": "a", "source": "b", "detail": {detail}}}'


def routed(body):
    def handler(body: dict): ...

    route = Router({"a": handler}, field="type").select(received(body))
    return route.decode(body, received(body))


@given(trees(finite | st.sampled_from([NAN, INF, -INF])))
@example({None: 1, True: 2, 1.5: "\ud83d\uffff"})
@example([None, 10**30, b"\xcb\x7f\xf8".hex(), 0xCB7FF8])
def test_send_writes_what_json_writes_unless_that_is_nan_or_infinity(tree):
    constants = []
    expected = json.loads(json.dumps([tree]), parse_constant=constants.append)
    if constants:
        with pytest.raises(InvalidMessage, match="which JSON doesn't have"):
            sent([tree])
    else:
        assert json.dumps(json.loads(sent([tree])["MessageBody"])) == json.dumps(expected)


class Anything(pydantic.BaseModel):
    type: str
    tree: Any


READERS = {
    "dict": opener(dict),
    "model": lambda body: dict(opener(Anything)(body)),
    "Sns": lambda body: opener(Sns[dict])(in_sns(body, Subject="\ud83d")).message,
    "raw Sns": lambda body: opener(Sns[dict])(body).message,
    "EventBridge": lambda body: opener(EventBridge[dict])(in_event(body)).detail,
    "Scheduler": lambda body: opener(EventBridge[dict])(in_event(json.dumps(body))).detail,
    "Router": routed,
    "Router in Sns": lambda body: routed(in_sns(body)),
}


@given(trees(st.floats()))
@example(["\ud83d", NAN, -INF, "\\ud83d", "\ud83d\U0001f600"])
def test_what_json_writes_is_read_as_json_reads_it(tree):
    body = json.dumps({"tree": tree, "type": "a"})
    for name, read in READERS.items():
        result = read(body)
        assert result["type"] == "a", name
        assert json.dumps(result["tree"]) == as_read(json.loads(body)["tree"]), name


@pytest.mark.parametrize("number", [NAN, INF, -INF])
@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda x: x, "$"),
        (lambda x: {"a": None, "b": [1, {"x": x}]}, "$.b[1].x"),
        (lambda x: {"secret@example.com": {x}}, "$[...][0]"),
        (lambda x: {None: Real(x)}, "$.None"),
        (lambda x: [10**30, Real(x)], "$[1]"),
        (Reading, "$.value"),
        (ReadingStruct, "$.Value"),
        (lambda x: [ReadingModel(value=x)], "$[0].value"),
        (lambda x: ReadingModel(extra={"a": (1, x)}), "$.extra.a[1]"),
        (lambda x: ReadingModel(extra=Reading(x)), "$.extra.value"),
    ],
)
def test_nan_and_infinity_are_refused_with_their_field(make, path, number):
    with pytest.raises(InvalidMessage, match=re.escape(f"`{path}` is {number}")):
        sent(make(number))


@pytest.mark.parametrize("number", [NAN, INF, Real(NAN), Decimal("NaN"), Decimal("1e9999999")])
def test_an_attribute_that_is_no_finite_number_is_named(number):
    with pytest.raises(InvalidMessage, match=r"'score' .* NaN or infinite"):
        sent("a", attributes={"score": number})


def test_an_enum_as_an_attribute_is_its_number():
    assert sent("a", attributes={"n": Level.HIGH})["MessageAttributes"]["n"].value == "3"


def test_a_model_that_spells_out_its_nan_is_sent():
    assert sent(SpelledOut(value=NAN))["MessageBody"] == '{"value":"nan","unit":null}'


def test_a_test_message_may_hold_nan_as_a_received_one_may():
    assert testing.message({"x": NAN}).raw == '{"x":NaN}'


async def test_an_awkward_body_crosses_the_queue_and_nan_does_not(queue, autojump_clock):
    async with Publisher("orders").running() as publisher:
        with pytest.raises(InvalidMessage, match=r"\$\.x"):
            await publisher.send({"x": NAN})
        await publisher.send({None: Order(1, "\uffff\ud83d")})
    seen = await received_as(dict[str, Order], queue, "{}")
    assert sorted(seen, key=len) == [{}, {"null": Order(1, "\uffff\ufffd")}]


@pytest.mark.parametrize("annotation", [Order, OrderDict, OrderStruct, OrderModel])
def test_half_an_emoji_and_an_unread_nan_fail_no_type(annotation):
    order = opener(annotation)('\ufeff{"other": NaN, "id": 1, "sku": "ok \\ud83d"}')
    assert order == annotation(id=1, sku="ok \ufffd")


@pytest.mark.parametrize("annotation", [Reading, ReadingModel])
@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_float_field_takes_what_json_reads(annotation, number):
    assert str(opener(annotation)(f'{{"value": {number}}}').value) == str(json.loads(number))


@pytest.mark.parametrize(
    ("annotation", "body", "says"),
    [
        (Order, '{"sku": "secret\\ud83d", "id": NaN}', "Expected `int`, got `float` - at `$.id`"),
        (Order, '{"sku": "secret", "id": NaN', "malformed"),
        (OrderModel, '{"sku": "secret\\ud83d"', "json_invalid"),
        pytest.param(list, "[NaN," + "[" * 500_000, "nested too deeply", id="deep"),
    ],
)
def test_such_a_body_is_still_checked(annotation, body, says):
    with pytest.raises(DecodeError, match=re.escape(says)) as raised:
        opener(annotation)(body)
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None
