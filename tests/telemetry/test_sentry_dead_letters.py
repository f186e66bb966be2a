import json

import pytest

from tests.telemetry.test_sentry import (  # noqa: F401
    SECRET,
    WITHHELD,
    error_of,
    events,
    fail_one,
    sentry,
)
from trioruntime.sqs import DeadLetter
from trioruntime.sqs._consumer.lease import Lease


async def rejects(message):
    message.reject("no such card")


async def quotes(message):
    message.reject(message.raw)


async def retries(message):
    message.retry()


async def rejects_and_raises(message):
    message.reject("no such card")
    raise ValueError("the bank is closed")


async def is_convicted(message): ...


@pytest.mark.parametrize(
    ("handler", "text"),
    [
        (rejects, "no such card"),
        (quotes, WITHHELD),
        (retries, "the last allowed"),
        (rejects_and_raises, "the bank is closed"),
        (is_convicted, "kills the process"),
    ],
)
async def test_a_dead_letter_is_one_event(
    local_aws,
    events,  # noqa: F811
    handler,
    text,
    monkeypatch,
    autojump_clock,
):
    if handler is is_convicted:
        monkeypatch.setattr(Lease, "is_convicted", True)
        monkeypatch.setattr(Lease, "may_run", lambda lease, now: False)
    dead = local_aws.create_queue("dead")
    message_id = await fail_one(local_aws, handler, dead_letter=DeadLetter("dead", max_receives=1))
    [event] = events
    assert len(dead.messages()) == 1
    assert text in error_of(event)[1]
    assert event["tags"]["message_id"] == message_id
    assert SECRET not in json.dumps(event)
