"""Apps and what goes in them: members, names, timeouts, jobs and resources."""

from contextlib import asynccontextmanager, closing, nullcontext
from functools import partial
from io import StringIO

import pytest
import trio

from tests.core.parts import Part, serve_for, steady
from trioruntime import (
    App,
    Component,
    ConfigError,
    Job,
    LifecycleError,
    Periodic,
    Resource,
    ShutdownError,
    StartError,
    StartTimeout,
    State,
)


@asynccontextmanager
async def pool(diary):
    diary.note("pool opened")
    yield "connection"
    await trio.sleep(1)
    diary.note("pool closed")


def test_add_returns_the_member_and_the_app_finds_it_by_name():
    app, part = App(), Part("a")
    assert part.app is None
    assert app.add(part) is part is app["a"]
    assert (app.components, part.app) == ((part,), app)
    with pytest.raises(KeyError, match="no component 'b'; it has 'a'"):
        app["b"]


def test_a_repeated_default_name_gets_a_suffix_and_yields_to_a_given_one():
    app = App(Job(trio.sleep, 1), Job(partial(trio.sleep, 1)), Job(lambda: 0), Part("job"))
    assert [each.name for each in app.components] == ["sleep", "sleep-2", "job-2", "job"]
    with pytest.raises(ConfigError, match="two members have name='job'"):
        app.add(Part("job"))


async def test_a_member_belongs_to_one_app_which_alone_runs_it():
    part = Part("a")
    inner = App(part)
    app = App(inner)
    with pytest.raises(ConfigError, match="already a member"):
        App(part)
    with pytest.raises(ConfigError, match="cannot contain itself"):
        inner.add(app)
    with pytest.raises(LifecycleError, match="run that instead"):
        await part.serve()
    async with app.running():
        with pytest.raises(LifecycleError, match="before the start"):
            app.add(Part("late"))


def test_a_setting_comes_from_the_nearest_app_or_else_the_default():
    alone, part = Component(), Component(close_timeout=1)
    App(App(part, start_timeout=8), start_timeout=9, shutdown_timeout=7, supervision=steady(1))
    assert (alone.start_timeout, alone.shutdown_timeout, alone.close_timeout) == (30, 15, 5)
    assert (part.start_timeout, part.shutdown_timeout, part.close_timeout) == (8, 7, 1)
    assert part.supervision == steady(1)


@pytest.mark.parametrize("option", ["start_timeout", "shutdown_timeout", "close_timeout"])
def test_a_member_may_not_ask_for_more_than_its_app_was_given(option):
    with pytest.raises(ConfigError, match=f"{option} must be at most the 2 seconds.*got 3"):
        App(App(Component(**{option: 3})), **{option: 2})


async def test_an_apps_default_never_cuts_a_member_short(autojump_clock, diary):
    timeouts = {"start_timeout": 60, "shutdown_timeout": 60, "close_timeout": 60}
    await serve_for(1, App(Part("a", diary, opening=50, draining=50, closing=50, **timeouts)))
    assert (diary["a drained"], diary["a closed"]) == (101, 151)


async def test_an_apps_start_timeout_bounds_the_whole_start(autojump_clock):
    with pytest.raises(StartTimeout, match="b did not start"):
        await App(Part("a", opening=3), App(Part("b", opening=3)), start_timeout=5).serve()
    assert trio.current_time() == 5


async def test_once_an_apps_close_timeout_is_spent_the_rest_get_a_moment(autojump_clock, diary):
    parts = Part("a", diary, closing=0.125), Part("b", closing=1), Part("c", closing=9)
    with pytest.raises(ShutdownError, match="c did not close") as caught:
        await serve_for(1, App(*parts, close_timeout=2))
    assert [error.component for error in caught.value.errors] == ["b"]
    assert diary["a closed"] == 3.375


async def test_an_app_owns_a_context_manager_even_under_cancellation(autojump_clock, diary):
    app, manager = App(), pool(diary)
    assert app.add(manager) is manager
    with trio.move_on_after(5):
        async with app.running():
            assert app["pool"].value == "connection"
            await trio.sleep_forever()
    assert diary == {"pool opened": 0, "pool closed": 6}


async def test_a_resource_has_its_value_only_while_open(autojump_clock):
    async def connect():
        return closing(StringIO())

    resource = Resource(connect)
    with pytest.raises(LifecycleError, match="connect is not open"):
        _ = resource.value
    async with resource.running():
        file = resource.value
        assert not file.closed
    assert file.closed
    with pytest.raises(LifecycleError, match="connect is not open"):
        _ = resource.value


async def test_a_member_may_use_an_earlier_one_from_opening_to_closing(autojump_clock):
    resource, seen = Resource(lambda: nullcontext("value")), []

    async def use():
        seen.append(resource.value)

    await serve_for(1, App(resource, Part("a", opening=use, draining=use, closing=use)))
    assert seen == ["value"] * 3


async def test_a_factory_must_return_a_context_manager():
    with pytest.raises(StartError, match="must return a context manager, not a dict"):
        await Resource(dict).serve()


async def test_a_job_is_cancelled_as_soon_as_the_stop_begins(autojump_clock):
    await serve_for(1, App(Job(trio.sleep_forever)))
    assert trio.current_time() == 1


async def test_only_a_job_with_stop_app_stops_its_app_by_returning(autojump_clock, diary):
    await App(Job(trio.sleep, 1), Job(trio.sleep, 5, stop_app=True), Part("a", diary)).serve()
    assert diary["a drained"] == 5


async def test_a_job_on_its_own_stops_when_it_returns(autojump_clock):
    await Job(trio.sleep, 3).serve()
    assert trio.current_time() == 3


@pytest.mark.parametrize(
    ("lengths", "begins"), [([1, 1, 1], [0, 10, 20]), ([25, 1, 1], [0, 25, 35])]
)
async def test_ticks_keep_time_but_never_overlap_or_catch_up(autojump_clock, lengths, begins):
    seen = []

    async def tick(lengths):
        seen.append(trio.current_time())
        await trio.sleep(next(lengths))

    await serve_for(begins[-1] + 5, Periodic(tick, iter(lengths), every=10))
    assert seen == begins


async def test_a_failed_tick_is_logged_and_the_next_one_comes(autojump_clock, caplog):
    async def tick():
        raise OSError

    await serve_for(25, Periodic(tick, every=10, supervision=steady(0)))
    assert [record.exc_info[0] for record in caplog.records] == [OSError] * 3


@pytest.mark.parametrize(("stop", "ends"), [(1, 4), (5, 5)])
async def test_only_a_running_tick_delays_the_stop(autojump_clock, stop, ends):
    await serve_for(stop, Periodic(trio.sleep, 4, every=10))
    assert trio.current_time() == ends


@pytest.fixture
async def entered():
    app = App(Job(trio.sleep_forever), Periodic(trio.sleep, 1, every=2))
    async with app.running():
        yield app
    assert app.state is State.STOPPED


@pytest.fixture
async def served(nursery):
    return await nursery.start(Periodic(trio.sleep, 1, every=2).serve)


async def test_components_run_inside_fixtures(autojump_clock, entered, served):
    await trio.sleep(2.5)
    assert (entered.statistics().active_jobs, served.statistics().active_jobs) == (2, 1)
