"""What is sent is what the sender meant, or else nothing is sent."""

import dataclasses
import json
import math
import re
import subprocess
import sys
from decimal import Decimal
from typing import Any

import pydantic
import pytest
import trio

from trioruntime import testing
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, InvalidMessage, Outgoing, Publisher, Sns


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr = pydantic.Field(serialization_alias="pass")


class Vault(pydantic.BaseModel):
    logins: dict[int, list[Login]] = {}
    key: pydantic.SecretBytes | None = None
    pin: pydantic.Secret[int] | None = None
    anything: Any = None


class Revealed(pydantic.BaseModel):
    password: pydantic.SecretStr
    token: pydantic.SecretStr = pydantic.Field(exclude=True)
    empty: pydantic.SecretStr = pydantic.SecretStr("")
    stars: str = "**********"

    @pydantic.field_serializer("password", when_used="json")
    def reveal(self, password):
        return password.get_secret_value()


@dataclasses.dataclass
class Holder:
    login: Login


LOGIN = Login(password="hunter2")


@pytest.mark.parametrize("blocking", [False, True])
async def test_send_takes_an_outgoing_as_send_many_does(fifo, blocking):
    message = Outgoing({"order": 7}, attributes={"a": "b"}, group="g")
    async with fifo.publisher().running() as publisher:
        if blocking:
            await trio.to_thread.run_sync(publisher.send_sync, message)
        else:
            await publisher.send(message)
    [sent] = fifo.queue.messages()
    assert (sent.body, sent.attributes["a"], sent.group) == ('{"order":7}', "b", "g")


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (Outgoing("a"), {"group": "g"}),
        (Outgoing(Outgoing("a")), {}),
        ([Outgoing("a"), Outgoing("b")], {}),
    ],
)
async def test_an_outgoing_is_never_sent_as_json(standard, body, options, autojump_clock):
    async with standard.publisher().running() as publisher:
        with pytest.raises(InvalidMessage, match="an Outgoing cannot be a body"):
            await publisher.send(body, **options)
    assert standard.bodies() == []


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (LOGIN, "Login.pass"),
        ([Holder(LOGIN)], "Login.pass"),
        ({None: LOGIN}, "Login.pass"),
        (Vault(logins={7: [LOGIN]}), "Vault.logins.7[0].pass"),
        (Vault(key=b"hunter2"), "Vault.key"),
        (Vault(pin=1234), "Vault.pin"),
        (Vault(anything={"a": (LOGIN.password,)}), "Vault.anything.a[0]"),
    ],
)
async def test_a_secret_that_would_go_as_a_mask_is_refused_by_name(
    standard, body, path, autojump_clock
):
    async with standard.publisher().running() as publisher:
        with pytest.raises(InvalidMessage, match=re.escape(f"`{path}` is a secret")) as raised:
            await publisher.send(body)
    assert "hunter2" not in str(raised.value)
    assert standard.bodies() == []


# A subclass of a secret changes how every later body of its process is checked.
OWN_MASK = """
import pydantic
from trioruntime._messaging.outgoing import Outgoing, SendLimits

class Salary(pydantic.Secret[int]):
    def _display(self):
        return "[hidden]"

class Employee(pydantic.BaseModel):
    salary: Salary

SendLimits(fifo=False).encode(Outgoing(Employee(salary=1)))
"""


def test_a_secret_with_a_mask_of_its_own_is_refused_too():
    result = subprocess.run([sys.executable, "-c", OWN_MASK], capture_output=True, text=True)
    assert "InvalidMessage: `Employee.salary` is a secret" in result.stderr


async def test_a_secret_that_the_model_reveals_or_excludes_is_sent(standard, autojump_clock):
    async with standard.publisher().running() as publisher:
        await publisher.send(Revealed(password="hunter2", token="t"))
    assert standard.bodies() == ['{"password":"hunter2","empty":"","stars":"**********"}']


def test_a_test_message_may_hold_a_secret_as_a_received_one_may():
    assert testing.message(LOGIN).body.password.get_secret_value() == "hunter2"


@pytest.mark.parametrize("raw", [False, True])
async def test_a_list_passes_a_filter_on_one_of_its_items_and_reaches_the_handler(
    local_aws, raw, autojump_clock
):
    queue, seen = local_aws.create_queue("europe"), []
    topic = local_aws.create_topic("events")
    topic.subscribe(queue, raw=raw, filter_policy={"regions": ["eu"]})

    async def handle(sns: Sns[str]):
        seen.append((sns.message, json.loads(sns.attributes["regions"])))

    async with TopicPublisher("events").running() as publisher:
        await publisher.send("filtered out", attributes={"regions": ["us"]})
        mixed = ("eu", "상자\0", 1, Decimal("1.5"), True, None)
        await publisher.send("passed", attributes={"regions": mixed})
    async with Consumer("europe", handle).running():
        await queue.wait_for(acked=1)
    assert seen == [("passed", ["eu", "상자\0", 1, 1.5, True, None])]


@pytest.mark.parametrize("item", [["nested"], {"a": 1}, b"bytes", math.nan])
async def test_a_list_that_sns_would_refuse_is_named(local_aws, item, autojump_clock):
    local_aws.create_topic("events")
    async with TopicPublisher("events").running() as publisher:
        with pytest.raises(InvalidMessage, match="the list in the attribute 'regions'"):
            await publisher.send("a", attributes={"regions": ["eu", item]})


async def test_a_queue_takes_no_list(local_aws, autojump_clock):
    local_aws.create_queue("orders")
    async with Publisher("orders").running() as publisher:
        with pytest.raises(InvalidMessage, match="'regions' is a list, which only a topic takes"):
            await publisher.send("a", attributes={"regions": ["eu"]})
