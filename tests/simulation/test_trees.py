"""The lifecycle keeps its promises, whatever the components do and whenever the end comes."""

import itertools

import pytest

from tests.simulation.trees import World, run, simulate


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_trees_keep_every_promise(first):
    for seed in range(first, first + 50):
        run(seed)


@pytest.mark.parametrize("ending", ["stop", "member", "shorten", "cancel"])
@pytest.mark.slow
def test_a_small_tree_can_be_ended_at_every_scheduler_step(ending):
    def fits(seed):
        world = World(seed, None)
        small = len(world.parts) == 2 and len(world.everyone) == 3
        return small and world.ending == ending and world.trouble > 0.1 and world.end_at > 4

    seed = next(filter(fits, itertools.count()))
    for step in range(1, run(seed) + 1):
        run(seed, end_at_step=step)


def test_the_same_seed_gives_the_same_trace():
    for seed in range(20):
        one, other = simulate(seed), simulate(seed)
        assert (one.trace, one.steps) == (other.trace, other.steps)
