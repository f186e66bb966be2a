"""The short form of `make limits`. It checks no times."""

import pytest

from tests.exactly_once.test_trial import postgres  # noqa: F401
from tests.limits.trial import parts
from tests.limits.trial.fleet import Event, running_counts


@pytest.mark.slow
async def test_real_replicas_keep_a_limit_through_restarts_kills_and_a_freeze(postgres, tmp_path):  # noqa: F811
    restarts = await parts.restarts(postgres, tmp_path, rounds=2, life=6)
    assert (restarts.most_at_once, restarts.unfinished) == (parts.LIMIT, 0)
    takeover = await parts.takeover(postgres, tmp_path, life=6)
    assert (takeover.cancelled_on_waking, takeover.finished_on_waking) == (parts.HELD_KEYS, 0)


def test_handlers_of_a_key_are_counted_across_processes_until_they_end_or_die():
    steps = [("start", 1, "a"), ("start", 2, "a"), ("start", 2, "b"), ("death", 2)]
    steps += [("start", 3, "a"), ("cancel", 1, "a"), ("finish", 3, "a"), ("start", 1, "a")]
    events = [Event(at, *step) for at, step in enumerate(steps)]
    assert [count for _, count in running_counts(events)] == [1, 2, 1, 2, 1]
