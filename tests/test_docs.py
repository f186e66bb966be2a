"""Runs the code of the README, the tutorial and the single-file examples."""

import contextlib
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.http.clients import hang_up, request
from trioruntime.http import HttpServer

ROOT = Path(__file__).parent.parent
ON_PATH = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(
    "source",
    [blocks("README.md", "python")[0], (ROOT / "examples/worker.py").read_text()],
    ids=["README", "example"],
)
async def test_the_worker_ships(local_aws, start, autojump_clock, capsys, source):
    exec(source, names := {"__name__": __name__})
    queue = local_aws.create_queue("orders")
    await start(names["app"])
    queue.send({"id": 41, "sku": "A"})
    await queue.wait_for(acked=1)
    assert "41" in capsys.readouterr().out


def test_the_tutorial_can_be_followed(tmp_path):
    def read_until(text):
        assert any(text in line for line in worker.stdout)

    for name, source in zip(
        ["shop.py", "test_shop.py"], blocks("docs/tutorial.md", "python"), strict=True
    ):
        (tmp_path / name).write_text(source.replace("ship, retry", "ship, wait_time=1, retry"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        local = f"--local --port {free.getsockname()[1]}"
    _, run, send, rescue = (
        each.replace("--local", local) for each in blocks("docs/tutorial.md", "sh")
    )
    shell = {
        "shell": True,
        "cwd": tmp_path,
        "env": ON_PATH,
        "text": True,
        "stderr": subprocess.STDOUT,
    }
    with subprocess.Popen(f"exec {run}", stdout=subprocess.PIPE, **shell) as worker:
        try:
            read_until("app started")
            subprocess.check_output(send, **shell)
            read_until("moved message")
            assert "Z is not in stock" in subprocess.check_output(rescue, **shell)
            read_until("moved message")
        finally:
            worker.send_signal(signal.SIGINT)
        read_until("app stopped")
    assert worker.returncode == 0
    assert "1 passed" in subprocess.check_output("pytest", **shell)


@pytest.mark.parametrize(
    ("name", "says"), [("embedded", "Hello, Trio"), ("own_component", "Saving a tally of 3")]
)
def test_an_example_runs(name, says):
    assert says in subprocess.check_output(
        [sys.executable, ROOT / f"examples/{name}.py"], text=True
    )


async def test_the_long_request_cleans_up(start, observations, caplog):
    caplog.set_level("INFO")
    api = runpy.run_path(str(ROOT / "examples/long_request.py"))["api"]
    server = await start(HttpServer(api, port=0, cancel_on_disconnect=True))
    with contextlib.closing((stream := await request(server, "GET /report")).socket):
        while not server.statistics().active_jobs:
            await trio.lowlevel.checkpoint()
        await hang_up(stream, "FIN")
    await server.stop()
    assert "because the client left" in caplog.text
