"""The ports, probes and metrics that the workers of one run share."""

import os
import signal
import socket
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.running import running

pytestmark = pytest.mark.slow

SERVICE = """
from trioruntime.http import HttpServer
from trioruntime.http._asgi import reply
from trioruntime.telemetry import PrometheusMetrics

async def api(scope, receive, send):
    if scope["type"] == "http":
        await reply(send, 200, os.getpid())

class Checked(Part):
    async def check(self):
        assert not Path(f"sick-{os.getpid()}").exists()

    async def drain(self):
        await until_exists("go")

if Path("hold").exists():
    say("held")
    trio.run(until_exists, "release")
metrics = PrometheusMetrics()
app = App(
    HttpServer(port=0, name="probes"),
    HttpServer(api, port=0, name="api"),
    metrics,
    Checked(name="part"),
    supervision=QUICK,
)
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda source: stack.enter_context(running(tmp_path, source, "--workers=2"))


@pytest.fixture
def run(start):
    run = start(SERVICE)
    run.wait_for("has started", 2)
    return run


def get(url):
    return httpx.get(url, timeout=30, verify=False)


def statuses(url):
    """Ask several times, since any worker may take the connection."""
    return {get(url).status_code for _ in range(6)}


def test_each_server_has_one_port_on_which_either_worker_answers(run):
    urls = set(run.wait_for(r"(\w+) is listening at (\S+)", 4))
    assert len(urls) == len({url for _, url in urls}) == 2
    pids = run.pids("ready", 2)
    for frozen, awake in (pids, pids[::-1]):
        os.kill(frozen, signal.SIGSTOP)
        try:
            assert get(run.url("api")).json() == awake
            response = get(run.url("probes") + "/healthz")
            assert (response.status_code, response.json()["status"]) == (503, "TIMEOUT")
        finally:
            os.kill(frozen, signal.SIGCONT)


def test_readiness_fails_if_any_worker_is_unfit_or_dead(run, tmp_path):
    url = run.url("probes")
    assert statuses(f"{url}/readyz") == {200}
    pid = run.pids("ready", 2)[0]
    (tmp_path / f"sick-{pid}").touch()
    assert statuses(f"{url}/readyz") == statuses(f"{url}/readyz/part") == {503}
    assert statuses(f"{url}/readyz/api") == statuses(f"{url}/healthz") == {200}
    assert get(f"{url}/readyz").json()["details"]["part"] == "DOWN"
    (tmp_path / "hold").touch()
    os.kill(pid, signal.SIGKILL)
    run.pids("held", 1)
    assert (statuses(f"{url}/readyz"), statuses(f"{url}/healthz")) == ({503}, {200})
    (tmp_path / "release").touch()
    run.wait_for("has started", 3)
    assert statuses(f"{url}/readyz") == {200}


def test_readiness_holds_through_a_graceful_restart_and_fails_in_the_stop(run, tmp_path):
    url = run.url("probes")
    (tmp_path / "hold").touch()
    run.process.send_signal(signal.SIGHUP)
    run.pids("draining", 1)
    assert statuses(f"{url}/readyz") == {200}
    (tmp_path / "go").touch()
    run.pids("held", 1)
    assert statuses(f"{url}/readyz") == {200}
    (tmp_path / "go").unlink()
    run.process.terminate()
    run.pids("draining", 2)
    assert (statuses(f"{url}/readyz"), statuses(f"{url}/healthz")) == ({503}, {200})
    # The parent holds no port open for connections that nobody would accept.
    with pytest.raises(httpx.ConnectError):
        get(run.url("api"))


def test_one_scrape_has_the_metrics_of_every_worker_by_slot(run):
    for _ in range(5):
        get(run.url("api"))
    families = list(text_string_to_metric_families(get(run.url("probes") + "/metrics").text))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["worker"] for sample in samples} == {"1", "2"}
    of_api = [sample for sample in samples if sample.labels["component"] == "api"]
    assert sum(sample.name == "trioruntime_active_jobs" for sample in of_api) == 2
    events = [sample for sample in of_api if sample.name == "trioruntime_stage_events_total"]
    assert sum(each.value for each in events if each.labels["stage"] == "request") == 5


def test_metrics_that_are_served_from_asyncio_cover_every_worker(start):
    source = """
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer
from trioruntime.telemetry import PrometheusMetrics
bridge, metrics = AsyncioBridge(), PrometheusMetrics()
async def api(scope, receive, send):
    if scope["type"] == "http":
        await metrics.asgi_app(scope, receive, send)
app = App(bridge, metrics, HttpServer(api, port=0, bridge=bridge))
"""
    run = start(source)
    run.wait_for("has started", 2)
    text = get(run.url()).text
    assert 'worker="1"' in text
    assert 'worker="2"' in text


def test_opentelemetry_series_are_labelled_by_slot(start):
    source = """
from opentelemetry.sdk.metrics import MeterProvider, export
from trioruntime.telemetry import OpenTelemetryMetrics
reader = export.InMemoryMetricReader()
async def show():
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = [point for metric in scope.metrics for point in metric.data.data_points]
    say("slots", *{point.attributes.get("worker") for point in points})
app = App(OpenTelemetryMetrics(meter_provider=MeterProvider([reader])), Job(show, stop_app=True))
"""
    assert sorted(start(source).wait_for(r"^slots (.*) \d+$", 2)) == ["1", "2"]


def test_a_busy_port_fails_the_start(start):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        run = start(f"from trioruntime.http import HttpServer\napp = HttpServer(port={port})")
        assert run.finish() == 3
    assert f"cannot listen on 127.0.0.1 port {port}" in run.output
