"""`trioruntime run --reload`."""

import os
import signal
import socket

import httpx
import pytest

from tests.cli.running import running

SERVICE = """
from trioruntime.http import HttpServer
from trioruntime.http._asgi import reply
from trioruntime.sqs import Consumer, Publisher
import settings

async def api(scope, receive, send):
    if scope["type"] == "http":
        await publisher.send(f"from-{settings.VERSION}")
        await reply(send, 200, settings.VERSION)

async def handle(body: str):
    say("handled", body)

publisher = Publisher("orders")
app = App(publisher, HttpServer(api, port=0), Part())
if settings.VERSION == 3:
    app.add(Consumer("orders", handle, wait_time=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_save_restarts_gracefully_and_the_queues_outlive_a_syntax_error(tmp_path, count):
    settings = tmp_path / "settings.py"

    def save(text):
        # With one size and one time, Python cannot tell that its bytecode is out of date.
        (tmp_path / "new").write_text(text)
        os.utime(tmp_path / "new", (1e9, 1e9))
        (tmp_path / "new").replace(settings)

    save("VERSION = 1")
    args = ["--reload", "--local", "--port=0", *(["--workers=2"] if count == 2 else [])]
    with running(tmp_path, SERVICE, *args) as run:
        run.pids("ready", count)
        url = run.url()
        assert httpx.get(url).json() == 1
        save("VERSION = (")
        run.wait_for("Waiting for a source file to change", count)
        assert "SyntaxError" in run.output
        assert len(run.pids("drained", count)) == count
        save("VERSION = 3")
        assert httpx.get(url, timeout=60).json() == 3
        assert sorted(run.wait_for(r"^handled (\S+)", 2)) == ["from-1", "from-3"]
        assert run.finish(signal.SIGINT) == 0


@pytest.mark.slow
def test_a_first_start_may_fail_and_a_port_that_is_no_longer_used_closes(tmp_path):
    with running(tmp_path, "app = (", "--reload") as run:
        run.wait_for("Waiting for a source file to change")
        server = "from trioruntime.http import HttpServer\napp = HttpServer(port=0)"
        (tmp_path / "service.py").write_text(server)
        run.wait_for("has started")
        port = httpx.URL(run.url()).port
        (tmp_path / "service.py").write_text("from trioruntime import App\napp = App()")
        run.wait_for("has started", 2)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_without_watchfiles_the_error_names_the_extra(tmp_path):
    (tmp_path / "watchfiles.py").write_text("raise ModuleNotFoundError(name='watchfiles')")
    with running(tmp_path, "", "--reload", env={"PYTHONPATH": str(tmp_path)}) as run:
        assert run.finish() == 2
    assert "--reload needs watchfiles; install trioruntime with its 'reload' extra" in run.output
