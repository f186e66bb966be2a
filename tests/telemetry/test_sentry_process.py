"""A real worker, with Sentry's default integrations, reports over HTTP to a loopback server."""

import json
import os
import queue
import subprocess
import sysconfig
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path

import httpx
import pytest
from sentry_sdk.envelope import Envelope

from trioruntime.cli._endpoint import environment, serving_in_thread
from trioruntime.local import LocalAws

pytestmark = pytest.mark.slow

COMMAND = Path(sysconfig.get_path("scripts"), "trioruntime")
SECRET = "card-4111-1111"


class SentryServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Ingest)
        self.events = queue.SimpleQueue()
        self.may_answer = threading.Event()
        self.may_answer.set()

    def take(self, count):
        return [self.events.get(timeout=60) for _ in range(count)]


class Ingest(BaseHTTPRequestHandler):
    def do_POST(self):
        # The SDK prefers Brotli where that is installed.
        codec = import_module({"br": "brotli", "gzip": "gzip"}[self.headers["content-encoding"]])
        body = codec.decompress(self.rfile.read(int(self.headers["content-length"])))
        if event := Envelope.deserialize(body).get_event():
            self.server.events.put(event)
        self.server.may_answer.wait()
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args): ...


@pytest.fixture
def sentry():
    with SentryServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture
def run(sentry):
    """Return a function that starts a worker on a queue of *bodies*, and returns it and the IDs."""

    def run(target, bodies, *options, **variables):
        aws = LocalAws()
        orders = aws.create_queue("orders")
        ids = [orders.send(body) for body in bodies]
        url = stack.enter_context(serving_in_thread(aws, 0))
        dsn = f"http://key@127.0.0.1:{sentry.server_port}/1"
        worker = subprocess.Popen(
            [COMMAND, "run", f"sentry_worker:{target}", *options],
            cwd=Path(__file__).parent,
            env={**os.environ, **environment(url), "SENTRY_DSN": dsn, **variables},
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(worker)
        stack.callback(worker.kill)
        return worker, ids

    with ExitStack() as stack:
        yield run


def kind_of(event):
    return event["exception"]["values"][-1]["type"]


def stop(worker):
    worker.terminate()
    return worker.wait(60)


def test_failures_during_a_stop_reach_sentry(sentry, run):
    worker, ids = run("failing", [SECRET] * 8)
    assert [worker.stdout.readline() for _ in ids] == ["began\n"] * 8
    assert stop(worker) == 0
    events = sentry.take(8)
    assert sorted(event["tags"]["message_id"] for event in events) == sorted(ids)
    assert sentry.events.empty()
    assert SECRET not in json.dumps(events)


def test_a_hung_sentry_does_not_outlast_the_grace_period(sentry, run):
    sentry.may_answer.clear()
    worker, _ = run("failing", ["a"], "--grace-period", "5", FLUSH_TIMEOUT="600")
    assert worker.stdout.readline() == "began\n"
    # The command ends with status 5 if it is still running when the grace period is nearly over.
    assert stop(worker) == 0
    assert kind_of(*sentry.take(1)) == "ValueError"


def test_a_stuck_stop_is_reported_before_the_process_is_ended(sentry, run):
    worker, _ = run("stuck", ["a"], "--grace-period", "5")
    assert worker.stdout.readline() == "began\n"
    assert stop(worker) == 5
    [event] = sentry.take(1)
    assert (kind_of(event), event["tags"]["component"]) == ("ShutdownStuck", "orders")


def test_each_call_in_a_pool_has_its_own_scope(sentry, run):
    worker, ids = run("with_pool", [{"tenant": name, "card": SECRET} for name in "ab"])
    events = sentry.take(4)
    assert stop(worker) == 0
    failures = [event for event in events if "exception" in event]
    found = {each["tags"]["message_id"]: each["exception"]["values"][-1] for each in failures}
    assert [found[each]["value"] for each in ids] == ["a", "b"]
    assert sorted(list(event["tags"]) for event in events if "message" in event) == [["a"], ["b"]]
    assert sentry.events.empty()
    assert SECRET not in json.dumps(events)


def test_a_failed_django_view_is_one_event_without_its_body(sentry, run):
    worker, _ = run("with_django", [])
    url = worker.stdout.readline().strip()
    assert httpx.post(f"{url}/pay", json={"card": SECRET}, timeout=60).status_code == 500
    assert stop(worker) == 0
    [event] = sentry.take(1)
    assert (kind_of(event), event["request"]["url"]) == ("KeyError", f"{url}/pay")
    assert sentry.events.empty()
    assert SECRET not in json.dumps(event)
