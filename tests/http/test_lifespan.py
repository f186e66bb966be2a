"""An app that cannot work fails the start, and one that only has no lifespan is served."""

import fastapi
import pytest
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware

from tests.http.clients import client_of
from trioruntime import App, StartError
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import HttpServer
from trioruntime.http._asgi import reply


@pytest.fixture(params=["on Trio", "on a bridge"])
def serving(request):
    def make(api):
        bridges = [AsyncioBridge()] if request.param == "on a bridge" else []
        server = HttpServer(api, port=0, health=True, bridge=bridges[0] if bridges else None)
        return App(*bridges, server, signals=False), server

    return make


async def test_an_app_that_takes_the_startup_event_and_raises_fails_the_start(serving):
    async def api(scope, receive, send):
        await receive()
        raise ConnectionRefusedError("no database")

    app, _ = serving(api)
    with pytest.raises(StartError, match="ConnectionRefusedError: no database"):
        async with app.running():
            pass


def factory():
    return Starlette()


def factory_with_options(*options):
    return Starlette()


def wsgi_app(environ, start_response):
    return []


def with_misspelt_option():
    api = Starlette()
    api.add_middleware(CORSMiddleware, allow_origin=["*"])
    return api


def with_middleware_that_lacks_a_setting():
    def middleware(app):
        raise KeyError("SIGNING_KEY")

    api = fastapi.FastAPI()
    api.add_middleware(middleware)
    return api


@pytest.mark.parametrize(
    ("api", "cause"),
    [
        (factory, "takes 0 positional arguments"),
        (factory_with_options, "Starlette"),
        (wsgi_app, "takes 2 positional arguments"),
        (with_misspelt_option(), "allow_origin"),
        (with_middleware_that_lacks_a_setting(), "SIGNING_KEY"),
    ],
)
async def test_an_app_that_fails_every_call_fails_the_start(serving, api, cause):
    app, _ = serving(api)
    with pytest.raises(StartError, match=f"asgi_app cannot be called .*{cause}"):
        async with app.running():
            pass


@pytest.mark.parametrize(
    "refusal",
    [
        ValueError("Django can only handle ASGI/HTTP connections, not lifespan."),
        AssertionError(),
        KeyError("path"),
        TypeError("unknown scope type 'lifespan'"),
    ],
)
async def test_an_app_that_refuses_the_scope_is_served(serving, refusal):
    async def api(scope, receive, send):
        if scope["type"] != "http":
            raise refusal
        await reply(send, 200, "hello")

    app, server = serving(api)
    async with app.running(), client_of(server) as client:
        assert (await client.get("/")).json() == "hello"
