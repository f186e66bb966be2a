"""Tasks that a real Celery client has sent run as they do on Celery's worker."""

import datetime
import decimal
import threading
import time
import uuid
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from celery import Task, chain, chord, current_app, current_task, group, shared_task, signals
from celery.exceptions import Ignore
from pytest_trio import trio_fixture

from trioruntime.celery import CeleryTasks, _tasks
from trioruntime.celery._rate import RateLimit
from trioruntime.sqs import Consumer, DeadLetter


def delays(shop):
    sends = [call for call in shop.aws.calls if call.operation == "SendMessageBatch"]
    return [entry["DelaySeconds"] for call in sends for entry in call.params["Entries"]]


@pytest.mark.parametrize(
    ("settings", "transport"),
    [
        ({}, {}),
        ({}, {"sqs_base64_encoding": False}),
        ({"task_protocol": 1}, {}),
        *(({"task_compression": method}, {}) for method in ("gzip", "bzip2", "lzma")),
    ],
)
async def test_a_task_gets_the_arguments_that_were_sent(shop, settings, transport):
    shop.app.conf.update(settings)
    shop.app.conf.broker_transport_options.update(transport)
    values = ("é", datetime.date(2024, 2, 29), decimal.Decimal("0.10"), uuid.uuid4(), b"\xff")
    await shop.send(shop.record, *values, kwargs={"rush": True})
    await shop.consume()
    await shop.until_empty(1)
    assert shop.calls == [(*values, {"rush": True})]


async def test_a_task_sees_its_request_and_its_result_is_stored(shop):
    @shop.task(bind=True)
    def who(self):
        request = self.request
        return [request.id, request.headers, request.is_eager, current_task.name, current_app.main]

    result = await shop.send(who, headers={"tenant": "acme"})
    await shop.consume()
    await shop.until_empty(1)
    assert result.result == [result.id, {"tenant": "acme"}, False, "who", "shop"]


async def test_a_shared_task_is_sent_with_the_apps_broker_from_any_thread(shop):
    @shared_task(name="shared")
    def shared(n):
        shop.calls.append(n)
        if n:
            thread = threading.Thread(target=shared.delay, args=[n - 1])
            thread.start()
            thread.join()

    await shop.consume()
    await shop.send(shop.app.tasks["shared"], 1)
    await shop.until_empty(2)
    assert shop.calls == [1, 0]


async def test_the_hooks_of_a_custom_task_class_run(shop):
    class Noted(Task):
        def __call__(self, *args):
            shop.calls.append("call")
            return super().__call__(*args)

        def on_success(self, *args):
            shop.calls.append("success")

    @shop.task(base=Noted, bind=True)
    def noted(self):
        shop.calls.append(self.request.id)

    result = await shop.send(noted)
    await shop.consume()
    await shop.until_empty(1)
    assert shop.calls == ["call", result.id, "success"]


async def test_retries_keep_the_id_and_count_up(shop):
    @shop.task(bind=True, autoretry_for=[KeyError], default_retry_delay=0)
    def flaky(self):
        shop.calls.append((self.request.id, self.request.retries))
        if self.request.retries == 0:
            raise self.retry()
        return {2: "done"}[self.request.retries]

    result = await shop.send(flaky)
    await shop.consume()
    await shop.until_empty(3)
    assert shop.calls == [(result.id, 0), (result.id, 1), (result.id, 2)]
    assert result.result == "done"


async def test_chains_links_groups_and_chords_run(shop):
    @shop.task()
    def add(a, b):
        return a + b

    await shop.consume()
    await shop.send(chain(add.s(1, 2), add.s(10), shop.record.s("chain")))
    await shop.send(add, 2, 2, link=shop.record.s("link"))
    await shop.send(group(shop.record.s(n, "group") for n in (1, 2)))
    await shop.send(chord([add.s(1, 1), add.s(2, 2)], shop.record.s("chord")))
    await shop.until_empty(10)
    expected = [(13, "chain"), (4, "link"), (1, "group"), (2, "group"), ([2, 4], "chord")]
    assert sorted(shop.calls, key=str) == sorted(expected, key=str)


async def test_a_task_that_is_replaced_or_ignored_is_no_failure(shop):
    @shop.task(bind=True)
    def forward(self):
        self.replace(shop.record.s("replaced"))

    @shop.task()
    def ignore():
        raise Ignore

    dead = shop.aws.create_queue("dead")
    await shop.send(forward)
    await shop.send(ignore)
    await shop.consume(dead_letter=DeadLetter("dead"))
    await shop.until_empty(3)
    assert (shop.calls, dead.messages()) == ([("replaced",)], [])


async def test_the_task_signals_are_sent(shop, connect):
    @shop.task(bind=True)
    def twice(self, fails):
        if fails and self.request.retries:
            raise ValueError
        if fails:
            raise self.retry(countdown=0)

    for name in ("received", "prerun", "success", "retry", "failure", "postrun"):
        connect(getattr(signals, f"task_{name}"), lambda _name=name, **_: shop.calls.append(_name))
    await shop.consume(concurrency=1)
    await shop.send(twice, False)
    await shop.send(twice, True)
    await shop.until_empty(3)
    outcomes = ("success", "retry", "failure")
    assert shop.calls == [s for each in outcomes for s in ("received", "prerun", each, "postrun")]


@pytest.mark.parametrize("queue_name", ["celery", "jobs.fifo"])
async def test_a_countdown_is_kept_and_is_no_try(shop, queue_name):
    @shop.task()
    def when():
        shop.calls.append(time.time())

    queue = shop.aws.queues.get(queue_name) or shop.aws.create_queue(queue_name)
    dead = shop.aws.create_queue("dead.fifo")
    await shop.consume(queue_name, dead_letter=DeadLetter("dead.fifo", max_receives=1))
    await shop.send(shop.record, queue=queue_name)
    due = time.time() + 0.7
    await shop.send(when, countdown=0.7, queue=queue_name)
    await shop.until_empty(2, queue)
    assert len(shop.calls) == 2
    assert shop.calls[1] >= due
    assert dead.messages() == []


@pytest.fixture
def sent(shop):
    """Take out what the client has sent. Sockets don't mix with virtual time."""

    async def sent(task, *args, **options):
        outgoing = shop.aws.create_queue("outgoing")
        await shop.send(task, *args, queue="outgoing", **options)
        return outgoing.messages()[-1].body

    return sent


@trio_fixture
async def let_time_jump(mock_clock, monkeypatch, nursery, shop):
    """From the call on, virtual time passes whenever no task and no thread has work to do."""

    async def jump():
        while True:
            await trio.testing.wait_all_threads_completed()
            await trio.testing.wait_all_tasks_blocked()
            if not trio.testing.active_thread_count():
                mock_clock.jump(1)

    def begin():
        offset = time.time()
        clock = SimpleNamespace(
            time=lambda: offset + mock_clock.current_time(),
            monotonic=mock_clock.current_time,
            sleep=time.sleep,
        )
        monkeypatch.setattr(_tasks, "time", clock)
        nursery.start_soon(jump)

    yield begin
    # The consumers are stopped after this.
    mock_clock.rate = 1


async def test_an_eta_past_the_limit_of_sqs_is_deferred_in_steps(
    shop, sent, let_time_jump, mock_clock
):
    shop.app.conf.timezone = "Asia/Tokyo"
    body = await sent(shop.record, countdown=2000)
    let_time_jump()
    shop.queue.send(body)
    await shop.consume(wait_time=20)
    await shop.queue.wait_for(acked=1)
    assert ([each.body for each in shop.queue.messages()], shop.calls) == ([body], [])
    await shop.until_empty(4)
    assert delays(shop) == [900, 900, pytest.approx(190, abs=11)]
    assert shop.calls == [()]


async def test_on_fifo_an_early_task_is_held_and_delays_only_its_group(
    shop, sent, let_time_jump, mock_clock
):
    queue = shop.aws.create_queue("jobs.fifo")
    queue.send(await sent(shop.record, "a1", countdown=2000), group="a")
    queue.send(await sent(shop.record, "a2"), group="a")
    queue.send(await sent(shop.record, "b"), group="b")
    let_time_jump()
    await shop.consume("jobs.fifo", concurrency=1, wait_time=20)
    await shop.until_empty(3, queue)
    assert shop.calls == [("b",), ("a1",), ("a2",)]
    assert trio.current_time() > 1980
    assert queue.statistics().received == 3


async def test_a_stop_gives_a_held_task_back_for_when_it_is_due(
    shop, sent, let_time_jump, mock_clock
):
    queue = shop.aws.create_queue("jobs.fifo", visibility_timeout=1800)
    queue.send(await sent(shop.record, countdown=100), group="a")
    let_time_jump()
    first = await shop.consume("jobs.fifo")
    await trio.sleep(10)
    await first.stop()
    assert (trio.current_time(), shop.calls) == (pytest.approx(10, abs=2), [])
    await shop.consume("jobs.fifo")
    await shop.until_empty(1, queue)
    assert (trio.current_time(), shop.calls) == (pytest.approx(95, abs=10), [()])


async def test_an_unknown_task_waits_for_its_eta_with_no_try(shop, sent, let_time_jump, mock_clock):
    shop.queue.send(await sent(shop.app.signature("later"), countdown=2000))
    let_time_jump()
    shop.aws.create_queue("dead")
    await shop.consume(wait_time=20, dead_letter=DeadLetter("dead", max_receives=1))
    await trio.sleep(1000)
    shop.recorder("later")
    await shop.until_empty(4)
    assert shop.calls == [()]


async def test_an_expired_task_is_revoked_and_does_not_run(shop, connect):
    connect(signals.task_revoked, lambda expired, **_: shop.calls.append(f"expired={expired}"))
    result = await shop.send(shop.record, expires=-1)
    await shop.send(shop.record, expires=1000)
    await shop.consume(concurrency=1)
    await shop.until_empty(2)
    assert (result.state, shop.calls) == ("REVOKED", ["expired=True", ()])


async def test_a_rate_limit_spaces_out_its_task_and_delays_no_other(
    shop, sent, let_time_jump, mock_clock
):
    @shop.task(rate_limit="2/m")
    def limited():
        shop.calls.append(mock_clock.current_time())

    for body in [await sent(limited)] * 4 + [await sent(shop.record)]:
        shop.queue.send(body)
    let_time_jump()
    await shop.consume(concurrency=1)
    await shop.until_empty(8)
    assert shop.calls.pop(1) == ()
    assert shop.calls == pytest.approx([0, 30, 60, 90], abs=2)
    assert len(delays(shop)) == 3


def test_a_short_wait_for_a_rate_limit_reserves_a_turn():
    limit = RateLimit(2)
    turns = [limit.take_turn(0) for _ in range(5)]
    assert turns == [(True, 0), (True, 0.5), (True, 1), (False, 1.5), (False, 2)]


async def test_it_also_runs_inside_a_handler_of_the_users(shop, start):
    tasks = CeleryTasks(shop.app)
    await shop.send(shop.record, 1)
    await start(Consumer("celery", lambda message: tasks(message), finish_polls=False))
    await shop.until_empty(1)
    assert shop.calls == [(1,)]
