import asyncio
import contextlib
import json
import sys
from datetime import date, timedelta

import pytest
from django.core import checks
from django.db import transaction
from django.tasks import TaskResultStatus, signals, task
from django.tasks.exceptions import InvalidTask
from django.test import TestCase
from django.utils import timezone
from looking import bodies, names, until
from shop import tasks

from trioruntime import Stage
from trioruntime.db import TransactionError
from trioruntime.django import create_app, enqueued_tasks, run_enqueued_tasks
from trioruntime.django.models import OutboxRow

commits = pytest.mark.django_db(transaction=True)

# Queues and tables hold bodies of this form, so every release must run it.
STORED = {
    "id": "0f8fad5b-d9cb-469f-a165-70867728950e",
    "task": "shop.tasks.place",
    "queue_name": "default",
    "args": ["a"],
    "kwargs": {"suffix": "!"},
    "enqueued_at": "2026-01-02T03:04:05Z",
    "run_after": None,
}


@pytest.fixture
def queues(local_aws):
    suffixes = ["jobs", "mail", "ledger.fifo", "dead"]
    return {each: local_aws.create_queue(f"shop-{each}") for each in suffixes}


@pytest.fixture
def heard():
    """The status, the result and the current exception at each signal."""
    calls = []

    def receive(task_result, **_):
        calls.append((task_result.status, task_result, sys.exception()))

    all_signals = signals.task_enqueued, signals.task_started, signals.task_finished
    for signal in all_signals:
        signal.connect(receive)
    yield calls
    for signal in all_signals:
        signal.disconnect(receive)


@task
def outside_the_apps(): ...


@commits
async def test_a_task_runs_if_its_transaction_commits(queues, start, heard):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        tasks.place.enqueue("undone")
        raise ZeroDivisionError
    heard.clear()
    with transaction.atomic():
        result = tasks.place.enqueue("a", suffix="!")
    await start(create_app())
    await until(lambda: len(heard) == 3)
    assert names() == ["a!"]
    assert [status for status, _, _ in heard] == ["READY", "RUNNING", "SUCCESSFUL"]
    finished = heard[-1][1]
    assert (finished.id, finished.enqueued_at) == (result.id, result.enqueued_at)
    assert finished.return_value == "a!"


@commits
async def test_a_duplicate_of_a_finished_task_is_skipped(queues, start, observations, heard):
    await start(create_app())
    for name in ("jobs", "jobs", "mail"):
        queues[name].send(STORED)
    await until(lambda: observations.total(Stage.DUPLICATE) == 2 and len(heard) == 2)
    assert names() == ["a!"]


@commits
async def test_a_failed_try_is_rolled_back_and_signalled(queues, start, heard):
    tasks.fail_once.enqueue()
    await start(create_app())
    await until(lambda: len(heard) == 5)
    assert names() == ["try 2"]
    status, result, error = heard[2]
    assert (status, result.errors[0].exception_class) == ("FAILED", ValueError)
    assert isinstance(error, ValueError)


@commits
async def test_each_queue_name_has_its_queue(queues, start):
    await tasks.place_async.aenqueue("async")
    with transaction.atomic():
        for name in "xyz":
            tasks.place.using(queue_name="ledger").enqueue(name)
    app = create_app()
    app["shop-mail"].pause()
    await start(app)
    await until(lambda: names() == list("xyz") and bodies(queues["mail"]))
    assert [order.name for order in tasks.Order.objects.order_by("id")] == list("xyz")
    app["shop-mail"].resume()
    await until(lambda: "async" in names())


@commits
async def test_a_task_waits_for_its_run_after(queues, start, heard):
    soon = timezone.now() + timedelta(seconds=0.5)
    tasks.place.using(run_after=soon + timedelta(hours=1)).enqueue("later")
    tasks.place.using(run_after=soon).enqueue("soon")
    await start(create_app())
    await until(lambda: len(heard) == 4)
    assert names() == ["soon"]
    assert heard[-1][1].started_at >= soon - timedelta(milliseconds=2)


@commits
def test_aenqueue_joins_the_transaction_under_asyncio():
    from asgiref.sync import async_to_sync

    async def enqueue(name):
        assert asyncio.get_running_loop()
        await tasks.place.aenqueue(name)

    for name in ("kept", "undone"):
        with transaction.atomic():
            async_to_sync(enqueue)(name)
            transaction.set_rollback(name == "undone")
    assert [each.args for each in enqueued_tasks()] == [["kept"]]


@commits
async def test_anything_but_a_real_task_is_dead_lettered_with_the_cause(queues, start):
    causes = {
        "os.system": "not in an app",
        "outsider.run": "not in an app",
        "shop.__main__.run": "not an import path",
        "": "not an import path",
        "shop.nowhere.run": "no function",
        "shop.tasks.plain": "no function",
        "shop.tasks.place.func": "no function",
        "shop.tasks.foreign": "for the backend 'immediate'",
    }
    expected = {json.dumps({**STORED, "task": path}): cause for path, cause in causes.items()}
    expected[json.dumps({**STORED, "queue_name": "gone"})] = "not one of QUEUES"
    expected["not JSON"] = expected["{}"] = "not a task"
    for body in expected:
        queues["jobs"].send(body)
    await start(create_app())
    await until(lambda: len(bodies(queues["dead"])) == len(expected))
    for message in queues["dead"].messages():
        note = json.loads(message.attributes["trioruntime.dead_letter"])
        assert expected[message.body] in note["reason"]
    assert names() == []


@commits
async def test_with_no_dead_letter_queue_an_unknown_task_is_logged_and_kept(
    local_aws, settings, start, caplog
):
    settings.TASKS = {"default": {**settings.TASKS["default"], "OPTIONS": {}}}
    queue, *_ = [local_aws.create_queue(each) for each in settings.TASKS["default"]["QUEUES"]]
    queue.send({**STORED, "task": "shop.tasks.added_later"})
    queue.send(STORED)
    await start(create_app())
    await queue.wait_for(acked=1, hidden=1)
    await until(lambda: "no function 'shop.tasks.added_later'" in caplog.text)
    assert names() == ["a!"]
    assert queue.statistics().received == 2


@pytest.mark.django_db
def test_what_could_not_run_is_refused_at_once():
    with pytest.raises(InvalidTask, match="INSTALLED_APPS"):
        outside_the_apps.enqueue()
    with pytest.raises(InvalidTask, match="priority"):
        tasks.place.using(priority=1)
    with pytest.raises(TypeError, match="date"):
        tasks.place.enqueue(date.today())
    assert enqueued_tasks() == []
    with pytest.raises(NotImplementedError):
        tasks.place.enqueue("a").refresh()


@pytest.mark.django_db
def test_the_stored_body_keeps_its_form():
    result = tasks.place.enqueue("a", suffix="!")
    body = json.loads(OutboxRow.objects.get().body)
    assert body == {**STORED, "id": result.id, "enqueued_at": body["enqueued_at"]}


@pytest.mark.django_db
def test_a_test_can_see_and_run_what_was_enqueued():
    tomorrow = timezone.now() + timedelta(days=1)
    tasks.place_later.enqueue("a")
    tasks.place.using(queue_name="ledger").enqueue("b")
    tasks.place.using(run_after=tomorrow).enqueue("c")
    first, *_ = enqueued_tasks()
    assert (first.task, first.args) == (tasks.place_later, ["a"])

    results = run_enqueued_tasks()
    assert [each.status for each in results] == [TaskResultStatus.SUCCESSFUL] * 3
    assert names() == ["a", "b"]
    assert [each.return_value for each in run_enqueued_tasks(until=tomorrow)] == ["c"]
    assert enqueued_tasks() == []


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("name", "error"), [("fail_once", ValueError), ("swallow", TransactionError)]
)
def test_a_test_gets_the_error_of_a_task(name, error):
    getattr(tasks, name).enqueue()
    with pytest.raises(error):
        run_enqueued_tasks()
    assert (names(), len(enqueued_tasks())) == ([], 1)


class TestWithDjangosOwnClass(TestCase):
    def test_it_can_run_what_was_enqueued(self):
        tasks.place_later.enqueue("a")
        run_enqueued_tasks()
        assert names() == ["a"]


@commits
async def test_one_app_runs_every_backend(queues, local_aws, start, settings):
    local_aws.create_queue("default")
    settings.TASKS = {**settings.TASKS, "immediate": {"BACKEND": "trioruntime.django.TaskBackend"}}
    tasks.place.enqueue("a")
    tasks.foreign.enqueue()
    app = await start(create_app())
    await until(lambda: names() == ["a", "foreign"])
    app.request_stop(timeout=0)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"queue": {}}, "each key of OPTIONS"),
        ({"queues": {"mial": "mail"}}, "one of QUEUES"),
        ({"queues": {"default": "no spaces"}}, "queue"),
        ({"queues": 5}, "queues must be"),
        ({"consumer": {"concurency": 1}}, "one that a Consumer takes, got 'concurency'"),
        ({"database": "replica"}, "DATABASES"),
    ],
)
def test_a_bad_option_fails_the_system_check(settings, options, text):
    backend = "trioruntime.django.TaskBackend"
    settings.TASKS = {"default": {"BACKEND": backend, "QUEUES": ["default"], "OPTIONS": options}}
    (error,) = checks.run_checks()
    assert text in error.msg
