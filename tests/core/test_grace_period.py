"""One number bounds the whole stop."""

import random
import threading
import time

import pytest
import trio

from tests.core.parts import DEFAULT_DRAIN, Part, deaf_for, serve_for
from trioruntime import App, ConfigError, Job, ShutdownError, ShutdownStuck
from trioruntime._core.component import lifecycle_of
from trioruntime._core.stop_plan import StopPlan

ROUNDING = 1e-9


class Flushing(Part):
    flush_timeout = 5


async def seconds_to_stop(app):
    """Return how long *app* took to become STOPPED, and what it raised once all code had ended."""
    try:
        async with app.running():
            began = trio.current_time()
            await app.stop()
            seconds = trio.current_time() - began
    except ShutdownError as error:
        return seconds, error
    return seconds, None


@pytest.mark.parametrize(("grace_period", "needs"), [(5, 2.4), (30, 19), (120, 104.9)])
async def test_the_drain_gets_all_that_is_not_reserved(grace_period, needs, diary, autojump_clock):
    members = Flushing("logs"), Flushing("metrics"), Part("worker", diary, draining=needs)
    await serve_for(0, App(*members, grace_period=grace_period))
    assert diary["worker drained"] == needs


async def test_unused_time_goes_to_later_phases(diary, autojump_clock):
    await serve_for(0, App(Part("db", diary, settling=8, closing=12), grace_period=30))
    assert (diary["db settled"], diary["db closed"]) == (8, 20)


@pytest.mark.parametrize("grace_period", [2, 5, 30, 120])
@pytest.mark.parametrize("hang", [trio.sleep_forever, deaf_for(1000)], ids=["hung", "stuck"])
async def test_it_holds_with_everything_hung(grace_period, hang, diary, autojump_clock):
    parts = [Part(f"p{n}", draining=hang, settling=hang, closing=hang) for n in range(20)]
    logs = Flushing("logs", diary, closing=grace_period / 50)
    nested = App(*parts[:5], App(*parts[5:10]), name="nested")
    seconds, error = await seconds_to_stop(
        App(logs, nested, *parts[10:], grace_period=grace_period)
    )
    assert grace_period / 3 < seconds <= grace_period - 1 + ROUNDING
    assert isinstance(error, ShutdownStuck) == (hang is not trio.sleep_forever)
    assert {"logs settled", "logs closed"} <= diary.keys()


async def test_a_member_that_was_already_stopping_is_held_to_it_too(autojump_clock):
    stuck = deaf_for(1000)
    slow = Part("slow", draining=stuck, settling=stuck, closing=stuck)
    app = App(slow, grace_period=5)
    with pytest.raises(ShutdownStuck):
        async with app.running():
            slow.request_stop()
            await trio.sleep(0.1)
            await app.stop()
            stopped_at = trio.current_time()
    assert stopped_at <= 4.1


async def test_given_timeouts_stand(diary, autojump_clock):
    worker = Part("worker", diary, draining=100, settling=4.9, closing=4.9)
    app = App(worker, grace_period=30, shutdown_timeout=15, close_timeout=5)
    await serve_for(0, app)
    assert diary["worker closed"] == pytest.approx(24.8)


async def test_timeouts_that_cannot_fit_are_refused_with_their_sum(diary):
    app = App(Part("worker", diary, shutdown_timeout=25), grace_period=30, close_timeout=5)
    with pytest.raises(ConfigError, match=r"25 s for draining .* \+ 5 s for closing .* = 37 s"):
        await app.serve()
    assert not diary


async def test_the_start_logs_the_plan(caplog):
    caplog.set_level("INFO")
    await serve_for(0, App(grace_period=120))
    assert "app stops within 119 s of a request" in caplog.text
    assert "up to 105.0 s to drain" in caplog.text


async def test_the_variable_outranks_the_argument(monkeypatch, diary, autojump_clock):
    monkeypatch.setenv("TRIORUNTIME_GRACE_PERIOD", " 120\r\n")
    await serve_for(0, App(Part("worker", diary, draining=100), grace_period=30))
    assert "worker drained" in diary


async def test_the_variable_is_not_for_an_app_that_a_component_runs(monkeypatch):
    monkeypatch.setenv("TRIORUNTIME_GRACE_PERIOD", "120")
    inner = App()
    outer = Job(serve_for, 0, inner)
    await outer.serve()
    assert (outer.shutdown_timeout, inner.shutdown_timeout) == pytest.approx((105, DEFAULT_DRAIN))


@pytest.mark.parametrize("text", ["30s", "nan", "inf", "1", "-5"])
async def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("TRIORUNTIME_GRACE_PERIOD", text)
    with pytest.raises(ConfigError, match="TRIORUNTIME_GRACE_PERIOD must be"):
        await App().serve()


@pytest.mark.parametrize("value", [0, 1, -1, True, "30", float("inf"), float("nan")])
def test_a_bad_argument_is_refused(value):
    with pytest.raises(ConfigError, match="grace_period must be"):
        App(grace_period=value)


def test_a_nested_app_has_none():
    with pytest.raises(ConfigError, match="belongs to the outermost App"):
        App(App(grace_period=30))


async def test_it_counts_from_a_request_that_trio_was_too_busy_to_see(monkeypatch, autojump_clock):
    app = App(Part("worker", draining=trio.sleep_forever), grace_period=30)
    async with app.running():
        asked_at = time.monotonic() - 10
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: asked_at)
            (thread := threading.Thread(target=app.request_stop)).start()
            thread.join()
        await app.stop()
    assert 5 < trio.current_time() < 9.4


def random_tree(rng, depth=0):
    options = {}
    if depth and rng.random() < 0.15:
        options[rng.choice(["shutdown_timeout", "close_timeout"])] = 1
    if depth == 0 or (depth < 3 and rng.random() < 0.2):
        members = [random_tree(rng, depth + 1) for _ in range(rng.randint(0, 8))]
        return App(*members, name=f"a{rng.random()}", **options)
    return rng.choice([Part, Part, Flushing])(f"p{rng.random()}", **options)


def in_order_of_closing(node):
    for member in reversed(node.members):
        yield from in_order_of_closing(member)
    yield node


def test_any_stop_ends_in_time_and_leaves_every_hook_some_time():
    planned = 0
    for seed in range(500):
        rng = random.Random(seed)
        root = lifecycle_of(random_tree(rng))
        grace_period = rng.choice([None, 2, 5, 30, 120, rng.uniform(2, 1000)])
        try:
            plan = StopPlan(root, grace_period)
        except ConfigError:
            assert grace_period and any(node.given.keys() - {"name"} for node in root.downward()), (
                seed
            )
            continue
        planned += 1
        root.replace_defaults(plan.defaults())
        nodes = list(in_order_of_closing(root))

        def spend(now, limits, rng=rng, seed=seed):
            """Let the slowest hook end at once, in time, at its deadline, or never."""
            for limit in limits:
                assert now < limit.deadline < limit.stuck_at, seed
            deadline = max(limit.deadline for limit in limits)
            stuck_at = max(limit.stuck_at for limit in limits)
            return rng.choice([now, rng.uniform(now, deadline), deadline, stuck_at, stuck_at])

        plan.begin(100)
        drains = [plan.drain(node, 100) for node in nodes]
        for node, limit in zip(nodes, drains, strict=True):
            assert limit.deadline - 100 == pytest.approx(node.component.shutdown_timeout), seed
        now = spend(100, drains)
        settles = [plan.settle(node, now) for node in nodes]
        for node, limit in zip(nodes, settles, strict=True):
            assert limit.deadline - now >= node.given.get("close_timeout", 0) - ROUNDING, seed
        now = spend(now, settles)
        for node in nodes:
            now = spend(now, [plan.close(node, now, float("inf"))])
        assert now <= 100 + (grace_period or plan.grace_period) - 1 + ROUNDING, seed
    assert planned > 300


@pytest.mark.parametrize("late", [20, 25, 28.7, 29, 40])
def test_a_late_stop_shares_out_what_is_left(late):
    root = lifecycle_of(App(Flushing("logs"), Part("db"), Part("worker")))
    plan = StopPlan(root, 30)
    plan.begin(0)
    now = plan.settle(root, late).stuck_at
    assert now > late or late >= 29
    for node in in_order_of_closing(root):
        now = plan.close(node, now, float("inf")).stuck_at
    assert now <= max(late, 29) + ROUNDING
