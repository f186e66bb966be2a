"""Settings, the bounded start, and the one life of a component."""

import contextvars
import math
from contextlib import asynccontextmanager

import pytest
import trio

from tests.core.parts import Background, Part, fail_after, living_tasks, serve_for
from trioruntime import (
    App,
    Backoff,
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
    StopReason,
    Supervision,
)


@asynccontextmanager
async def manager():
    yield


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Component(start_timeout=0), "start_timeout must be a positive.*got 0"),
        (lambda: Component(start_timeout=math.inf), "start_timeout must be .*finite.*got inf"),
        (lambda: Component(shutdown_timeout=-1), "shutdown_timeout must be at least 0.*got -1"),
        (lambda: Component(shutdown_timeout=math.nan), "shutdown_timeout must .*got nan"),
        (lambda: Component(close_timeout="5"), "close_timeout must .*got '5'"),
        (lambda: Component(close_timeout=True), "close_timeout must .*got True"),
        (lambda: Component(close_timeout=2**1024), "close_timeout must be .*finite"),
        (lambda: Component(name=""), "name must be 1 to 128"),
        (lambda: Component(name="x" * 129), "name must be 1 to 128"),
        (lambda: Component(name="a\nb"), "name must be .*printable"),
        (lambda: Component(name="a/b"), "name must be .*no '/'"),
        (lambda: Component(name=7), "name must be 1 to 128 .*, got 7"),
        (lambda: Component(readiness="no"), "readiness must be of type bool"),
        (lambda: Component(supervision=3), "supervision must be of type Supervision"),
        (lambda: Component(observers=print), "observers must be a list"),
        (lambda: Component(observers=[1]), "observers must be callable, got 1"),
        (lambda: Component(observers=[trio.sleep]), "observers must be a plain function"),
        (lambda: App(signals="yes"), "signals must be of type bool"),
        (lambda: App(trio.sleep), "wrap an async function in Job"),
        (lambda: Job(trio.sleep(1)), "async_fn must be .*without calling it"),
        (lambda: Job(trio.sleep, stop_app=1), "stop_app must be of type bool"),
        (lambda: Periodic(trio.sleep, every=0), "every must be a positive"),
        (lambda: Resource(7), "factory must be callable"),
        (lambda: Resource(manager()), "factory must be a function that makes a context manager"),
        (lambda: Supervision(restarts=1.5), "restarts must be a whole number"),
        (lambda: Supervision(reset_after=0), "reset_after must be a positive"),
        (lambda: Supervision(backoff=1), "backoff must be of type Backoff"),
        (lambda: Supervision(critical="no"), "critical must be of type bool"),
        (lambda: Backoff(-1), "first must be at least 0"),
        (lambda: Backoff(1, factor=0.5), "factor must be 1 to"),
        (lambda: Backoff(10, limit=5), "limit must be at least 10"),
        (lambda: Backoff(1, jitter=2), "jitter must be 0 to 1"),
        (lambda: Component().request_stop(timeout=-1), "timeout must be at least 0"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_runs(make, says):
    with pytest.raises(ConfigError, match=says):
        make()


async def test_members_open_in_order_and_no_work_begins_before_the_last(autojump_clock, diary):
    first, second = Part("first", diary, opening=2), Part("second", diary, opening=1)
    await serve_for(1, App(first, second))
    assert (diary["first opened"], diary["second opened"]) == (2, 3)
    assert first.runs == second.runs == [3]


async def test_the_state_follows_the_phases(autojump_clock, nursery):
    part = Part("a", opening=2, draining=2)
    seen = [part.state]
    nursery.start_soon(serve_for, 2, part)
    await trio.sleep(1)
    for _ in range(4):
        seen.append(part.state)
        await trio.sleep(2)
    assert seen == ["NEW", "STARTING", "RUNNING", "STOPPING", "STOPPED"]


async def test_nursery_start_and_running_give_the_running_component(autojump_clock, nursery):
    served, entered = Part("a", opening=1), Part("b", opening=1)
    assert await nursery.start(served.serve) is served
    async with entered.running() as given:
        assert given is entered
        assert served.state is entered.state is State.RUNNING
        assert served.stop_reason is None


async def test_a_failed_start_closes_in_reverse_and_runs_no_work(autojump_clock, diary):
    cause = OSError("no route")
    parts = [Part("a", diary), Part("b", diary), Part("c", diary, opening=cause), Part("d", diary)]
    with pytest.raises(StartError, match="c failed to start: OSError: no route") as caught:
        await App(*parts).serve()
    assert (caught.value.component, caught.value.__cause__) == ("c", cause)
    assert (diary.who("opened"), diary.who("closed")) == (["a", "b"], ["b", "a"])
    assert {(part.state, part.stop_reason, *part.runs) for part in parts} == {("STOPPED", "FAILED")}


async def test_a_start_timeout_rolls_back_and_names_the_line(autojump_clock, diary):
    class Slow(Component):
        @asynccontextmanager
        async def open(self):
            await trio.sleep(1234)
            yield

    first = Part("a", diary)
    line = r"test_start.py:\d+ in open \(await trio.sleep\(1234\)\)"
    with pytest.raises(StartTimeout, match=f"slow did not start within 30 s.*{line}"):
        await App(first, Slow()).serve()
    assert (diary["a closed"], first.runs) == (30, [])


async def test_a_failed_start_comes_ungrouped_from_each_way_of_running(autojump_clock, nursery):
    with pytest.raises(StartError, match="OSError"):
        await nursery.start(Part("a", opening=OSError()).serve)
    with pytest.raises(StartError, match="OSError"):
        async with Part("a", opening=OSError()).running():
            pytest.fail("the body ran")


async def test_an_error_in_the_rollback_is_attached_to_the_start_error(autojump_clock):
    with pytest.raises(StartError) as caught:
        await App(Part("a", closing=OSError()), Part("b", opening=OSError())).serve()
    assert [(type(each), each.component) for each in caught.value.errors] == [(ShutdownError, "a")]


async def test_a_background_crash_while_others_open_fails_the_start(autojump_clock):
    slow, cause = Part("slow", opening=10), OSError()
    with pytest.raises(StartError, match="background") as caught:
        await App(Background(fail_after(1, cause)), slow).serve()
    assert (caught.value.__cause__, trio.current_time(), slow.runs) == (cause, 1, [])


async def test_a_stop_before_the_start_is_for_good(autojump_clock, diary):
    part = Part("a", diary)
    app = App(part)
    await app.stop()
    with pytest.raises(LifecycleError, match="runs only once"):
        await app.serve()
    assert (part.state, part.stop_reason, diary) == (State.STOPPED, StopReason.REQUESTED, {})


async def test_a_stopped_component_does_not_start_again(autojump_clock, diary, nursery):
    part = await nursery.start(Part("a", diary).serve)
    await part.stop()
    with pytest.raises(LifecycleError):
        await nursery.start(part.serve)
    with pytest.raises(LifecycleError):
        await serve_for(1, part)
    assert (part.state, trio.current_time()) == (State.STOPPED, 0)


@pytest.mark.parametrize(("called", "returns"), [(1, 2), (3, 3), (5, 5)])
async def test_a_second_serve_only_waits_for_the_first_to_start(
    autojump_clock, diary, nursery, called, returns
):
    part = Part("a", diary, opening=2, draining=2)
    nursery.start_soon(serve_for, 2, part)
    await trio.sleep(called)
    await part.serve()
    assert await nursery.start(part.serve) is part
    assert trio.current_time() == returns
    await trio.sleep(10)
    assert (part.runs, diary["a closed"]) == ([2], 6)


async def test_a_second_serve_learns_that_the_first_failed_to_start(autojump_clock, nursery):
    part = Part("a", opening=fail_after(1, OSError()))

    async def serve():
        with pytest.raises(StartError):
            await part.serve()

    nursery.start_soon(serve)
    await serve()


async def test_a_second_running_is_refused_and_leaves_the_first_alone(autojump_clock):
    async with Part("a").running() as part:
        with pytest.raises(LifecycleError):
            await serve_for(1, part)
        assert part.state is State.RUNNING


async def test_every_caller_of_stop_waits_for_the_one_close(autojump_clock, diary, nursery):
    part = await nursery.start(Part("a", diary, closing=3).serve)
    seen = []

    async def stop(delay):
        await trio.sleep(delay)
        await part.stop()
        seen.append((trio.current_time(), part.state))

    async with trio.open_nursery() as callers:
        for delay in (0, 0, 1, 4):
            callers.start_soon(stop, delay)
    assert seen == [(3, "STOPPED")] * 3 + [(4, "STOPPED")]


@pytest.mark.parametrize("whom", ["itself", "its app"])
async def test_waiting_for_ones_own_stop_is_refused(autojump_clock, diary, whom):
    async def handler():
        with pytest.raises(LifecycleError, match="request_stop"):
            await (job if whom == "itself" else app).stop()
        diary.note("refused")

    job = Job(handler, stop_app=True)
    app = App(job)
    await app.serve()
    assert diary == {"refused": 0}


async def test_waiting_for_the_stop_of_whatever_runs_one_is_refused(autojump_clock, diary):
    async def handler():
        with pytest.raises(LifecycleError, match="request_stop"):
            await app.stop()
        diary.note("refused")

    app = App(Resource(Job(handler).running))
    await serve_for(1, app)
    assert diary == {"refused": 0}


@pytest.mark.parametrize("way", ["serve", "start", "running"])
async def test_a_stop_during_the_start_closes_what_had_opened(autojump_clock, diary, nursery, way):
    async def interrupt():
        app.request_stop()
        await trio.sleep(10)

    first = Part("a", diary)
    app = App(first, Part("b", diary, opening=interrupt), Part("c", diary))
    if way == "serve":
        await app.serve()
    else:
        with pytest.raises(StartError, match="stopped before it had started"):
            await (nursery.start(app.serve) if way == "start" else serve_for(1, app))
    assert (diary.who("opened"), diary["a closed"], first.runs) == (["a"], 0, [])


async def test_no_task_is_left_afterwards(autojump_clock):
    before = living_tasks()
    app = App(App(Job(trio.sleep_forever)), Background(trio.sleep_forever), Part("a", checking=99))
    async with app.running():
        await app.health()
        assert living_tasks() > before
    assert (living_tasks(), trio.current_time()) == (before, 1)


async def test_hooks_see_the_context_of_the_start_and_not_of_whoever_stops(autojump_clock, nursery):
    who, seen = contextvars.ContextVar("who"), []

    async def look():
        seen.append(who.get())

    who.set("starter")
    part = Part("a", opening=look, working=look, checking=look, settling=look, closing=look)
    await nursery.start(part.serve)
    who.set("stopper")
    await part.health()
    await part.stop()
    assert seen == ["starter"] * 5
