"""A handler gets what the body says, or else the message fails."""

import dataclasses
import json
import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest
import trio

from tests.sqs.helpers import counts
from tests.sqs.test_bodies import Order
from tests.sqs.test_envelope_fuzz import opener
from tests.sqs.test_envelopes import in_sns, s3
from tests.sqs.test_json import in_event
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import BatchConsumer, Consumer, DecodeError, EventBridge, Router, Sns


@dataclasses.dataclass
class Lax:
    id: Any = 0
    sku: str = ""


class LaxDict(TypedDict, total=False):
    sku: str


class LaxStruct(msgspec.Struct, rename="pascal"):
    type: str = ""
    sku: str = ""


class LaxModel(pydantic.BaseModel, extra="allow"):
    sku: str = ""


CONTENT = json.dumps({"id": 1, "sku": "secret", "Sku": "secret"})
EVENT = json.dumps(json.loads(in_event(CONTENT)) | {"id": "e"})


@pytest.mark.parametrize("annotation", [Lax, LaxDict, LaxStruct, LaxModel, Lax | None, Order])
@pytest.mark.parametrize(
    ("body", "advice"), [(in_sns(CONTENT), "Sns["), (EVENT, "EventBridge["), (s3("a"), "S3Event")]
)
def test_an_envelope_is_not_taken_for_a_body_without_fields(annotation, body, advice):
    with pytest.raises(DecodeError, match=re.escape(f"the handler with {advice}")) as raised:
        opener(annotation)(body)
    assert "secret" not in str(raised.value)


def test_an_envelope_inside_the_expected_one_is_refused_too():
    with pytest.raises(DecodeError, match=re.escape("EventBridge[Lax]")):
        opener(Sns[Lax])(in_sns(EVENT))


@dataclasses.dataclass
class Either:
    Message: str = ""
    sku: str = ""


@dataclasses.dataclass
class Audit:
    Type: str = ""
    reviewed: bool = False


class SelfOpening(pydantic.BaseModel):
    sku: str = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def open(cls, fields):
        return json.loads(fields["Message"]) if "Message" in fields else fields


class Aliased(pydantic.BaseModel):
    text: str = pydantic.Field("", validation_alias=pydantic.AliasChoices("text", "Message"))


class WithoutSchema(pydantic.BaseModel):
    Message: str

    @classmethod
    def __get_pydantic_json_schema__(cls, schema, handler):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (str, in_sns(CONTENT)),
        (dict, json.loads(in_sns(CONTENT))),
        (dict[str, Any] | None, json.loads(in_sns(CONTENT))),
        (Either, Either(Message=CONTENT)),
        (Audit, Audit(Type="Notification")),
        (SelfOpening, SelfOpening(sku="secret")),
        (Aliased, Aliased(text=CONTENT)),
        (WithoutSchema, WithoutSchema(Message=CONTENT)),
    ],
)
def test_a_type_that_reads_the_envelope_gets_it(annotation, expected):
    assert opener(annotation)(in_sns(CONTENT)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{}", Lax()),
        ('{"TopicArn": "t", "Message": "m", "Records": [1]}', Lax()),
        (in_sns("a", sku="A"), Lax(sku="A")),
        (in_event("{}"), Lax()),
    ],
)
def test_a_body_that_loses_nothing_to_an_envelope_is_decoded(body, expected):
    assert opener(Lax)(body) == expected


@pytest.mark.parametrize("threshold", [None, 0])
@pytest.mark.parametrize("way", ["plain", "router", "batch"])
async def test_a_misread_envelope_stays_in_the_queue(
    local_aws, queue, way, threshold, caplog, autojump_clock
):
    local_aws.create_bucket("payloads")
    local_aws.create_topic("events").subscribe(queue)
    payloads, seen = S3Payloads("payloads", threshold=threshold), []
    async with TopicPublisher("events", payloads=payloads).running() as topic:
        await topic.send(Lax(1, "A"))

    async def handle(order: Lax):
        seen.append(order)

    async def handle_all(orders: list[Lax]):
        seen.extend(orders)

    kind, handler = {
        "plain": (Consumer, handle),
        "router": (Consumer, Router({"paid": handle}, field="type", default=handle)),
        "batch": (BatchConsumer, handle_all),
    }[way]
    async with kind("orders", handler, payloads=payloads).running():
        await trio.sleep(3)
    assert (seen, counts(queue)[2]) == ([], 0)
    assert "Sns[Lax]" in caplog.text


EXACT = "12345678901234567.89"


@dataclasses.dataclass
class Payment:
    amount: Decimal
    score: float
    extra: Any


class PaymentDict(TypedDict):
    amount: Decimal
    score: float
    extra: Any


class PaymentStruct(msgspec.Struct):
    amount: Decimal
    score: float
    extra: Any


class PaymentModel(pydantic.BaseModel, strict=True):
    amount: Decimal
    score: float
    extra: Any


READERS = {
    "plain": lambda kind, body: opener(kind)(body),
    "Sns": lambda kind, body: opener(Sns[kind])(in_sns(body)).message,
    "EventBridge": lambda kind, body: opener(EventBridge[kind])(in_event(body)).detail,
}


@pytest.mark.parametrize("annotation", [Payment, PaymentDict, PaymentStruct, PaymentModel])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("score", ["NaN", "-Infinity", "1e999", "0.5"])
def test_a_decimal_is_exact_whatever_else_the_body_holds(annotation, read, score):
    payment = read(annotation, f'{{"amount": {EXACT}, "score": {score}, "extra": [{EXACT}]}}')
    get = payment.get if isinstance(payment, dict) else lambda name: getattr(payment, name)
    assert (get("amount"), str(get("score"))) == (Decimal(EXACT), str(json.loads(score)))
    assert [(type(each), each) for each in get("extra")] == [(float, float(EXACT))]


class Cash(msgspec.Struct, tag=True):
    value: Decimal


class Weight(msgspec.Struct, tag=True):
    value: float


class Pair(NamedTuple):
    rough: float
    exact: Decimal


class CashModel(pydantic.BaseModel, populate_by_name=True):
    type: Literal["Cash"]
    value: Annotated[Decimal, pydantic.Field(gt=0, alias="Value")]
    change: "CashModel | None" = None


class WeightModel(pydantic.BaseModel):
    type: Literal["Weight"]
    value: float


CashOrWeight = pydantic.RootModel[CashModel | WeightModel]


@pytest.mark.parametrize(
    ("annotation", "shape", "expected"),
    [
        (list[Decimal | None], "[X, null]", [Decimal(EXACT), None]),
        (dict[str, list[Decimal]], '{"a": [X]}', {"a": [Decimal(EXACT)]}),
        (Pair, "[X, X]", Pair(float(EXACT), Decimal(EXACT))),
        (
            list[Cash | Weight],
            '[{"type": "Cash", "value": X}, {"type": "Weight", "value": X}]',
            [Cash(Decimal(EXACT)), Weight(float(EXACT))],
        ),
        (
            CashOrWeight,
            '{"type": "Cash", "Value": X, "change": {"type": "Cash", "value": X}}',
            CashOrWeight(
                CashModel(type="Cash", value=EXACT, change=CashModel(type="Cash", value=EXACT))
            ),
        ),
    ],
)
def test_a_decimal_is_exact_at_any_depth(annotation, shape, expected):
    value, nan = opener(tuple[annotation, float])(f"[{shape.replace('X', EXACT)}, NaN]")
    assert (value, math.isnan(nan)) == (expected, True)
