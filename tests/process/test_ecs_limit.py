"""The default size of a pool on ECS, against a metadata endpoint on loopback."""

import functools
import http.server
import os
import sys
import threading

import pytest

from trioruntime._core import cpus
from trioruntime.process import ProcessPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ECS's limit is read on Linux")


@pytest.fixture
def task_file(tmp_path, monkeypatch):
    """Yield the file that the endpoint serves as the task's metadata, on a host with 8 CPUs."""
    monkeypatch.setattr(cpus, "MEMBERSHIPS", tmp_path / "none")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv(
            "ECS_CONTAINER_METADATA_URI_V4", f"http://127.0.0.1:{server.server_port}"
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield tmp_path / "task"
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("task", "workers"),
    [
        ('{"Limits": {"CPU": 0.5}}', 1),
        ('{"Limits": {"CPU": 2.5}}', 3),
        ('{"Limits": {"CPU": 16}}', 8),
        ('{"Limits": {"CPU": 0}}', 8),
        ('{"Limits": {"Memory": 512}}', 8),
        ('{"Containers": [{"Limits": {"CPU": 2}}]}', 8),
    ],
)
def test_the_default_size_follows_the_tasks_limit(task_file, task, workers, caplog):
    task_file.write_text(task)
    assert ProcessPool().workers == workers
    assert not caplog.records


@pytest.mark.parametrize("task", [None, "<html>", "[]", '{"Limits": {"CPU": "all"}}'])
def test_an_endpoint_that_fails_gives_a_warning_and_the_hosts_cpus(task_file, task, caplog):
    if task:
        task_file.write_text(task)
    assert ProcessPool().workers == 8
    assert "ECS did not give the task's CPU limit" in caplog.text
