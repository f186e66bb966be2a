import fastapi
import pytest
import trio

from tests.http.clients import client_of
from trioruntime import App, Component, ConfigError, ServiceError
from trioruntime.http import HealthRoutes, HttpServer, error_handlers, install_error_handlers
from trioruntime.telemetry import PrometheusMetrics


class Dependency(Component):
    mood = "well"
    checks = 0

    async def check(self):
        self.checks += 1
        if self.mood == "broken":
            raise OSError("password hunter2 was refused")
        await trio.sleep(0 if self.mood == "well" else 100)


async def probe(client, path):
    reply = await client.get(path)
    return reply.status_code, reply.json()


async def test_readiness_reports_each_component_and_liveness_checks_none(shop):
    db, cache, sqs = (
        Dependency(name=name, readiness=name != "sqs") for name in ("db", "cache", "sqs")
    )
    app = App(db, App(cache, name="inner"), sqs)
    server = HttpServer(HealthRoutes(shop.app(), app, timeout=0.1), port=0)
    async with app.running(), server.running(), client_of(server) as client:
        sqs.mood = "broken"
        details = {"db": "UP", "inner": "UP", "sqs": "DOWN"}
        assert await probe(client, "/readyz") == (200, {"status": "UP", "details": details})
        db.mood = "broken"
        cache.mood = "frozen"
        details = {"db": "DOWN", "inner": "TIMEOUT", "sqs": "DOWN"}
        assert await probe(client, "/readyz") == (503, {"status": "DOWN", "details": details})
        frozen = {"status": "TIMEOUT", "details": {"cache": "TIMEOUT"}}
        assert await probe(client, "/readyz/cache") == (503, frozen)
        assert await probe(client, "/healthz/db") == (
            200,
            {"status": "UP", "details": {"db": "UP"}},
        )
        assert (await client.head("/healthz")).status_code == 200
        assert db.checks == 2
        assert (await client.post("/readyz")).status_code == 405
        assert (await client.get("/readyz/unknown")).status_code == 404
        assert (await client.get("/")).text == "hello"


async def test_a_server_with_no_app_answers_probes_and_metrics_all_through_the_drain():
    class Draining(Component):
        async def work(self, stopping):
            await finished.wait()

    finished = trio.Event()
    server = HttpServer(port=0)
    app = App(PrometheusMetrics(), server, Draining())
    async with app.running(), client_of(server) as client:
        assert (await client.get("/readyz")).status_code == 200
        app.request_stop()
        await client.get("/healthz")
        statuses = [(await client.get(path)).status_code for path in ("/readyz", "/healthz", "/")]
        assert statuses == [503, 200, 404]
        assert "trioruntime_active_jobs" in (await client.get("/metrics")).text
        finished.set()


@pytest.mark.parametrize(
    ("components", "options", "says"),
    [
        ([App()], {"liveness_path": "healthz"}, "absolute"),
        ([App()], {"readiness_path": "/healthz"}, "different"),
        ([App()], {"timeout": 0}, "positive"),
        ([], {}, "one or more"),
        (["db"], {}, "Component"),
    ],
)
def test_routes_are_checked_before_they_are_installed(shop, components, options, says):
    with pytest.raises(ConfigError, match=says):
        HealthRoutes(shop.app(), *components, **options)


class SoldOut(ServiceError):
    code = "sold_out"
    status = 409
    public_message = "That item is sold out."


@pytest.mark.parametrize("merged", [False, True])
async def test_a_service_error_becomes_its_fixed_reply(merged):
    def teapot(request, error):
        return fastapi.Response(status_code=418)

    api = fastapi.FastAPI(
        exception_handlers={KeyError: teapot, **(error_handlers() if merged else {})}
    )
    if not merged:
        install_error_handlers(api)
    with pytest.raises(ConfigError, match=r"error_handlers\(\)"):
        install_error_handlers(api)

    @api.get("/{kind}")
    async def fail(kind: str):
        raise SoldOut("warehouse 7 at 10.0.0.7") if kind == "ours" else KeyError

    async with HttpServer(api, port=0).running() as server, client_of(server) as client:
        expected = {"error": "sold_out", "message": "That item is sold out.", "status": 409}
        assert await probe(client, "/ours") == (409, expected)
        assert (await client.get("/theirs")).status_code == 418


class RelabelledMetrics(PrometheusMetrics):
    backend = "victoria"


class OwnExporter(Component):
    backend = "prometheus"
    asgi_app = fastapi.Response("trioruntime_active_jobs 0")


class PrometheusQueries(Component):
    backend = "prometheus"


class AdminSite(Component):
    asgi_app = fastapi.Response("private")


@pytest.mark.parametrize("exporter", [RelabelledMetrics, OwnExporter])
async def test_metrics_come_from_the_component_that_can_serve_them(exporter):
    server = HttpServer(port=0)
    app = App(PrometheusQueries(), AdminSite(), exporter(), server)
    async with app.running(), client_of(server) as client:
        assert "trioruntime_active_jobs" in (await client.get("/metrics")).text
