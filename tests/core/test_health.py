"""What a component tells of itself: health, statistics, observations and log lines."""

import contextlib
import dataclasses
import logging

import pytest
import trio

from tests.core.parts import Part, deaf_for, serve_for, steady
from trioruntime import (
    App,
    Component,
    ComponentError,
    ConfigError,
    Health,
    Job,
    Observation,
    State,
    Status,
)


@pytest.mark.parametrize(
    ("checking", "status", "takes"),
    [(0.5, "UP", 0.5), (OSError(), "DOWN", 0), (9, "TIMEOUT", 1), (TimeoutError(), "TIMEOUT", 0)],
)
async def test_health_gives_the_result_of_the_check(autojump_clock, checking, status, takes):
    async with Part("a", checking=checking).running() as part:
        assert await part.health() == Health(status=status, state=State.RUNNING)
        assert trio.current_time() == takes


async def test_only_what_is_running_is_checked_or_up(autojump_clock, nursery):
    part, seen = Part("a", opening=2, draining=2), []
    seen.append(await part.health())
    nursery.start_soon(serve_for, 2, part)
    await trio.sleep(1)
    for _ in range(4):
        seen.append(await part.health())
        await trio.sleep(2)
    assert [each.state for each in seen] == list(State)
    assert [each.state for each in seen if each.status is Status.UP] == [State.RUNNING]
    assert part.checks == 1


async def test_a_frozen_check_runs_once_however_often_it_is_probed(autojump_clock):
    async with Part("a", checking=10.5).running() as part:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(part.health)
        statuses = [(await part.health()).status for _ in range(10)]
    assert (statuses, part.checks) == (["TIMEOUT"] * 9 + ["UP"], 1)


async def test_a_check_that_was_once_stuck_does_not_spoil_the_stop(autojump_clock):
    async with Part("a", checking=deaf_for(100)).running() as part:
        assert (await part.health()).status is Status.TIMEOUT
        await trio.sleep(200)


async def test_health_can_always_be_cancelled():
    with trio.CancelScope() as scope:
        scope.cancel()
        await Component().health()
    assert scope.cancelled_caught


async def test_an_app_lists_all_but_counts_only_those_with_readiness(autojump_clock):
    queue, db = Part("queue", checking=OSError(), readiness=False), Part("db")
    async with App(queue, App(db, Part("cache", checking=0.5), name="stores")).running() as app:
        health = await app.health()
        assert (health.status, health.components["queue"].status) == ("UP", "DOWN")
        db.checking = 9
        health = await app.health(timeout=2)
        assert health.status == health.components["stores"].components["db"].status == "TIMEOUT"
        assert trio.current_time() == 2.5


async def test_a_check_may_ask_for_anothers_health_and_a_cycle_only_times_out(autojump_clock):
    db = Part("db")
    async with App(db, Part("api", checking=db.health)).running() as app:
        assert (await app.health()).status is Status.UP
        db.checking = lambda: app.health(timeout=5)
        assert (await app.health()).status is Status.TIMEOUT


async def test_statistics_are_a_frozen_snapshot_summed_over_the_app(autojump_clock):
    async with App(Job(trio.sleep, 2), App(Job(trio.sleep, 9))).running() as app:
        await trio.sleep(1)
        early = app.statistics()
        await trio.sleep(2)
        assert (early.active_jobs, app.statistics().active_jobs) == (2, 1)
    assert (early.state, early.components["sleep"].active_jobs) == (State.RUNNING, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        early.active_jobs = 0


@dataclasses.dataclass
class Recorder:
    seen: list = dataclasses.field(default_factory=list)

    def __call__(self, each):
        self.seen.append((each.component, each.stage, each.outcome, each.seconds))


async def test_the_life_of_a_component_is_observed(autojump_clock):
    recorder = Recorder()
    part = Part("a", opening=2, closing=3, supervision=steady(1), observers=[recorder])
    part.working = OSError()
    async with part.running():
        await trio.sleep(0.5)
        part.working = 0
        await trio.sleep(1)
        await part.health()
    assert recorder.seen == [
        ("a", "start", "success", 2),
        ("a", "restart", "success", 1),
        ("a", "readiness", "success", 0),
        ("a", "shutdown", "success", 3),
    ]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ({"opening": OSError()}, ("start", "failure", 0)),
        ({"opening": 99}, ("start", "timeout", 30)),
        ({"draining": 99, "shutdown_timeout": 15}, ("shutdown", "timeout", 15)),
        ({"closing": OSError()}, ("shutdown", "failure", 0)),
        ({"draining": 99, "shutdown_timeout": 60}, ("shutdown", "cancelled", 39)),
    ],
)
async def test_what_goes_wrong_is_observed_with_its_outcome(autojump_clock, plan, expected):
    recorder = Recorder()
    with trio.move_on_after(40), contextlib.suppress(ComponentError):
        await serve_for(1, Part("a", observers=[recorder], **plan))
    assert ("a", *expected) in recorder.seen


async def test_a_member_whose_turn_never_came_is_not_observed(autojump_clock):
    recorder = Recorder()
    with pytest.raises(ComponentError):
        await App(Part("a", opening=OSError()), Part("b", observers=[recorder])).serve()
    assert recorder.seen == []


def test_observers_add_up_down_the_tree_and_each_hears_once():
    own, outer, lent, twice = Recorder(), Recorder(), Recorder(), []
    part, lender = Part("a", observers=[own, twice.append]), Component()
    lender.app_observers = [lent]
    App(App(part), lender, observers=[outer, twice.append])
    part.observe("send", "success", seconds=2, count=3)
    assert own.seen == outer.seen == lent.seen == [("a", "send", "success", 2)]
    tags = {"component": "a", "backend": "runtime", "stage": "send", "outcome": "success"}
    assert twice == [Observation(**tags, seconds=2, count=3)]


@pytest.mark.parametrize("tags", [("http://a/queue", "success"), ("send", "OSError: gone")])
def test_free_text_cannot_become_a_tag(tags):
    with pytest.raises(ConfigError, match="must be '"):
        Component(observers=[Recorder()]).observe(*tags)


async def test_an_observer_that_raises_is_logged_and_changes_nothing(autojump_clock, caplog):
    recorder = Recorder()
    await serve_for(1, Part("a", observers=[lambda _: 1 / 0, recorder]))
    assert [stage for _, stage, *_ in recorder.seen] == ["start", "shutdown"]
    assert "ZeroDivisionError" in caplog.text


async def test_start_and_stop_each_log_one_line_for_each_component(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trioruntime")
    await serve_for(1, App(Part("db", opening=1, closing=0.5), Part("api", draining=2)))
    plan, *lines = caplog.messages
    assert plan.startswith("app stops within 29 s")
    assert lines == [
        *("db started in 1.000 s", "api started in 0.000 s", "app started in 1.000 s"),
        *("api stopped in 2.000 s", "db stopped in 2.500 s", "app stopped in 2.500 s"),
    ]
