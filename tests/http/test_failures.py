"""What is logged and observed when an app fails, or hides that it was cancelled."""

import asyncio
import contextlib

import fastapi
import pytest
import trio
from starlette.requests import ClientDisconnect

from tests.http.clients import client_of, hang_up, request
from trioruntime import ServiceError, StartError
from trioruntime.http import CancelOnDisconnect, HttpServer, install_error_handlers


class CommitFailed(ServiceError):
    status = 409


def api_with_failing_teardown(error, scope, handlers):
    async def transaction():
        yield
        raise error

    api = fastapi.FastAPI()
    if handlers:
        install_error_handlers(api)

    @api.post("/", dependencies=[fastapi.Depends(transaction, scope=scope)])
    async def order():
        return "ordered"

    return api


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("handlers", [False, True])
@pytest.mark.parametrize("error", [CommitFailed, KeyError])
async def test_a_failure_after_the_response_is_warned_of(error, handlers, observations, caplog):
    api = api_with_failing_teardown(error, "request", handlers)
    server = HttpServer(api, port=0, observers=[observations])
    async with server.running(), client_of(server) as client:
        assert (await client.post("/")).status_code == 200
    [warning] = warnings_in(caplog)
    assert "after its response was complete, so the client got status 200" in warning
    assert error.__name__ in caplog.text
    assert observations.total("request", "failure") == 1


@pytest.mark.parametrize(("handlers", "status"), [(False, 500), (True, 409)])
async def test_a_dependency_of_function_scope_fails_the_response(handlers, status, caplog):
    server = HttpServer(api_with_failing_teardown(CommitFailed, "function", handlers), port=0)
    async with server.running(), client_of(server) as client:
        assert (await client.post("/")).status_code == status
    assert warnings_in(caplog) == []


def swallowing_app(shop, shield=False):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            with contextlib.suppress(trio.Cancelled):
                shop.note("began")
                await trio.sleep_forever()
            with trio.CancelScope(shield=shield):
                await fastapi.Response("done")(scope, receive, send)

    return app


@pytest.mark.parametrize(("shield", "status"), [(False, 499), (True, 200)])
async def test_a_swallowed_disconnect_is_no_success(shop, observations, shield, status):
    async def outer(scope, receive, send):
        async def record(event):
            shop.note(event.get("status"))
            await send(event)

        await CancelOnDisconnect(swallowing_app(shop, shield))(scope, receive, record)

    async with HttpServer(outer, port=0, observers=[observations]).running() as server:
        stream = await request(server)
        await shop.noted("began")
        await hang_up(stream, "FIN")
    assert status in shop.log
    assert observations.total("request", "cancelled") == 1


async def test_a_swallowed_stop_is_no_success(shop, observations):
    options = {"shutdown_timeout": 0.05, "observers": [observations]}
    async with HttpServer(swallowing_app(shop), port=0, **options).running() as server:
        stream = await request(server)
        await shop.noted("began")
    await stream.aclose()
    assert observations.total("request", "cancelled") == 1


async def test_half_an_upload_is_no_success(shop, observations):
    api = fastapi.FastAPI()

    @api.post("/")
    async def upload(request: fastapi.Request):
        shop.note("began")
        with contextlib.suppress(ClientDisconnect):
            await request.body()

    async with HttpServer(api, port=0, observers=[observations]).running() as server:
        stream = await request(server, "POST /", "Content-Length: 9", body=b"half")
        await shop.noted("began")
        await hang_up(stream, "FIN")
    assert observations.total("request", "cancelled") == 1


async def test_asyncio_in_a_route_or_a_bare_lifespan_names_the_bridge(caplog):
    async def app(scope, receive, send):
        await asyncio.sleep(1)

    async with HttpServer(app, port=0).running() as server, client_of(server) as client:
        assert "AsyncioBridge" in warnings_in(caplog)[0]
        caplog.clear()
        assert (await client.get("/")).status_code == 500
    assert "AsyncioBridge" in caplog.text


@pytest.mark.parametrize("raises", [True, False])
async def test_asyncio_in_a_failed_lifespan_names_the_bridge(raises):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        await asyncio.sleep(1)
        yield

    async def app(scope, receive, send):
        with contextlib.suppress(() if raises else RuntimeError):
            await fastapi.FastAPI(lifespan=lifespan)(scope, receive, send)

    with pytest.raises(StartError, match="AsyncioBridge"):
        await HttpServer(app, port=0).serve()
