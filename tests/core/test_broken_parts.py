"""The lifecycle holds when logging, observing or a subclass's attributes are broken."""

import asyncio
import logging
import math
import threading
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

from tests.core.parts import NO_RESTARTS, Part, deaf_for, living_tasks, serve_for
from trioruntime import (
    App,
    Component,
    ComponentFailed,
    ConfigError,
    Job,
    Periodic,
    StartError,
    State,
)
from trioruntime.lowlevel import current_deadline, get_logger


@pytest.fixture
def failing_filter(caplog):
    caplog.set_level("INFO")
    logger = logging.getLogger("trioruntime")
    logger.addFilter(fail := lambda record: record.no_such_field)
    yield
    logger.removeFilter(fail)


async def test_a_log_filter_that_raises_disturbs_nothing(failing_filter, diary, autojump_clock):
    await serve_for(1, App(Part("db", diary), Part("worker", diary, draining=2)))
    assert diary["worker drained"] == 3
    assert diary.who("closed") == ["worker", "db"]


def test_a_lost_record_is_reported_on_stderr(failing_filter, capsys):
    get_logger("trioruntime").error("lost")
    assert "no_such_field" in capsys.readouterr().err


def test_a_record_names_the_callers_line_and_keeps_its_extras(caplog):
    get_logger("trioruntime").warning("hello %s", "you", extra={"color": "red"})
    [record] = caplog.records
    assert record.funcName == "test_a_record_names_the_callers_line_and_keeps_its_extras"
    assert (record.getMessage(), record.color) == ("hello you", "red")


async def test_an_observe_that_raises_is_only_logged(diary, autojump_clock, caplog):
    class Broken(Part):
        def observe(self, *args, **kwargs):
            raise ValueError("broken")

    async with App(Broken("worker", diary, draining=2)).running() as app:
        assert (await app.health()).status == "UP"
    assert diary["worker closed"] == 2
    assert "worker failed to observe its start" in caplog.text


def test_tags_are_checked_without_an_observer():
    with pytest.raises(ConfigError, match="stage must be"):
        Component().observe("order-17", "success")


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("flush_timeout", None), ("flush_timeout", -1), ("backend", "redis://u:hunter2@h/0")],
)
async def test_a_bad_attribute_is_refused_before_anything_opens(diary, attribute, value):
    part = Part("worker", diary)
    setattr(part, attribute, value)
    with pytest.raises(ConfigError, match=f"'worker': {attribute}") as caught:
        await App(Part("db", diary), part).serve()
    assert not diary
    assert "hunter2" not in str(caught.value)


async def test_a_backend_that_open_sets_is_checked_and_never_observed(diary):
    async def connect():
        part.backend = "redis://u:hunter2@h/0"

    seen = []
    part = Part("worker", diary, opening=connect, observers=[seen.append])
    with pytest.raises(StartError, match="backend is a metric label"):
        await part.serve()
    assert "worker closed" in diary
    assert seen
    assert "hunter2" not in str(seen)


@pytest.mark.parametrize("attribute", ["flush_timeout", "drains"])
async def test_an_error_in_the_runtime_ends_the_run(attribute, autojump_clock):
    class Unusable:
        def __bool__(self):
            raise TypeError("unusable")

    before = living_tasks()
    app = App(Part("db"), worker := Part("worker"), Part("server", closing=trio.sleep_forever))
    with pytest.raises(ComponentFailed, match="without an orderly stop") as caught:
        async with app.running():
            setattr(worker, attribute, Unusable())
    assert isinstance(caught.value.__cause__, TypeError)
    assert {each.state for each in (app, *app.components)} == {State.STOPPED}
    assert living_tasks() == before


async def test_an_observer_that_exits_ends_the_run():
    def leave(observation):
        raise SystemExit(9)

    with pytest.raises(SystemExit):
        await App(Part("db"), observers=[leave]).serve()


async def test_each_hook_can_read_its_deadline(autojump_clock):
    seen = {}

    class Reader(Component):
        @asynccontextmanager
        async def open(self):
            seen["open"] = current_deadline()
            yield
            seen["close"] = current_deadline()

        async def work(self, stopping):
            seen["work"] = current_deadline()
            await stopping.wait()
            seen["drain"] = current_deadline()
            await trio.sleep(2)

        async def settle(self):
            seen["settle"] = current_deadline()

    await serve_for(1, App(Reader(), Part("slow", closing=3), shutdown_timeout=15, close_timeout=4))
    assert seen == {"open": 30, "work": math.inf, "drain": 16, "settle": 7, "close": 7}
    assert current_deadline() == math.inf


async def test_a_close_that_ends_late_is_no_success(autojump_clock, caplog):
    seen = []
    await serve_for(1, Part("db", closing=deaf_for(6), close_timeout=5, observers=[seen.append]))
    assert seen[-1].outcome == "timeout"
    assert "took longer to close" in caplog.text


@pytest.mark.parametrize("make", [Job, lambda fn: Periodic(fn, every=1)], ids=["Job", "Periodic"])
async def test_a_plain_function_fails_for_good_at_its_first_call(make, autojump_clock):
    calls = []
    with pytest.raises(ComponentFailed, match="needs an async function"):
        await serve_for(600, App(make(lambda: calls.append(1))))
    assert calls == [1]


async def test_asyncio_code_on_trio_is_pointed_to_the_bridge(autojump_clock, caplog):
    async with Periodic(asyncio.sleep, 1, every=5).running():
        await trio.sleep(1)
    assert "AsyncioBridge" in caplog.text
    with pytest.raises(ComponentFailed, match="AsyncioBridge"):
        await Job(asyncio.sleep, 1, supervision=NO_RESTARTS).serve()


async def test_a_plain_context_manager_is_entered_and_left_in_one_thread():
    threads = []

    @contextmanager
    def cache():
        threads.append(threading.get_ident())
        yield "entered"
        threads.append(threading.get_ident())

    async with App(cache()).running() as app:
        assert app["cache"].value == "entered"
        assert len(threads) == 1
    assert threads[0] == threads[1] != threading.get_ident()


async def test_a_plain_context_manager_that_fails_to_enter_fails_the_start():
    @contextmanager
    def cache():
        raise OSError("no disk")
        yield

    with pytest.raises(StartError, match="OSError: no disk"):
        await App(cache()).serve()


@pytest.mark.parametrize("option", ["name", "supervision", "observers", "start_timeout"])
@pytest.mark.parametrize("wrap", [str, lambda url: [url]], ids=["alone", "in a list"])
def test_a_url_in_the_wrong_place_is_not_quoted(option, wrap):
    with pytest.raises(ConfigError, match=option) as caught:
        Component(**{option: wrap("postgresql://app:hunter2@db/shop")})
    assert "hunter2" not in str(caught.value)
