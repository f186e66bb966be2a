"""Limits hold and lose nothing, whatever the settings and the faults."""

import pytest

from tests.simulation.limits import run


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_random_limits_keep_every_promise(first):
    for seed in range(first, first + 15):
        run(seed)


def test_a_seed_takes_the_same_number_of_steps_each_time():
    assert [run(seed) for seed in range(8)] == [run(seed) for seed in range(8)]
