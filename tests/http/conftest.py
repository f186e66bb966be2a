import pytest

from tests.http.clients import BridgedServer, Shop
from trioruntime.bridge._loops import TRIO_ASYNCIO_RUNS


@pytest.fixture(autouse=True)
def outside_kubernetes(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(params=["trio", "asyncio"])
def driver(request, monkeypatch):
    """Run the test with its app on Trio, and then with the app and HTTP/1 on a bridge's loop."""
    if request.param == "asyncio":
        if not TRIO_ASYNCIO_RUNS and {"mock_clock", "autojump_clock"} & set(request.fixturenames):
            pytest.skip("a bridge follows a virtual clock only with trio-asyncio")
        monkeypatch.setattr(request.module, "HttpServer", BridgedServer)
    return request.param


@pytest.fixture
def shop():
    return Shop()
