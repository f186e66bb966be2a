"""Restarts, final failures and backoff."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.core.parts import NO_RESTARTS, OPTIONAL, Background, Part, fail_after, serve_for, steady
from trioruntime import App, Backoff, ComponentFailed, Job, State, Status, StopReason, Supervision


def test_the_defaults_are_five_restarts_from_one_second_up_to_thirty():
    backoff = Backoff(1, factor=2, limit=30, jitter=0.2)
    assert Supervision() == Supervision(restarts=5, reset_after=60, backoff=backoff, critical=True)


async def test_crashed_work_restarts_and_its_siblings_never_notice(autojump_clock, diary, caplog):
    flaky, sibling = Part("flaky", diary, working=fail_after(0, OSError())), Part("sibling")
    async with App(flaky, sibling, supervision=steady(5)).running() as app:
        await trio.sleep(2)
        assert (await flaky.health()).status is Status.DOWN
        flaky.working = 0
        await trio.sleep(2)
        assert (await app.health()).status is Status.UP
        assert (app.statistics().restarts, diary) == (2, {"flaky opened": 0})
    assert (flaky.runs, sibling.runs) == ([0, 1, 3], [0])
    assert [record.exc_info[0] for record in caplog.records] == [OSError] * 2


async def test_a_final_failure_stops_the_app_gracefully(autojump_clock, diary):
    cause = OSError("gone")
    flaky = Part("flaky", working=cause, supervision=steady(2))
    sibling = Part("sibling", diary, draining=2)
    with pytest.raises(ComponentFailed, match=r"flaky failed .*OSError: gone") as caught:
        await App(sibling, App(flaky)).serve()
    assert (caught.value.__cause__, flaky.runs) == (cause, [0, 1, 3])
    assert (diary["sibling drained"], sibling.stop_reason) == (5, StopReason.FAILED)


async def test_a_long_run_starts_the_count_again(autojump_clock):
    part = Part("a", working=fail_after(10, OSError()), supervision=steady(1, reset_after=10))
    await serve_for(43.5, part)
    assert part.runs == [0, 11, 22, 33]


async def test_a_stop_does_not_wait_for_a_backoff(autojump_clock):
    part = Part("a", working=OSError(), supervision=steady(5))
    await serve_for(4, part)
    assert (part.runs, trio.current_time()) == ([0, 1, 3], 4)


async def test_a_group_is_never_raised(autojump_clock):
    first, second = OSError(), KeyError()
    with pytest.raises(ComponentFailed) as caught:
        await Part("a", working=ExceptionGroup("", [first, second]), supervision=steady(0)).serve()
    assert (caught.value.__cause__, *caught.value.errors) == (first, second)


async def test_what_is_not_critical_stays_open_and_down(autojump_clock, diary):
    app = App(Part("a", diary, working=OSError(), supervision=OPTIONAL), Part("b"))
    async with app.running():
        await trio.sleep(100)
        members = (await app.health()).components
        assert (members["a"].status, members["b"].status) == (Status.DOWN, Status.UP)
    assert diary["a closed"] == 100


async def test_a_failure_ends_at_an_inner_app_that_is_not_critical(autojump_clock):
    inner = App(Part("a", working=OSError(), supervision=NO_RESTARTS), supervision=OPTIONAL)
    async with App(inner).running() as app:
        await trio.sleep(1)
        assert (inner.state, app.state) == (State.STOPPED, State.RUNNING)


async def test_a_failure_cancels_the_body_of_running(autojump_clock):
    with pytest.raises(ComponentFailed):
        await serve_for(99, Job(fail_after(1, OSError()), supervision=NO_RESTARTS))
    assert trio.current_time() == 1


async def test_a_crash_in_the_background_of_open_is_final_at_once(autojump_clock, diary):
    cause = OSError()
    with pytest.raises(ComponentFailed, match="crashed in the background") as caught:
        await App(Background(fail_after(1, cause)), Part("a", diary, draining=2)).serve()
    assert (caught.value.__cause__, diary["a drained"]) == (cause, 3)


async def test_a_background_crash_that_is_not_critical_stops_only_its_member(autojump_clock):
    member = Background(fail_after(1, OSError()), supervision=OPTIONAL)
    async with App(member).running() as app:
        await trio.sleep(2)
        assert (member.state, app.state) == (State.STOPPED, State.RUNNING)


async def test_a_crash_that_leaves_nothing_running_is_always_raised(autojump_clock):
    with pytest.raises(ComponentFailed):
        await Background(fail_after(1, OSError()), supervision=OPTIONAL).serve()


@given(
    first=st.floats(0, 900),
    factor=st.floats(1, 1000),
    jitter=st.floats(0, 1),
    attempt=st.integers(1, 10**9),
)
def test_delays_grow_to_the_limit_and_jitter_only_shortens_them(first, factor, jitter, attempt):
    backoff = Backoff(first, factor=factor, jitter=jitter)
    longest = backoff.delay(attempt, chance=0)
    assert backoff.delay(1, chance=0) == first <= longest <= backoff.delay(attempt + 1, 0) <= 900
    assert longest * (1 - jitter) <= backoff.delay(attempt) <= longest


@pytest.mark.parametrize("factor", [1.01, 2, 1000])
def test_a_long_outage_reaches_the_limit(factor):
    assert Backoff(1, factor=factor, jitter=0).delay(10_000) == 900
