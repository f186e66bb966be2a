import pytest

from tests.http.clients import BridgedServer, Shop


@pytest.fixture(autouse=True)
def outside_kubernetes(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(params=["trio", "asyncio"])
def driver(request, monkeypatch):
    """Run the test with its app on Trio, and then with the app and HTTP/1 on a bridge's loop."""
    if request.param == "asyncio":
        monkeypatch.setattr(request.module, "HttpServer", BridgedServer)
    return request.param


@pytest.fixture
def shop():
    return Shop()
