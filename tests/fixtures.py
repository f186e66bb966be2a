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
