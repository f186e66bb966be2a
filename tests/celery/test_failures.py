"""What becomes of a task that fails, and of a message that cannot run."""

import base64
import json
import logging
import pickle
import sys
import zlib

import pytest
from celery.backends.cache import CacheBackend
from celery.exceptions import Reject
from kombu import compression

from trioruntime import Outcome, Stage
from trioruntime.celery import _envelope
from trioruntime.local import Fault
from trioruntime.sqs import DeadLetter

SECRET = "4111-1111-1111-1111"
TO_DEAD = DeadLetter("dead")


@pytest.fixture
def dead(local_aws):
    return local_aws.create_queue("dead")


def reasons(dead):
    notes = (each.attributes["trioruntime.dead_letter"] for each in dead.messages())
    return [json.loads(note)["reason"] for note in notes]


def errors(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("queue_name", ["celery", "jobs.fifo"])
async def test_a_failed_task_is_logged_once_and_deleted(shop, caplog, observations, queue_name):
    @shop.task()
    def pay():
        shop.calls.append("pay")
        raise ValueError("no funds")

    @shop.task()
    def on_error(request, error, traceback):
        shop.calls.append(repr(error))

    queue = shop.aws.queues.get(queue_name) or shop.aws.create_queue(queue_name)
    result = await shop.send(pay, link_error=on_error.s(), queue=queue_name)
    await shop.consume(queue_name, retry=0)
    await shop.until_empty(1, queue)
    assert (result.state, shop.calls) == ("FAILURE", ["pay", "ValueError('no funds')"])
    assert [record.exc_info[0] for record in errors(caplog)] == [ValueError]
    assert f"no dead-letter queue: 'the task pay[{result.id}] raised ValueError" in caplog.text
    failures = [each for each in observations if each.stage is Stage.FAILURE]
    assert [(each.outcome, each.count) for each in failures] == [(Outcome.FAILURE, 1)]


async def test_a_failed_task_is_dead_lettered_and_runs_when_it_is_sent_back(shop, dead):
    @shop.task()
    def pay():
        shop.calls.append("pay")
        return 1 / (len(shop.calls) - 1)

    result = await shop.send(pay)
    await shop.consume(dead_letter=TO_DEAD)
    await shop.until_empty(1)
    assert reasons(dead) == [
        f"the task pay[{result.id}] raised ZeroDivisionError: division by zero"
    ]
    shop.queue.send(dead.messages()[0].body)
    await shop.until_empty(2)
    assert (result.state, shop.calls) == ("SUCCESS", ["pay", "pay"])


@pytest.mark.parametrize("error", [SystemExit(3), Reject("no", requeue=False), KeyError("k")])
async def test_every_kind_of_failure_is_recorded_and_final(shop, dead, error):
    @shop.task(throws=(KeyError,))
    def fail():
        shop.calls.append("ran")
        raise error

    result = await shop.send(fail)
    await shop.consume(dead_letter=TO_DEAD, retry=0)
    await shop.until_empty(1)
    assert (result.state, shop.calls) == ("FAILURE", ["ran"])
    assert isinstance(result.result, Exception)
    assert f"raised {type(error).__name__}" in reasons(dead)[0]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (Reject(requeue=True), {}),
        (ValueError(), {"acks_late": True, "acks_on_failure_or_timeout": False}),
    ],
)
async def test_a_task_that_asks_to_come_back_does(shop, error, options):
    @shop.task(**options)
    def second_time():
        shop.calls.append("ran")
        if len(shop.calls) == 1:
            raise error

    await shop.send(second_time)
    await shop.consume(retry=0)
    await shop.until_empty(1)
    assert shop.calls == ["ran", "ran"]


async def test_a_retry_that_cannot_be_sent_is_not_lost(shop):
    @shop.task(bind=True)
    def flaky(self):
        shop.calls.append(self.request.retries)
        if len(shop.calls) == 1:
            raise self.retry(countdown=0, retry=False)

    await shop.send(flaky)
    shop.aws.inject("SendMessage", Fault.error("AccessDenied"))
    await shop.consume(retry=0)
    await shop.until_empty(1)
    assert shop.calls == [0, 0]


async def test_a_retry_that_json_cannot_hold_is_a_failure(shop, dead):
    @shop.task(bind=True)
    def odd(self, *args):
        raise self.retry(args=[object()])

    await shop.send(odd)
    await shop.consume(dead_letter=TO_DEAD, retry=0)
    await shop.until_empty(1)
    assert "not JSON serializable" in reasons(dead)[0]
    assert shop.queue.statistics().received == 1


@pytest.mark.filterwarnings("ignore:Exception raised outside body")
@pytest.mark.parametrize("track_started", [False, True])
async def test_a_task_runs_once_although_the_result_backend_is_down(
    shop, monkeypatch, track_started
):
    @shop.task(track_started=track_started)
    def mail():
        shop.calls.append("sent")

    def store(*args, **kwargs):
        if shop.queue.messages()[0].receive_count == 1:
            raise ConnectionError

    await shop.send(mail)
    monkeypatch.setattr(CacheBackend, "_store_result", store)
    await shop.consume(retry=0)
    await shop.until_empty(1)
    assert shop.calls == ["sent"]


async def test_middleware_sees_the_failure(shop):
    @shop.task()
    def fail():
        raise LookupError

    async def note(message, call_next):
        try:
            await call_next()
        except LookupError:
            shop.calls.append("seen")
            raise

    await shop.send(fail)
    await shop.consume(middleware=[note])
    await shop.until_empty(1)
    assert shop.calls == ["seen"]


async def test_arguments_stay_out_of_logs_and_reasons(shop, dead, caplog):
    @shop.task(bind=True, max_retries=1, throws=(KeyError,))
    def pay(self, how, card):
        number = card["number"]
        if how == "raise":
            raise RuntimeError from ValueError(f"bad card {number}")
        if how == "throw":
            raise KeyError(number)
        if how == "retry":
            raise self.retry(countdown=0, exc=ValueError(number))
        if how == "tire":
            raise self.retry(countdown=0)
        return number

    caplog.set_level(logging.DEBUG, "trioruntime")
    caplog.set_level(logging.INFO, "celery")
    for how in ("raise", "throw", "retry", "tire", "ok"):
        await shop.send(pay, how, kwargs={"card": {"number": SECRET}})
    await shop.consume(dead_letter=TO_DEAD)
    await shop.until_empty(7)
    assert (len(reasons(dead)), len(errors(caplog))) == (4, 3)
    assert "succeeded" in caplog.text
    assert "raise RuntimeError from" in caplog.text
    assert SECRET not in repr([caplog.text, reasons(dead), *map(vars, caplog.records)])


async def test_an_unknown_task_stays_for_a_release_that_has_it(shop, caplog):
    await shop.send(shop.app.signature("added.later"), SECRET)
    old = await shop.consume(retry=0)
    await shop.queue.wait_for(received=2)
    await old.stop()
    assert "no task named 'added.later'" in caplog.text
    shop.recorder("added.later")
    await shop.consume()
    await shop.until_empty(1)
    assert shop.calls == [(SECRET,)]


async def test_an_unknown_task_is_dead_lettered_by_name_after_its_tries(shop, dead):
    await shop.send(shop.app.signature("antigravity.fly"))
    await shop.consume(retry=0, dead_letter=DeadLetter("dead", max_receives=3))
    await shop.until_empty(1)
    assert reasons(dead) == ["DecodeError: the Celery app has no task named 'antigravity.fly'"]
    assert shop.queue.statistics().received == 3
    assert "antigravity" not in sys.modules


async def test_pickle_is_never_loaded_even_if_the_app_accepts_it(shop, dead, monkeypatch):
    shop.app.conf.accept_content = ["json", "pickle"]
    await shop.send(shop.record, SECRET, serializer="pickle")
    loaded = []
    monkeypatch.setattr(pickle, "loads", loaded.append)
    await shop.consume(dead_letter=TO_DEAD)
    await shop.until_empty(1)
    assert (shop.calls, loaded) == ([], [])
    assert "'application/x-python-serialize'" in reasons(dead)[0]


async def test_with_no_dead_letter_queue_a_pickle_stays_for_celerys_worker(shop):
    await shop.send(shop.record, serializer="pickle")
    await shop.consume(retry=0)
    await shop.queue.wait_for(received=2)
    assert (shop.calls, shop.queue.statistics().acked) == ([], 0)


def envelope(body=b"[[], {}, {}]", **headers):
    return {
        "body": base64.b64encode(body).decode(),
        "content-type": "application/json",
        "headers": {"task": "record", "id": "1", **headers},
        "properties": {"body_encoding": "base64"},
    }


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (SECRET, "not an envelope"),
        ({"card": SECRET}, "not an envelope"),
        (envelope(SECRET.encode()), "body cannot be decoded"),
        (envelope(b"[" * 100_000), "body cannot be decoded"),
        (envelope(b"[1, 2, 3]"), "lacks a task's name, ID or arguments"),
        (envelope(id=None), "lacks a task's name, ID or arguments"),
        (envelope(eta=SECRET), "eta"),
        (envelope(timelimit=5), "timelimit"),
        (envelope(compression="rar"), "'rar'"),
        (
            envelope(zlib.compress(b" " * 1001), compression="application/x-gzip"),
            "over 1,000 bytes",
        ),
    ],
    ids=range(10),
)
async def test_a_malformed_message_is_rejected_with_the_cause(
    shop, dead, caplog, monkeypatch, body, cause
):
    monkeypatch.setattr(_envelope, "MAX_DECOMPRESSED_BYTES", 1000)
    shop.queue.send(body)
    await shop.consume(dead_letter=TO_DEAD)
    await shop.until_empty(1)
    assert cause in reasons(dead)[0]
    assert SECRET not in reasons(dead)[0] + caplog.text


@pytest.mark.parametrize("method", ["gzip", "bzip2", "lzma", "brotli", "zstd"])
@pytest.mark.parametrize("is_short_name", [False, True])
def test_every_compression_of_kombus_has_a_limit(method, is_short_name, monkeypatch):
    def read(size):
        data, name = compression.compress(json.dumps([["a" * size], {}, None]), method)
        text = json.dumps(envelope(data, compression=method if is_short_name else name))
        return _envelope.read_task(text)[2]

    if method not in compression._aliases:
        pytest.skip(f"kombu has no library for {method}")
    monkeypatch.setattr(_envelope, "MAX_DECOMPRESSED_BYTES", 300_000)
    assert read(299_000) == (["a" * 299_000], {}, None)
    with pytest.raises(_envelope.Unreadable, match="over 300,000 bytes"):
        read(1_000_000)
