"""Each of these fails if anycorn drops or renames something internal that the server relies on."""

import inspect
import re

import h2.events
import pytest
import trio
import wsproto
import wsproto.events
from anycorn.config import Config
from anycorn.protocol import h11, http_stream, ws_stream
from anycorn.protocol.h2 import H2Protocol

from tests.http.clients import Http2
from trioruntime.http import HttpServer
from trioruntime.http._anycorn import AnycornRequest
from trioruntime.http._anycorn.http2 import Http2Protocol
from trioruntime.http._anycorn.streams import WebSocketStream
from trioruntime.http._anycorn.upgrade import UpgradeProtocol

# The private methods of H2Protocol that we override or call, with their parameters.
PRIVATE_METHODS = {
    "_close_stream": ["self", "stream_id"],
    "_create_stream": ["self", "request"],
    "_discard_send_state": ["self", "stream_id"],
    "_flush": ["self"],
    "_handle_events": ["self", "events"],
    "_send_data": ["self", "stream_id"],
}


@pytest.mark.parametrize("name", PRIVATE_METHODS)
def test_a_private_method_keeps_its_signature(name):
    method = getattr(H2Protocol, name)
    assert inspect.iscoroutinefunction(method)
    assert list(inspect.signature(method).parameters) == PRIVATE_METHODS[name]


def test_every_private_method_that_we_share_with_anycorn_is_listed():
    ours = set(re.findall(r"(?:\.|def )(_[a-z]\w*)", inspect.getsource(Http2Protocol)))
    assert ours & set(dir(H2Protocol)) == set(PRIVATE_METHODS)


@pytest.mark.parametrize(
    ("caller", "overridden"),
    [
        ("handle", "_handle_events"),
        ("_handle_events", "_create_stream"),
        ("send_task", "_send_data"),
        ("_handle_events", "_discard_send_state"),
        ("_send_data", "_discard_send_state"),
    ],
)
def test_anycorn_still_calls_a_method_that_we_override(caller, overridden):
    assert f"self.{overridden}(" in inspect.getsource(getattr(H2Protocol, caller))


@pytest.mark.parametrize("ours", [UpgradeProtocol, WebSocketStream])
def test_anycorn_still_has_and_calls_the_private_methods_of_another_subclass(ours):
    [theirs] = ours.__bases__
    names = [name for name in vars(ours) if re.match("_[a-z]", name) and name != "_ping"]
    assert len(names) == 2
    for name in names:
        parameters = [inspect.signature(getattr(each, name)).parameters for each in (ours, theirs)]
        assert list(parameters[0]) == list(parameters[1])
        assert f"self.{name}" in inspect.getsource(theirs)


@pytest.mark.parametrize(
    "name",
    ["errorlog", "h2_max_header_list_size", "include_server_header", "websocket_ping_interval"],
)
def test_a_setting_that_we_assign_exists(name):
    assert hasattr(Config(), name)


def test_the_protocols_learn_of_the_drain_only_from_terminated_is_set():
    source = "".join(map(inspect.getsource, [h11, H2Protocol, http_stream, ws_stream]))
    assert set(re.findall(r"context\.terminate[\w.]*", source)) == {"context.terminated.is_set"}


async def test_an_http2_stream_leads_back_to_its_request(shop, start, monkeypatch):
    """This relies on `streams`, and on `app_put` being the very method that anycorn was given."""
    found = []
    find_request = Http2Protocol._find_request

    def record(protocol, stream_id):
        found.append(find_request(protocol, stream_id))
        return found[-1]

    monkeypatch.setattr(Http2Protocol, "_find_request", record)
    client = await Http2.connect(await start(HttpServer(shop.app(), port=0)))
    async with client.stream:
        stream_id = await client.ask("/upload", "POST", end_stream=False)
        client.h2.send_data(stream_id, b"abc", end_stream=True)
        await client.flush()
        assert await client.body(stream_id) == b"3"
    assert [type(request) for request in found] == [AnycornRequest]


async def test_an_http2_stream_without_a_window_is_seen_as_stalled(shop, start, monkeypatch):
    """This relies on `stream_buffers`, and on the `buffer` of each."""
    stalled = trio.Event()
    is_stalled = Http2Protocol._is_stalled

    def record(protocol, stream_id):
        result = is_stalled(protocol, stream_id)
        if result:
            stalled.set()
        return result

    monkeypatch.setattr(Http2Protocol, "_is_stalled", record)
    client = await Http2.connect(await start(HttpServer(shop.app(), port=0)))
    async with client.stream:
        await client.wait_for(h2.events.ResponseReceived, await client.ask("/endless"))
        with trio.move_on_after(30):
            await stalled.wait()
    assert stalled.is_set()


async def test_an_oversized_websocket_message_closes_the_connection(start, monkeypatch, caplog):
    """This relies on `stream`, and on the `length` and `max_length` of its `buffer`."""

    async def app(scope, receive, send):
        if scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            while (await receive())["type"] != "websocket.disconnect":
                pass

    caplog.set_level("DEBUG", "trioruntime")
    monkeypatch.setattr(Config, "websocket_max_message_size", 100)
    server = await start(HttpServer(app, port=0))
    client = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
    async with await trio.open_tcp_stream("127.0.0.1", server.port) as stream:
        await stream.send_all(client.send(wsproto.events.Request(host="test", target="/")))
        client.receive_data(await stream.receive_some())
        assert [type(event) for event in client.events()] == [wsproto.events.AcceptConnection]
        await stream.send_all(client.send(wsproto.events.BytesMessage(b"x" * 101)))
        with trio.fail_after(30):
            async for data in stream:
                client.receive_data(data)
    assert [event.code for event in client.events()] == [1009]
    assert "closed a connection whose input gave OverflowError" in caplog.text
