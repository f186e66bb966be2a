import sys

import pytest

from trioruntime.local import LocalAws


class Observations(list):
    def __call__(self, observation):
        self.append(observation)

    def total(self, stage, outcome="success"):
        return sum(each.count for each in self if (each.stage, each.outcome) == (stage, outcome))


@pytest.fixture
def observations():
    return Observations()


@pytest.fixture
def local_aws():
    local = LocalAws()
    with local.standing_in():
        yield local


@pytest.fixture(params=["trio-asyncio", "thread"])
def loop_kind(request, monkeypatch):
    """Run the test on both kinds of asyncio loop that a bridge may use."""
    if request.param == "thread":
        monkeypatch.setitem(sys.modules, "trio_asyncio", None)
    elif sys.version_info >= (3, 14):
        pytest.skip("trio-asyncio doesn't run on this Python")
    return request.param
