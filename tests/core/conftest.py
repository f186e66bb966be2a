import pytest

from tests.core.parts import Diary


@pytest.fixture
def diary():
    return Diary()
