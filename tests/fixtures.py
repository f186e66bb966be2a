import sys

import pytest


@pytest.fixture(params=["trio-asyncio", "thread"])
def loop_kind(request, monkeypatch):
    """Run the test on both kinds of asyncio loop that a bridge may use."""
    if request.param == "thread":
        monkeypatch.setitem(sys.modules, "trio_asyncio", None)
    elif sys.version_info >= (3, 14):
        pytest.skip("trio-asyncio doesn't run on this Python")
    return request.param
