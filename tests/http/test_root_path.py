"""A server behind a proxy that strips a prefix from each path."""

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from tests.http.clients import Http2, client_of
from trioruntime import App, ConfigError
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")


async def where(request):
    return PlainTextResponse(f"{request.url_for('where').path} {request.url.path}")


api = Starlette(routes=[Route("/where", where), Route("/api/keys", where, name="keys")])


@pytest.mark.parametrize("path", ["/where", "/api/keys"])
async def test_routes_keep_their_paths_and_urls_have_the_prefix(path):
    async with HttpServer(api, port=0, root_path="/api").running() as server:
        async with client_of(server) as client:
            assert (await client.get(path)).text == f"/api/where /api{path}"
        http2 = await Http2.connect(server)
        async with http2.stream:
            assert await http2.body(await http2.ask(path)) == f"/api/where /api{path}".encode()


async def test_probes_keep_their_paths():
    server = HttpServer(api, port=0, root_path="/api", health=True)
    async with App(server).running(), client_of(server) as client:
        for path in "/healthz", "/readyz", "/readyz/http":
            assert (await client.get(path)).json()["status"] == "UP"


@pytest.mark.parametrize(
    "options",
    [
        {"root_path": "api"},
        {"root_path": "/api/"},
        {"root_path": None},
        {"max_body_bytes": 0},
        {"max_body_bytes": "1M"},
        {"ws_ping_interval": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        HttpServer(api, **options)
