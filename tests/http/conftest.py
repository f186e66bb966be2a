import pytest

from tests.http.clients import Shop


@pytest.fixture
def shop():
    return Shop()
