import contextlib
import os
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import trio

from tests.http.clients import client_of, read_to_end, read_until, request
from trioruntime.local import LocalAws


@contextlib.asynccontextmanager
async def service(local, *args):
    """Run it until it exits, which must be with status 0."""
    async with local.serving() as url, trio.open_nursery() as nursery:
        command = [sys.executable, "-m", "tests.http.service", *args]
        env = {**os.environ, "AWS_ENDPOINT_URL": url}
        process = await nursery.start(
            partial(trio.run_process, command, env=env, stdout=subprocess.PIPE)
        )
        async with process.stdout:
            port = int(await read_until(process.stdout, b"\n"))
        yield process, SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}")


def last_lines(local):
    return [event.message.partition(" in ")[0] for event in local.log_events("group", "stream")][
        -3:
    ]


CLOSING = ["http stopped", "the database closed with 0 requests running", "database stopped"]


@pytest.mark.slow
async def test_sigterm_fails_readiness_serves_for_the_drain_delay_and_then_drains():
    local = LocalAws()
    async with service(local, "2", "60") as (process, server), client_of(server) as client:
        upload = await request(server, "POST /upload", "Content-Length: 4", body=b"ha")
        assert (await client.get("/readyz")).status_code == 200
        process.send_signal(signal.SIGTERM)
        began = trio.current_time()
        while (await client.get("/readyz")).status_code == 200:
            pass
        assert (await client.get("/healthz")).status_code == 200
        with contextlib.suppress(httpx.TransportError):
            while True:
                assert (await client.get("/")).text == "hello"
        assert trio.current_time() - began >= 2
        await upload.send_all(b"lf")
        assert (await read_to_end(upload)).endswith(b"\r\n\r\n4")
    assert last_lines(local) == CLOSING


@pytest.mark.slow
async def test_sigterm_ends_idle_endless_and_stalled_clients_and_flushes_the_logs():
    local = LocalAws()
    async with service(local, "0", "0.5") as (process, server):
        idle, reading, stalled = [
            await request(server, f"GET /{path}") for path in ("", "endless", "endless")
        ]
        for stream in idle, reading, stalled:
            await stream.receive_some()
        process.send_signal(signal.SIGTERM)
        with contextlib.suppress(trio.BrokenResourceError):
            while await reading.receive_some():
                pass
    for stream in idle, reading, stalled:
        await stream.aclose()
    assert last_lines(local) == CLOSING
