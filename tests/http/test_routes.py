"""A request's metrics carry the template of its route, and never its own path."""

import json
import subprocess
import sys

import fastapi
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Host, Mount, Route

from tests.http.clients import Http2, client_of, read_until, request
from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer
from trioruntime.http._routes import MAX_ROUTES
from trioruntime.telemetry import OpenTelemetryMetrics, PrometheusMetrics

FILES = PlainTextResponse("an app that has no routes")


async def ok(request: fastapi.Request):
    return PlainTextResponse("ok")


async def crash(request: fastapi.Request):
    raise RuntimeError("a bug")


def copying_the_scope(app):
    return lambda scope, receive, send: app(dict(scope), receive, send)


def starlette_app(**options):
    inner = Starlette(routes=[Route("/items/{id}", ok), Mount("/files", FILES)])
    routes = [
        Route("/orders/latest", ok),
        Route("/orders/{id:int}", ok),
        Route("/orders/{name}", ok, methods=["POST"]),
        Route("/crash/{why}", crash),
        Mount("/v1/shops/{id}", routes=[Route("/orders/{id}", ok)]),
        Mount("/v2/shops/{id}", routes=[Route("/orders/{id}", ok)]),
        Mount("/tenants/{tenant}", GZipMiddleware(inner)),
    ]
    return Starlette(routes=routes, **options)


def fastapi_app(**options):
    api, inner = fastapi.FastAPI(**options), fastapi.FastAPI()
    api.get("/orders/latest")(ok)
    api.get("/orders/{id:int}")(ok)
    api.post("/orders/{name}")(ok)
    api.get("/crash/{why}")(crash)
    orders, shops = fastapi.APIRouter(prefix="/orders"), fastapi.APIRouter()
    orders.get("/{order}")(ok)
    shops.include_router(orders, prefix="/shops/{id}")
    api.include_router(shops, prefix="/v1")
    api.include_router(shops, prefix="/v2")
    inner.get("/items/{id}")(ok)
    inner.mount("/files", FILES)
    api.mount("/tenants/{tenant}", GZipMiddleware(inner))
    return api


def tags_in(observations):
    return [each.route for each in observations if each.stage == "request"]


async def serve(app, lines, *, on_bridge=False, **options):
    """Make each request, and return the statuses and the tags."""
    seen, bridge = [], AsyncioBridge(loop="thread") if on_bridge else None
    server = HttpServer(app, port=0, bridge=bridge, observers=[seen.append], **options)
    statuses = []
    service = App(*filter(None, [bridge, server]), signals=False)
    async with service.running(), client_of(server, headers={"connection": "close"}) as client:
        for line in lines:
            statuses.append((await client.request(*line.split())).status_code)
    return statuses, tags_in(seen)


@pytest.mark.parametrize("make_app", [starlette_app, fastapi_app])
@pytest.mark.parametrize("how", ["plain", "on a bridge", "under a root path", "scope copied"])
async def test_the_tag_is_the_whole_template_through_mounts_and_routers(make_app, how):
    order = "{id}" if make_app is starlette_app else "{order}"
    expected = {
        "GET /orders/007?secret=1": (200, "/orders/{id}"),
        "GET /orders/latest": (200, "/orders/latest"),
        "POST /orders/7": (200, "/orders/{name}"),
        "PUT /orders/7": (405, "/orders/{id}"),
        "GET /crash/now": (500, "/crash/{why}"),
        "GET /v1/shops/3/orders/4": (200, "/v1/shops/{id}/orders/" + order),
        "GET /v2/shops/3/orders/4": (200, "/v2/shops/{id}/orders/" + order),
        "GET /tenants/acme/items/5": (200, "/tenants/{tenant}/items/{id}"),
        "GET /tenants/acme/files/a/b.txt": (200, "/tenants/{tenant}/files/{path}"),
        "GET /tenants/acme/nothing": (404, "unmatched"),
        "GET /nothing": (404, "unmatched"),
        "GET /orders/1/": (307, "unmatched"),
        "GET /healthz": (200, "/healthz"),
        "GET /readyz/http": (200, "/readyz/{name}"),
    }
    if make_app is fastapi_app:
        expected["GET /docs"] = (200, "/docs")
    statuses, tags = await serve(
        make_app(middleware=[Middleware(copying_the_scope)] if how == "scope copied" else []),
        expected,
        on_bridge=how == "on a bridge",
        root_path="/api" if how == "under a root path" else "",
        health=True,
    )
    assert statuses == [status for status, _ in expected.values()]
    assert sorted(tags) == sorted(tag for _, tag in expected.values())


async def test_only_the_routes_of_the_host_that_was_asked_for_count():
    hosts = {"elsewhere.test": "/{anything}", "127.0.0.1": "/{id}"}
    routes = [Host(host, Starlette(routes=[Route(path, ok)])) for host, path in hosts.items()]
    assert await serve(Starlette(routes=routes), ["GET /1"]) == ([200], ["/{id}"])


async def test_an_app_that_is_mounted_inside_itself_is_followed():
    api = fastapi_app()
    api.mount("/again", api)
    assert await serve(api, ["GET /again/orders/1"]) == ([200], ["/again/orders/{id}"])


async def test_http2_requests_and_websockets_are_tagged():
    api, seen = fastapi_app(), []

    @api.websocket("/rooms/{room}")
    async def join(socket: fastapi.WebSocket):
        await socket.accept()
        await socket.close()

    handshake = ["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"]
    handshake.append("Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==")
    async with HttpServer(api, port=0, observers=[seen.append]).running() as server:
        client = await Http2.connect(server)
        async with client.stream, await request(server, "GET /rooms/1", *handshake) as stream:
            assert await client.body(await client.ask("/orders/1")) == b"ok"
            assert b" 101 " in await read_until(stream, b"\r\n\r\n")
    assert sorted(tags_in(seen)) == ["/orders/{id}", "/rooms/{room}"]


async def test_an_app_can_name_its_routes_but_only_so_many():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            scope["trioruntime.route"] = scope["path"]
            await FILES(scope, receive, send)

    seen, paths = [], [f"/{number}" for number in range(MAX_ROUTES + 5)]
    server = HttpServer(app, port=0, observers=[seen.append])
    async with server.running(), client_of(server) as client:
        for path in *paths, "/0":
            await client.get(path)
    assert tags_in(seen) == [*paths[:MAX_ROUTES], *["other"] * 5, "/0"]


async def test_prometheus_and_opentelemetry_tag_requests_and_nothing_else():
    reader, prometheus = InMemoryMetricReader(), PrometheusMetrics()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    server = HttpServer(fastapi_app(), port=0)
    app = App(prometheus, OpenTelemetryMetrics(meter_provider=provider), server, signals=False)
    async with app.running(), client_of(server) as client:
        await client.get("/orders/1")
        await client.get("/orders/2")
    tags = {"component": "http", "backend": "http", "outcome": "success"}
    started, routed = tags | {"stage": "start"}, tags | {"stage": "request"}
    routed["route"] = "/orders/{id}"
    for name in "trioruntime_stage_events_total", "trioruntime_stage_duration_seconds_count":
        assert prometheus.registry.get_sample_value(name, routed) == 2
        assert prometheus.registry.get_sample_value(name, started) == 1
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    events = next(metric for metric in metrics if metric.name == "trioruntime.stage.events")
    points = [(dict(point.attributes), point.value) for point in events.data.data_points]
    assert (routed, 2) in points
    assert (started, 1) in points


DJANGO = """
import json, sys, trio
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse
from django.urls import include, path, re_path
from tests.http.test_routes import serve

def view(request, **parameters):
    return HttpResponse()

urlpatterns = [
    path("shops/<slug:shop>/", include([path("orders/<int:id>", view)])),
    re_path(r"^years/(?P<year>[0-9]+)$", view),
]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
print(json.dumps(trio.run(lambda: serve(get_asgi_application(), sys.argv[1:], on_bridge=True))))
"""


@pytest.mark.slow
def test_django_is_tagged_with_the_route_that_it_resolved(pytestconfig):
    lines = ["GET /shops/acme/orders/7", "GET /years/2020", "GET /nothing"]
    command = [sys.executable, "-c", DJANGO, *lines]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=120)
    statuses, tags = json.loads(output)
    assert statuses == [200, 200, 404]
    assert sorted(tags) == ["/shops/{shop}/orders/{id}", "/years/(?P<year>[0-9]+)$", "unmatched"]
