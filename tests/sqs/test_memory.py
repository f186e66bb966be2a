"""A consumer frees a message as soon as it has no more use for it."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import trio

from tests.sqs.helpers import fill
from trioruntime.local import Fault
from trioruntime.sqs import BatchConsumer, Consumer, Message

LARGE = "x" * 100_000


@dataclass(eq=False)
class Body:
    text: str


@pytest.fixture
def alive():
    """The decoded bodies that are in memory. The garbage collector is off, so cycles show."""
    gc.disable()
    yield weakref.WeakSet()
    gc.enable()


def decoder(alive):
    def decode(text):
        alive.add(body := Body(text))
        return body

    return decode


@pytest.mark.parametrize("kind", [Consumer, BatchConsumer])
@pytest.mark.parametrize("ending", ["return", "raise", "time out"])
async def test_an_idle_consumer_holds_no_message(
    queue, alive, kind, ending, caplog, autojump_clock
):
    async def handler(message):
        await trio.sleep(100 if ending == "time out" else 20)
        if ending == "raise":
            raise RuntimeError("out of stock")

    # A captured record would hold the traceback, and with it the message.
    caplog.set_level("CRITICAL", "trioruntime")
    fill(queue, *"abcdefghij")
    options = {"decode": decoder(alive), "retry": 1000, "warn_after": 4, "handler_timeout": 21}
    async with kind("orders", handler, **options).running():
        await trio.sleep(10)
        assert len(alive) == 10
        await trio.sleep(12)
        assert len(alive) == 0


@pytest.mark.parametrize("kind", [Consumer, BatchConsumer])
async def test_a_large_body_is_freed_before_its_delete(
    local_aws, queue, alive, kind, autojump_clock
):
    async def handler(message):
        await trio.sleep(2)

    local_aws.inject("DeleteMessageBatch", Fault.slow(5))
    fill(queue, LARGE)
    async with kind("orders", handler, decode=decoder(alive)).running() as consumer:
        await trio.sleep(4)
        assert (consumer.statistics().unsent_verdicts, len(alive)) == (1, 0)


async def test_a_message_that_the_user_keeps_still_has_its_body(queue, autojump_clock):
    kept = []

    async def handler(message: Message[str]):
        kept.append(message)

    fill(queue, LARGE)
    async with Consumer("orders", handler).running():
        await queue.wait_for(acked=1)
    assert kept[0].body == kept[0].raw == LARGE
