"""Through stops, outages and deaths of the process, only bad messages become dead letters."""

import pytest

from tests.simulation.blame import run


@pytest.mark.parametrize("first", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_random_scenarios_blame_only_the_bad_messages(first):
    for seed in range(first, 20 + 10 * first):
        run(seed)


def test_a_seed_takes_the_same_number_of_steps_each_time():
    assert [run(seed) for seed in range(5)] == [run(seed) for seed in range(5)]
