"""A parked message is the same message, and gets the same verdicts, as one from the queue."""

import json

import pytest
import trio

from tests.limits.helpers import PARKED, Jobs, command, operate, replica, until
from tests.sqs.helpers import fill
from trioruntime.limits import Rate
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import Consumer, DeadLetter, Message, Publisher

CONSUMERS = "SELECT state FROM trioruntime_limit_keys WHERE name = ''"


@pytest.fixture
def dead(local_aws):
    return local_aws.create_queue("dead")


@pytest.fixture
def queue(local_aws, dead):
    return local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=3)


class Behind:
    """A handler whose "a!" holds the key. Any other message is recorded, and passed to *act*."""

    def __init__(self, act=lambda message: None):
        self.act, self.seen, self.go = act, [], trio.Event()

    async def __call__(self, message: Message[str]):
        if message.body == "a!":
            await self.go.wait()
            return
        self.seen.append((message, message.attempt))
        if waiting := self.act(message):
            await waiting

    async def release(self, target, count=1):
        await target.until(PARKED, count)
        self.go.set()

    @property
    def attempts(self):
        return [attempt for _, attempt in self.seen]


def fail(message):
    raise RuntimeError("out of stock")


async def test_it_keeps_its_ids_attributes_and_payload(target, queue, local_aws):
    local_aws.create_bucket("bodies")
    payloads, handler, body = S3Payloads("bodies"), Behind(), "aü" * 600_000
    attributes = {f"n{n}": str(n) for n in range(9)} | {"raw": b"\0\xff"}
    fill(queue, "a!")
    full = queue.send("a", attributes=attributes)
    async with Publisher("orders", payloads=payloads).running() as publisher:
        large = await publisher.send(body)
    event_id = queue.messages()[-1].attributes["trioruntime.event_id"]
    async with replica(target, handler, payloads=payloads)[0].running():
        await handler.release(target, 2)
        await target.until(PARKED, 0)
    (one, _), (two, _) = handler.seen
    assert (one.id, one.event_id, one.attributes) == (full, full, attributes)
    assert (two.id, two.event_id, two.body == body) == (large, event_id, True)
    assert handler.attempts == [1, 1]


@pytest.mark.parametrize(
    ("act", "options", "attempts", "reason"),
    [
        (fail, {}, [1, 2, 3], "RuntimeError: out of stock"),
        (fail, {"dead_letter": DeadLetter("dead", max_receives=2)}, [1, 2], "out of stock"),
        (lambda message: message.retry(0), {}, [1, 2, 3], "asked for a retry on try 3"),
        (lambda message: message.reject("no such account"), {}, [1], "no such account"),
    ],
)
async def test_it_is_retried_and_dead_lettered(target, queue, dead, act, options, attempts, reason):
    handler = Behind(act)
    _, message_id = fill(queue, "a!", "a")
    async with replica(target, handler, retry=0, **options)[0].running():
        await handler.release(target)
        await target.until(PARKED, 0)
    [letter] = dead.messages()
    note = json.loads(letter.attributes["trioruntime.dead_letter"])
    assert (handler.attempts, letter.body, note["message_id"]) == (attempts, "a", message_id)
    assert reason in note["reason"]


async def test_it_is_deferred_as_the_same_event(target, queue):
    handler = Behind(lambda message: message.defer(0) if len(handler.seen) == 1 else None)
    _, message_id = fill(queue, "a!", "a")
    async with replica(target, handler)[0].running():
        await handler.release(target)
        await until(lambda: len(handler.seen) == 2)
    assert [(m.event_id, attempt) for m, attempt in handler.seen] == [(message_id, 1)] * 2
    assert target.sql(PARKED) == [0]


async def test_the_last_replica_sends_it_back_for_code_that_has_no_limit(target, queue):
    handler = Behind(lambda message: trio.sleep_forever())
    _, *ids = fill(queue, "a!", *["a"] * 25)
    async with replica(target, handler, shutdown_timeout=0.05)[0].running():
        await handler.release(target, 25)
        await until(lambda: handler.seen)
    assert target.sql(PARKED) == [0]
    handler = Behind()
    handler.go.set()
    async with Consumer("orders", handler, finish_polls=False).running():
        await until(lambda: len(handler.seen) == 25)
    assert {m.id: attempt for m, attempt in handler.seen} == dict.fromkeys(ids, 1)


async def test_it_stays_for_a_replica_that_has_another_limit(target, queue):
    jobs = Jobs()
    fill(queue, "a!", "a1", "a2")
    app, _ = replica(target, jobs, shutdown_timeout=0.05)
    async with app.running():
        await target.until(PARKED, 2)
        later, _ = replica(target, jobs, lambda db: [Rate(100, db=db, name="crm")])
        async with later.running():
            await until(lambda: len(json.loads(target.sql(CONSUMERS)[0])["holders"]) == 2)
            await app.stop()
            await until(lambda: len(jobs.finished) == 2)
            assert queue.statistics().sent == 4  # Only the interrupted message has been copied.
    assert sorted(jobs.finished) == ["a1", "a2"]


async def test_what_could_not_be_sent_back_is_left_for_the_command(
    target, queue, local_aws, caplog
):
    fill(queue, "a!")
    ids = fill(queue, *["a"] * 12)
    async with replica(target, Jobs(), shutdown_timeout=0.05)[0].running():
        await target.until(PARKED, 12)
        local_aws.inject("SendMessageBatch", Fault.error("AccessDenied", status=403), times=None)
    assert "leaves 12 messages parked" in caplog.text
    async with local_aws.serving() as url:
        with local_aws.standing_in(url):
            failed = await trio.to_thread.run_sync(command, target.url, "requeue", "letter")
            assert (failed.exit_code, target.sql(PARKED)) == (1, [12])
            local_aws.clear_faults()
            assert await operate(target, "requeue", "letter") == "Sent 12 messages back.\n"
    marks = [each.attributes.get("trioruntime.copy") for each in queue.messages()]
    assert [json.loads(mark) for mark in marks if mark] == [
        {"message_id": each, "sent_timestamp": pytest.approx(1.8e12, rel=1), "tries": 0}
        for each in ids
    ]
    assert target.sql(PARKED) == [0]


@pytest.mark.parametrize(("tries", "attempts", "letters"), [(1, [2], 0), (3, [4], 0), (5, [], 1)])
async def test_the_tries_in_which_its_holder_died_count(
    target, queue, dead, caplog, tries, attempts, letters
):
    handler = Behind()
    fill(queue, "a!", "a")
    async with replica(target, handler)[0].running():
        await target.until(PARKED, 1)
        died = f"UPDATE trioruntime_limit_messages SET lease = 'x', due_at = 1, tries = {tries}"
        await trio.to_thread.run_sync(target.sql, died)
        handler.go.set()
        await target.until(PARKED, 0)
    assert (handler.attempts, len(dead.messages())) == (attempts, letters)
    assert ("alone" in caplog.text) == (tries >= 3)


@pytest.mark.slow
async def test_it_keeps_stop_when_idle_from_stopping(target, queue):
    jobs = Jobs()
    fill(queue, "a1", "a2")
    limits = lambda db: [Rate(1, per=4, key=lambda m: 1, db=db, name="crm", create=True)]  # noqa: E731
    with trio.fail_after(30):
        await replica(target, jobs, limits, stop_when_idle=1)[0].serve()
    assert jobs.finished == ["a1", "a2"]
