import dataclasses
import enum
import functools
from datetime import UTC, datetime, timedelta
from typing import Literal, TypedDict

import msgspec
import pydantic
import pytest
import trio

from tests.sqs.helpers import counts, fill, succeed
from trioruntime import ConfigError
from trioruntime.sqs import Consumer, Message


@dataclasses.dataclass
class Order:
    id: int
    sku: str


class OrderDict(TypedDict):
    id: int
    sku: str


class OrderStruct(msgspec.Struct):
    id: int
    sku: str


class OrderModel(pydantic.BaseModel):
    id: int
    sku: str


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass
class Checked:
    sku: str

    def __post_init__(self):
        raise ValueError(f"unknown sku {self.sku}")


class CheckedModel(pydantic.BaseModel):
    sku: str

    @pydantic.field_validator("sku")
    @classmethod
    def refuse(cls, sku):
        raise ValueError(f"unknown sku {sku}")


BODY = '{"id": 1, "sku": "상자"}'


async def received_as(annotation, queue, body):
    seen = []

    async def handler(argument: annotation):
        seen.append(argument)

    queue.send(body)
    async with Consumer("orders", handler).running():
        await trio.sleep(1)
    return seen


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (str, BODY),
        (bytes, BODY.encode()),
        (dict, {"id": 1, "sku": "상자"}),
        (Order, Order(1, "상자")),
        (Order | None, Order(1, "상자")),
        ("Order", Order(1, "상자")),
        (OrderDict, {"id": 1, "sku": "상자"}),
        (OrderStruct, OrderStruct(1, "상자")),
        (OrderModel, OrderModel(id=1, sku="상자")),
    ],
)
async def test_the_annotation_says_how_the_body_is_decoded(
    queue, annotation, expected, autojump_clock
):
    assert await received_as(annotation, queue, BODY) == [expected]
    assert counts(queue) == (0, 0, 1)


@pytest.mark.parametrize("annotation", [Order, OrderModel])
async def test_a_bom_and_crlf_change_nothing(queue, annotation, autojump_clock):
    [order] = await received_as(annotation, queue, '\ufeff{"id": 1,\r\n"sku": "A"}\r\n')
    assert (order.id, order.sku) == (1, "A")


async def test_a_message_carries_what_sqs_knows_of_it(queue, autojump_clock):
    seen = []

    async def handler(message: Message[Order]):
        seen.append(message)

    message_id = queue.send(BODY, attributes={"text": "é", "n": 3, "blob": b"\0\xff"}, group="t")
    async with Consumer("orders", handler).running():
        await queue.wait_for(acked=1)
    [message] = seen
    assert (message.id, message.body, message.raw) == (message_id, Order(1, "상자"), BODY)
    assert (message.receive_count, message.group) == (1, "t")
    assert message.attributes == {"text": "é", "n": "3", "blob": b"\0\xff"}
    assert abs(message.sent_at - datetime.now(UTC)) < timedelta(hours=1)
    assert "상자" not in repr(message)


async def test_partials_lambdas_and_bare_parameters_are_handlers_too(local_aws):
    seen = []
    queue = local_aws.create_queue("orders")

    async def note(tag, order: Order):
        seen.append((tag, order.id))

    handlers = [functools.partial(note, "partial"), lambda m: note(m.body, Order(2, ""))]
    for number, handler in enumerate(handlers, 1):
        queue.send(BODY)
        async with Consumer("orders", handler, finish_polls=False).running():
            await queue.wait_for(acked=number)
    assert seen == [("partial", 1), (BODY, 2)]


async def test_junk_fails_alone_and_is_not_deleted(queue, observations, autojump_clock):
    async def handler(order: Order):
        pass

    fill(queue, "junk", BODY)
    async with Consumer("orders", handler, retry=60, observers=[observations]).running():
        await queue.wait_for(acked=1)
    assert [(each.body, each.visible) for each in queue.messages()] == [("junk", False)]
    assert observations.total("convert", "failure") == observations.total("convert") == 1


@pytest.mark.parametrize(
    ("annotation", "body", "says"),
    [
        (Order, '{"id": "secret", "sku": "A"}', "Expected `int`, got `str` - at `$.id`"),
        (Order, '{"sku": "secret"}', "missing required field `id`"),
        (Order, "secret", "malformed"),
        (dict[str, int], '{"secret": "x"}', "Expected `int`"),
        (list[Size], '["secret"]', "at `$[0]`"),
        (Literal["a"], '"secret"', "allowed values"),
        (Checked, '{"sku": "secret"}', "its own check raised ValueError"),
        (OrderModel, '{"id": "secret", "sku": "A"}', "valid integer"),
        (dict[str, OrderModel], '{"secret": {"id": 1}}', "sku"),
        (CheckedModel, '{"sku": "secret"}', "$.sku"),
        pytest.param(list, "[" * 500_000, "nested too deeply", id="deep"),
        pytest.param(list[OrderModel], "[" * 500_000, "json_invalid", id="deep model"),
    ],
)
async def test_a_bad_body_is_explained_but_not_quoted(
    queue, caplog, annotation, body, says, autojump_clock
):
    assert await received_as(annotation, queue, body) == []
    assert says in caplog.text
    assert "secret" not in caplog.text


async def takes_a_lock(lock: trio.Lock): ...
async def takes_two(first, second): ...
async def takes_an_unknown(order: "Missing"): ...  # noqa: F821
async def yields(message):
    yield


@pytest.mark.parametrize(
    ("handler", "says"),
    [
        (takes_a_lock, "Lock"),
        (takes_two, "one argument"),
        (takes_an_unknown, "Missing"),
        (yields, "generator"),
        ("ship", "callable"),
    ],
)
def test_a_handler_that_cannot_work_is_refused_at_once(handler, says):
    with pytest.raises(ConfigError, match=says):
        Consumer("orders", handler)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("concurrency", 0),
        ("concurrency", 1.5),
        ("concurrency", True),
        ("prefetch", -1),
        ("wait_time", 21),
        ("visibility_timeout", 0),
        ("visibility_timeout", 43_201),
        ("handler_timeout", 0),
        ("retry", -1),
        ("retry", "soon"),
        ("retry", float("nan")),
        ("on_interrupt", "drop"),
        ("on_lease_lost", "ignore"),
        ("limiter", 4),
        ("aws", "us-east-1"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(option, value):
    with pytest.raises(ConfigError, match=f"Consumer 'orders': {option} must be .*got {value!r}"):
        Consumer("orders", succeed, **{option: value})


@pytest.mark.parametrize("name", ["", "two words", "x" * 81, None, "https://example.com/"])
def test_a_bad_queue_is_refused(name):
    with pytest.raises(ConfigError, match="URL, ARN or name"):
        Consumer(name, succeed)
