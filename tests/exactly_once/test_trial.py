"""The short forms of `make exactly-once` and `make exactly-once-django`."""

import os

import pytest

from tests.exactly_once.shop import trial as shop
from tests.exactly_once.trial import count_disordered, run_trial
from tests.postgres_server import find_programs, running_postgres

SIZE = {"orders": 300, "kills": 6}


@pytest.fixture(scope="module")
def postgres():
    if not find_programs():
        assert not os.environ.get("CI"), "CI needs PostgreSQL"
        pytest.skip("PostgreSQL is not installed")
    with running_postgres() as server:
        yield server


@pytest.mark.slow
async def test_each_order_takes_effect_once_and_in_order_despite_kills(postgres, tmp_path):
    result = await run_trial(postgres, tmp_path / "log", is_control=False, **SIZE)
    assert result.passed, result
    assert result.kills_after_commit, "no message was redelivered after its commit"


@pytest.mark.slow
async def test_without_the_outbox_and_inbox_the_same_check_fails(postgres, tmp_path):
    result = await run_trial(postgres, tmp_path / "log", is_control=True, **SIZE)
    assert not result.passed
    assert result.repeated >= result.kills_after_commit > 0


@pytest.mark.slow
async def test_a_django_order_takes_effect_once_if_it_commits(postgres, tmp_path):
    result = await shop.run_trial(postgres, tmp_path / "log", is_control=False, orders=90, kills=4)
    assert result.passed, result
    assert (result.committed, result.rolled_back) == (90, 10)


@pytest.mark.slow
async def test_a_django_view_that_sends_at_once_fails_the_same_check(postgres, tmp_path):
    result = await shop.run_trial(postgres, tmp_path / "log", is_control=True, orders=18, kills=0)
    assert not result.passed
    assert result.unwanted == 2 * result.rolled_back == 4


def test_a_shipment_that_overtakes_another_is_noticed_and_a_repeat_is_not():
    assert count_disordered([("a", 1), ("b", 2), ("a", 2), ("b", 1), ("a", 1)]) == 1
