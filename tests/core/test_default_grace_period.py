"""A run that is given no grace period has 30 seconds, or as many as its timeouts need."""

import pytest
import trio

from tests.core.parts import Part, deaf_for, serve_for
from trioruntime import App, ConfigError, ShutdownError


async def test_five_slow_members_stop_within_thirty_seconds(autojump_clock):
    parts = [Part(f"p{n}", draining=trio.sleep_forever, closing=4) for n in range(5)]
    with pytest.raises(ShutdownError, match="did not close in time"):
        await serve_for(0, App(*parts))
    assert trio.current_time() <= 29


async def test_a_lone_component_has_the_same_plan(diary, autojump_clock):
    await serve_for(0, Part("worker", diary, draining=19, closing=8))
    assert diary["worker closed"] == 27


async def test_short_timeouts_do_not_lengthen_it(autojump_clock):
    hang = trio.sleep_forever
    parts = [Part(f"p{n}", draining=hang, settling=hang, closing=hang) for n in range(5)]
    with pytest.raises(ShutdownError):
        await serve_for(0, App(*parts, shutdown_timeout=19))
    assert trio.current_time() <= 29


@pytest.mark.parametrize("seconds", [25, 28, 600, 1e6])
async def test_a_long_drain_is_kept_and_leaves_time_to_close(seconds, diary, autojump_clock):
    worker = Part("worker", diary, draining=trio.sleep_forever, settling=3, closing=4)
    await serve_for(0, App(App(worker, shutdown_timeout=seconds)))
    assert diary["worker closed"] == seconds + 7


async def test_long_closes_are_all_kept_and_so_is_the_drain(diary, autojump_clock):
    slow = {"draining": 14.5, "settling": 59, "closing": 59, "close_timeout": 60}
    await serve_for(0, App(Part("a", diary, **slow), Part("b", diary, **slow)))
    assert diary.keys() >= {"a drained", "a settled", "b closed"}
    assert diary["a closed"] == 14.5 + 3 * 59


async def test_cancelled_work_keeps_its_close_timeout(diary, autojump_clock):
    worker = Part("worker", diary, draining=deaf_for(59), settling=39, closing=39)
    await serve_for(0, App(worker, shutdown_timeout=20, close_timeout=40))
    assert diary["worker closed"] == 59 + 39 + 39


async def test_a_flush_timeout_on_the_instance_is_kept(diary, autojump_clock):
    logs = Part("logs", diary, draining=trio.sleep_forever, closing=90)
    logs.flush_timeout = 90
    await serve_for(0, App(logs))
    assert diary["logs closed"] == 15 + 90


async def test_a_component_can_refuse_only_a_grace_period_that_was_given(diary, caplog):
    class Demanding(Part):
        def check_timeouts(self):
            if self.close_timeout < 5:
                raise ConfigError("it needs 5 s to close")

    with pytest.raises(ConfigError, match="needs 5 s"):
        await App(Demanding("db"), grace_period=30).serve()
    await serve_for(0, App(Demanding("db", diary)))
    assert "db closed" in diary
    assert "db does not fit the default grace period: it needs 5 s" in caplog.text
