"""The start loads the app as Celery's worker does, and names what cannot work."""

import pytest
from celery import Celery, bootsteps, signals

from trioruntime import App, ConfigError, StartError
from trioruntime.celery import CeleryTasks
from trioruntime.sqs import Consumer


def test_what_is_no_celery_app_is_refused():
    with pytest.raises(ConfigError, match="app must be"):
        CeleryTasks("shop.celery:app")


def test_an_app_that_sends_pickle_is_refused():
    with pytest.raises(ConfigError, match="task_serializer is 'pickle'"):
        CeleryTasks(Celery(set_as_current=False, task_serializer="pickle"))


async def test_a_pickled_task_fails_the_start_only_of_its_own_queue(shop):
    @shop.task(serializer="pickle")
    def resize():
        pass

    shop.app.conf.task_routes = {"resize": {"queue": "shop.images"}}
    shop.aws.create_queue("shop-images")
    await shop.consume()
    with pytest.raises(StartError, match=r"resize \(pickle\) cannot run"):
        await Consumer("shop-images", CeleryTasks(shop.app)).serve()


async def test_an_ordinary_app_starts_with_no_warning(shop, caplog):
    await shop.consume()
    assert caplog.text == ""


async def test_the_start_names_what_has_no_effect(shop, caplog):
    class Probe(bootsteps.Step):
        pass

    for name, options in {
        "hard": {"time_limit": 5},
        "soft": {"soft_time_limit": 5},
        "own": {"Request": "shop:Request"},
    }.items():
        shop.recorder(name, **options)
    shop.app.conf.worker_max_tasks_per_child = 100
    shop.app.steps["worker"].add(Probe)
    await shop.consume()
    limits, requests, setting, steps = caplog.messages
    assert limits.endswith("run without theirs: hard, soft")
    assert requests.endswith("is not used: own")
    assert "worker_max_tasks_per_child has no effect" in setting
    assert steps.endswith("Probe")


async def test_a_time_limit_of_the_senders_is_named_once(shop, caplog):
    await shop.consume(concurrency=1)
    for _ in range(2):
        await shop.send(shop.record, time_limit=5)
    await shop.until_empty(2)
    assert [each.rpartition(": ")[2] for each in caplog.messages] == ["record"]


async def test_the_workers_signals_are_sent_once_for_all_consumers(shop, start, connect):
    starts = [
        "celeryd_init",
        "worker_init",
        "celeryd_after_setup",
        "worker_process_init",
        "worker_ready",
    ]
    stops = ["worker_shutting_down", "worker_process_shutdown", "worker_shutdown"]
    for name in starts + stops:
        connect(getattr(signals, name), lambda signal, **_: shop.calls.append(signal.name))
    shop.aws.create_queue("mail")
    consumers = [Consumer(q, CeleryTasks(shop.app), finish_polls=False) for q in ("celery", "mail")]
    app = await start(App(*consumers))
    assert shop.calls == starts
    await app.stop()
    assert shop.calls == starts + stops


async def test_the_start_imports_and_discovers_tasks(shop, tmp_path, monkeypatch):
    source = "import celery\n@celery.current_app.task(shared=False)\ndef run(): return __name__"
    (tmp_path / "discovered").mkdir()
    for path in ("imported.py", "discovered/tasks.py"):
        (tmp_path / path).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    shop.app.conf.imports = ["imported"]
    shop.app.autodiscover_tasks(["discovered"])
    await shop.consume()
    names = ["imported", "discovered.tasks"]
    results = [await shop.send(shop.app.signature(f"{name}.run")) for name in names]
    await shop.until_empty(2)
    assert [each.result for each in results] == names


async def test_a_module_that_cannot_be_imported_fails_every_start(shop):
    shop.app.conf.imports = ["no_such_tasks"]
    for _ in range(2):
        with pytest.raises(StartError, match="no_such_tasks"):
            await Consumer("celery", CeleryTasks(shop.app)).serve()


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 60), ({"visibility_timeout": 600}, 600), ({"heartbeat": False}, 1800)],
)
async def test_the_heartbeat_replaces_celerys_long_visibility(shop, options, seconds):
    await shop.send(shop.record)
    await shop.consume(**options)
    await shop.until_empty(1)
    polls = [call for call in shop.aws.calls if call.operation == "ReceiveMessage"]
    assert {call.params["VisibilityTimeout"] for call in polls} == {seconds}
