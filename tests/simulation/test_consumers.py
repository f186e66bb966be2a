"""Consumers keep their promises, whatever the settings, the faults and the moment of the end."""

import contextlib
import itertools

import pytest

from tests.simulation.consumers import run
from tests.simulation.scenario import Scenario


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_scenarios_keep_every_promise(first):
    for seed in range(first, first + 50):
        run(seed)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "cancel"])
@pytest.mark.parametrize("kind", ["standard", "fifo", "batch"])
def test_a_small_scenario_can_be_ended_at_every_scheduler_step(kind, ending):
    def fits(seed):
        scenario = Scenario(seed, small=True)
        [options] = scenario.consumers
        found = "batch" if "batch_size" in options else "fifo" if scenario.suffix else "standard"
        calm = options["heartbeat"] and options["finish_polls"] and not scenario.faults
        return (found, scenario.ending, len(scenario.items)) == (kind, ending, 3) and calm

    seed = next(filter(fits, itertools.count()))
    for step in range(1, run(seed, small=True) + 1):
        run(seed, end_at_step=step, small=True)


def test_a_seed_takes_the_same_number_of_steps_each_time():
    assert [run(seed) for seed in range(10)] == [run(seed) for seed in range(10)]


def test_a_schedule_is_the_same_without_the_shortcuts(monkeypatch):
    with_shortcuts = [run(seed) for seed in range(10)]
    monkeypatch.setattr("tests.simulation.scheduling.direct_calls", contextlib.nullcontext)
    assert [run(seed) for seed in range(10)] == with_shortcuts
