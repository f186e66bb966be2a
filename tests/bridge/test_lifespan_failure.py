"""An App that fails in a lifespan stops the ASGI server, and no other host."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import threading

import fastapi
import httpx
import pytest
import trio

from trioruntime import App, ComponentFailed, Job, Supervision
from trioruntime.bridge import running_in_asyncio

SERVICE = """
import asyncio, contextlib, threading, fastapi, trio
from trioruntime import App, Job, Supervision
from trioruntime.bridge import running_in_asyncio

async def crash():
    await trio.to_thread.run_sync(should_crash.wait)
    raise OSError("broken")

@contextlib.asynccontextmanager
async def lifespan(api):
    try:
        async with running_in_asyncio(App(Job(crash, supervision=Supervision(restarts=0)))):
            yield
    finally:
        has_ended.set()

should_crash, has_ended = threading.Event(), asyncio.Event()
api = fastapi.FastAPI(lifespan=lifespan)

@api.get("/")
async def outlast_the_app():
    should_crash.set()
    await has_ended.wait()
    return "finished"
"""


@pytest.mark.slow
def test_uvicorn_finishes_its_requests_and_exits_when_the_app_fails(tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "service:api", f"--fd={listener.fileno()}"]
        with subprocess.Popen(
            command, cwd=tmp_path, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                url = "http://{}:{}/".format(*listener.getsockname())
                assert httpx.get(url, timeout=60, trust_env=False).json() == "finished"
                _, log = process.communicate(timeout=20)
            finally:
                process.kill()
    assert process.returncode == -signal.SIGTERM
    assert "OSError: broken" in log
    assert "its ASGI server is being stopped" in log


async def host_a_failing_app():
    async def crash():
        await trio.to_thread.run_sync(has_entered.wait)
        raise OSError("broken")

    has_entered = threading.Event()
    with pytest.raises(ComponentFailed):
        async with running_in_asyncio(App(Job(crash, supervision=Supervision(restarts=0)))):
            has_entered.set()
            await asyncio.Event().wait()


async def in_a_lifespan():
    @contextlib.asynccontextmanager
    async def lifespan(api):
        await host_a_failing_app()
        yield

    events = asyncio.Queue()
    for step in "startup", "shutdown":
        events.put_nowait({"type": f"lifespan.{step}"})
    api = fastapi.FastAPI(lifespan=lifespan)
    await api({"type": "lifespan"}, events.get, asyncio.Queue().put)


@pytest.mark.parametrize(
    ("main", "is_handled", "in_thread", "expected"),
    [
        (in_a_lifespan, True, False, [signal.SIGTERM]),
        (in_a_lifespan, False, False, []),
        (in_a_lifespan, True, True, []),
        (host_a_failing_app, True, False, []),
    ],
    ids=["a server", "a test on the main thread", "a test client's thread", "no lifespan"],
)
def test_only_a_server_gets_the_signal(main, is_handled, in_thread, expected, monkeypatch):
    raised = []
    monkeypatch.setattr(signal, "raise_signal", raised.append)
    earlier = signal.signal(signal.SIGTERM, print if is_handled else signal.SIG_DFL)
    try:
        if in_thread:
            thread = threading.Thread(target=asyncio.run, args=[main()])
            thread.start()
            thread.join()
        else:
            asyncio.run(main())
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert raised == expected
