import asyncio
import contextvars
import threading

import pytest

from tests.loops import use_loop


@pytest.fixture(params=["trio", "thread", "host"])
def any_loop(request, monkeypatch):
    """Run the test on each kind of loop. The host's is what `running_in_asyncio` would provide."""
    if request.param != "host":
        use_loop(monkeypatch, request.param)
        yield request.param
        return

    def run():
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    loop = asyncio.SelectorEventLoop()
    thread = threading.Thread(target=run)
    thread.start()
    host = contextvars.ContextVar("host_loop", default=loop)
    monkeypatch.setattr("trioruntime.bridge._loops.host_loop", host)
    monkeypatch.setattr("trioruntime.bridge._bridge.host_loop", host)
    yield request.param
    assert thread.is_alive()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    assert "create_task" not in vars(loop)
