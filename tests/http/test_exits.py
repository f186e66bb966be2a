"""A route that calls `sys.exit()` fails its own request, and the server goes on."""

import sys

import fastapi
import pytest
import trio
import wsproto
import wsproto.events

from tests.http.clients import client_of
from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.http import CancelOnDisconnect, HttpServer

api = fastapi.FastAPI()


@api.get("/async")
async def exit_at_once():
    sys.exit(0)


@api.get("/def")
def exit_in_a_thread():
    sys.exit(0)


@api.get("/group")
async def exit_in_a_group():
    raise BaseExceptionGroup("tasks", [SystemExit(0), KeyError()])


@api.get("/fine")
async def fine():
    return "fine"


@api.websocket("/socket")
async def exit_in_a_socket(socket: fastapi.WebSocket, accept: bool):
    if accept:
        await socket.accept()
    sys.exit(0)


@pytest.fixture(params=["plain", "cancel_on_disconnect", "middleware", "bridged"])
async def server(request, start, observations):
    bridges = [AsyncioBridge()] * (request.param == "bridged")
    server = HttpServer(
        CancelOnDisconnect(api) if request.param == "middleware" else api,
        port=0,
        bridge=bridges[0] if bridges else None,
        cancel_on_disconnect=request.param == "cancel_on_disconnect",
        observers=[observations],
    )
    await start(App(*bridges, server))
    return server


@pytest.mark.parametrize("http2", [False, True])
async def test_a_request_gets_a_500_and_the_next_is_served(server, http2, observations, caplog):
    async with client_of(server, http1=not http2, http2=http2) as client:
        replies = [await client.get(path) for path in ("/async", "/def", "/group", "/fine")]
    assert [reply.status_code for reply in replies] == [500, 500, 500, 200]
    assert {reply.http_version for reply in replies} == {"HTTP/2" if http2 else "HTTP/1.1"}
    await server.stop()
    assert caplog.text.count("a request failed") == observations.total("request", "failure") == 3
    assert "SystemExit: 0" in caplog.text


@pytest.mark.parametrize(("accept", "code"), [(False, 500), (True, 1011)])
async def test_a_websocket_is_refused_or_closed_with_an_error(server, accept, code):
    client, codes = wsproto.WSConnection(wsproto.ConnectionType.CLIENT), []
    async with await trio.open_tcp_stream("127.0.0.1", server.port) as stream:
        await stream.send_all(client.send(wsproto.events.Request("t", f"/socket?accept={accept}")))
        while not any(codes):
            client.receive_data(await stream.receive_some() or None)
            codes += [getattr(e, "code", getattr(e, "status_code", 0)) for e in client.events()]
    assert code in codes
    async with client_of(server) as http:
        assert (await http.get("/fine")).status_code == 200
