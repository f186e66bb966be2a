"""The order of the stop, its deadlines, cancellation, errors and stuck code."""

from contextlib import asynccontextmanager

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from tests.core.parts import DEFAULT_DRAIN, Diary, Part, deaf_for, living_tasks, serve_for
from trioruntime import (
    App,
    Component,
    ShutdownError,
    ShutdownStuck,
    StartTimeout,
    State,
    StopReason,
)


async def test_all_drain_then_all_settle_then_each_closes_in_reverse(autojump_clock, diary):
    a = Part("a", diary, draining=4, settling=1, closing=1)
    b = Part("b", diary, draining=2, settling=2, closing=1)
    await serve_for(10, App(a, App(b)))
    assert diary == {
        "a opened": 0,
        "b opened": 0,
        "b drained": 12,
        "a drained": 14,
        "a settled": 15,
        "b settled": 16,
        "b closed": 17,
        "a closed": 18,
    }
    assert a.stop_reason is b.stop_reason is StopReason.REQUESTED


async def test_the_drain_deadline_cancels_and_is_only_a_warning(autojump_clock, diary, caplog):
    await serve_for(1, Part("a", diary, draining=99))
    ended = 1 + DEFAULT_DRAIN
    assert diary == pytest.approx({"a opened": 0, "a settled": ended, "a closed": ended})
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "drain ran out of time" in caplog.text


@pytest.mark.parametrize(("timeouts", "ends"), [([2], 3), ([60], 16), ([None, 0], 2), ([3, 9], 4)])
async def test_a_timeout_on_a_request_can_only_shorten_the_drain(
    autojump_clock, diary, nursery, timeouts, ends
):
    app = await nursery.start(App(Part("a", diary, draining=99), shutdown_timeout=15).serve)
    for timeout in timeouts:
        await trio.sleep(1)
        app.request_stop(timeout=timeout)
    await app.stop()
    assert diary["a closed"] == ends


async def test_work_that_does_not_drain_is_cancelled_at_once_and_quietly(
    autojump_clock, diary, caplog
):
    part = Part("a", diary, draining=5)
    part.drains = False
    await serve_for(1, part)
    assert (diary["a closed"], diary.who("drained"), caplog.text) == (1, [], "")


async def test_a_hung_settle_costs_only_close_timeout(autojump_clock, diary):
    parts = [Part(name, diary, settling=99) for name in "ab"]
    await serve_for(1, App(*parts, close_timeout=5))
    assert (diary["a closed"], diary.who("settled")) == (6, [])


async def test_each_close_has_its_own_allowance(autojump_clock, diary):
    with pytest.raises(ShutdownError, match=r"b did not close in time.*parts\.py") as caught:
        await serve_for(1, App(Part("a", diary, closing=4), Part("b", diary, closing=99)))
    assert caught.value.component == "b"
    assert diary["a closed"] < 30


@pytest.mark.parametrize("phase", ["draining", "settling", "closing"])
async def test_the_stop_goes_on_past_errors_and_raises_them_as_one(autojump_clock, diary, phase):
    first, second = OSError("first"), KeyError("second")
    app = App(Part("a", diary), Part("b", **{phase: second}), Part("c", **{phase: first}))
    with pytest.raises(ShutdownError, match="c failed to stop cleanly") as caught:
        await serve_for(1, app)
    assert caught.value.__cause__ is first
    assert [error.__cause__ for error in caught.value.errors] == [second]
    assert diary["a closed"] == 1


async def test_a_components_own_shutdown_error_is_raised_as_it_is(autojump_clock):
    class FlushTimeout(ShutdownError):
        pass

    class Shipper(Component):
        @asynccontextmanager
        async def open(self):
            async with trio.open_nursery():
                yield
                raise FlushTimeout("3 events lost")

    with pytest.raises(FlushTimeout, match="3 events lost") as caught:
        await serve_for(1, App(Shipper()))
    assert caught.value.component == "shipper"


async def test_stopping_one_member_drains_and_closes_only_that_one(autojump_clock, diary):
    async with App(Part("a", diary), Part("b", diary, draining=2)).running() as app:
        await trio.sleep(1)
        await app["b"].stop()
        assert (diary["b closed"], diary.who("drained")) == (3, ["b"])
        assert app.state is app["a"].state is State.RUNNING
    assert diary.who("closed") == ["b", "a"]


async def test_a_handler_may_wait_for_the_stop_of_a_sibling(autojump_clock, diary):
    sibling = Part("b", diary)
    await serve_for(5, App(Part("a", diary, working=sibling.stop), sibling))
    assert (diary["b closed"], diary["a drained"]) == (0, 5)


async def test_cancellation_skips_only_the_drain_and_then_propagates(autojump_clock, diary):
    parts = [Part(name, diary, draining=9, settling=1, closing=1) for name in "ab"]
    with trio.move_on_after(10) as scope:
        await App(*parts).serve()
    assert scope.cancelled_caught
    assert (diary["a settled"], diary["b closed"], diary["a closed"]) == (11, 12, 13)
    assert diary.who("drained") == []
    assert {part.stop_reason for part in parts} == {StopReason.CANCELLED}


async def test_cancellation_cuts_short_a_drain_that_has_begun(autojump_clock, diary):
    with trio.move_on_after(3) as scope:
        await serve_for(1, Part("a", diary, draining=9, closing=1))
    assert (scope.cancelled_caught, diary["a closed"]) == (True, 4)


async def test_cleanup_under_cancellation_is_bounded_and_its_errors_only_logged(
    autojump_clock, caplog
):
    with trio.move_on_after(1) as scope:
        await App(Part("a", closing=OSError("disk full")), Part("b", closing=99)).serve()
    assert scope.cancelled_caught
    assert trio.current_time() < 30
    assert "disk full" in caplog.text
    assert "b did not close in time" in caplog.text


@pytest.mark.parametrize(
    "error", [KeyError(), ExceptionGroup("", [KeyError()]), KeyboardInterrupt(), SystemExit(3)]
)
async def test_running_stops_gracefully_and_passes_on_the_bodys_exception(
    autojump_clock, diary, error
):
    with pytest.raises(type(error)) as caught:
        async with App(Part("a", diary, draining=2), Part("b", closing=OSError())).running():
            await trio.sleep(1)
            raise error
    assert caught.value is error
    assert (error.__context__, diary["a drained"], diary["a closed"]) == (None, 3, 3)


@pytest.mark.parametrize("phase", ["opening", "working", "draining", "settling", "closing"])
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
async def test_an_exit_from_a_hook_closes_the_rest_and_is_raised_as_it_is(
    autojump_clock, diary, phase, kind
):
    with pytest.raises(kind):
        await serve_for(1, App(Part("a", diary), Part("b", **{phase: kind()})))
    assert diary.who("closed") == ["a"]


@pytest.mark.parametrize(
    ("phase", "given_up"), [("draining", 21), ("settling", 11), ("closing", 11)]
)
async def test_stuck_code_is_named_and_passed_by_but_waited_for(
    autojump_clock, diary, caplog, phase, given_up
):
    timeouts = {"shutdown_timeout": 15, "close_timeout": 5}
    app = App(Part("a", diary), Part("b", **{phase: deaf_for(100)}, **timeouts))
    with pytest.raises(ShutdownStuck, match="b ignored its cancellation"):
        await serve_for(1, app)
    assert (diary["a closed"], trio.current_time()) == (given_up, 101)
    assert "Task 'b " in caplog.text
    assert "in ignore_cancellation" in caplog.text


async def test_a_stuck_open_is_passed_by_and_closed_if_it_gets_through(autojump_clock, diary):
    with pytest.raises(StartTimeout) as caught:
        await App(Part("a", diary), Part("b", diary, opening=deaf_for(100), closing=1)).serve()
    assert [type(error) for error in caught.value.errors] == [ShutdownStuck]
    assert (diary["a closed"], diary["b closed"]) == (35, 101)


async def test_the_close_after_a_stuck_open_is_bounded_too(autojump_clock):
    with pytest.raises(StartTimeout):
        await Part("b", opening=deaf_for(100), closing=trio.sleep_forever).serve()
    assert trio.current_time() == 105


async def test_request_stop_works_from_a_thread(nursery):
    part = Part("a")
    async with trio.open_nursery() as serving:
        await serving.start(part.serve)
        await trio.to_thread.run_sync(part.request_stop)
    assert (part.stop_reason, part.diary.who("closed")) == (StopReason.REQUESTED, ["a"])


def test_request_stop_needs_no_event_loop_before_or_after_the_run():
    unused, used = Part("a"), Part("b")
    trio.run(serve_for, 0, used)
    unused.request_stop()
    used.request_stop(timeout=0)
    assert unused.state is used.state is State.STOPPED


durations = st.fixed_dictionaries(
    {phase: st.integers(0, 2) for phase in ("opening", "draining", "settling", "closing")}
)
moments = st.tuples(
    st.sampled_from(["cancel", "app", "inner", "a", "b", "c"]),
    st.integers(0, 8),
    st.integers(0, 12),
)


@settings(max_examples=2 * settings.default.max_examples)
@given(st.tuples(durations, durations, durations), st.lists(moments, max_size=3))
def test_whenever_stops_and_cancellations_come_all_that_opened_closes_once(plans, events):
    diary = Diary()
    a, b, c = (Part(name, diary, **plan) for name, plan in zip("abc", plans, strict=True))
    inner = App(b, c)
    everything = {"app": App(a, inner), "inner": inner, "a": a, "b": b, "c": c}

    async def disturb(scope, target, seconds, turns):
        await trio.sleep(seconds)
        for _ in range(turns + 1):
            await trio.lowlevel.checkpoint()
        scope.cancel() if target == "cancel" else everything[target].request_stop()

    async def main():
        before = living_tasks()
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                for event in [*events, ("app", 20, 0)]:
                    nursery.start_soon(disturb, scope, *event)
                await everything["app"].serve()
            assert {each.state for each in everything.values()} == {State.STOPPED}
        assert living_tasks() == before

    trio.run(main, clock=MockClock(autojump_threshold=0))
    assert sorted(diary.who("closed")) == diary.who("opened")
    if {target for target, *_ in events} <= {"cancel", "app"}:
        assert diary.who("closed") == diary.who("opened")[::-1]
        assert sorted(diary.who("settled")) == diary.who("opened")
