"""The access log, trusted proxies, and the limits on headers and connections."""

import json
import logging

import h2.events
import pytest
import trio
import trio.testing

from tests.http.clients import Http2, client_of, hang_up, read_to_end, read_until, request
from trioruntime import ConfigError
from trioruntime.cli._logs import JsonFormatter, LogContext
from trioruntime.http import HttpServer, _admission, _transport

pytestmark = pytest.mark.usefixtures("driver")

CLOSE = "Connection: close"
WEBSOCKET = (
    "Connection: upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
)


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [record for record in caplog.records if record.name == "trioruntime.access"]


async def test_there_is_no_access_log_by_default(shop, records):
    async with HttpServer(shop.app(), port=0).running() as server:
        await read_to_end(await request(server, "GET /", CLOSE))
    assert records() == []


async def test_a_record_has_fields_for_json_and_no_query(shop, records):
    async with HttpServer(shop.app(), port=0, access_log=True).running() as server:
        await read_to_end(await request(server, "POST /early?token=secret", CLOSE))
    [record] = records()
    assert record.getMessage().startswith('127.0.0.1 "POST /early HTTP/1.1" 200 ')
    LogContext(absent=None).filter(record)
    entry = json.loads(JsonFormatter().format(record))
    names = "client", "scheme", "method", "path", "http_version", "status"
    assert [entry[name] for name in names] == ["127.0.0.1", "http", "POST", "/early", "1.1", 200]
    assert entry["duration_ms"] > 0
    assert "secret" not in str(vars(record))


async def test_a_client_cannot_forge_a_line(shop, records):
    options = {"access_log": True, "trusted_proxies": ["127.0.0.1"]}
    async with HttpServer(shop.app(), port=0, **options).running() as server:
        forwarded = 'X-Forwarded-For: ::2%" 200'
        await read_to_end(await request(server, 'GET /%0A"a\\', forwarded, CLOSE))
    assert records()[0].getMessage().startswith('::2 "GET /%0A%22a%5C HTTP/1.1" 404 ')


@pytest.mark.parametrize("cancel", [False, True])
async def test_every_way_to_end_gives_one_record(shop, records, cancel):
    options = {"access_log": True, "cancel_on_disconnect": cancel, "shutdown_timeout": 0.1}
    async with HttpServer(shop.app(), port=0, **options).running() as server:
        for line in "GET /background", "GET /crash", "GET /%ff":
            await read_to_end(await request(server, line, CLOSE))
        await read_to_end(await request(server, "GET /socket", *WEBSOCKET))
        client = await Http2.connect(server)
        async with client.stream:
            await client.body(await client.ask("/early"))
        stream = await request(server, "GET /slow")
        await shop.noted("handler began")
        await hang_up(stream, "RST")
    assert [(record.path, record.status) for record in records()] == [
        ("/background", 200),
        ("/crash", 500),
        ("-", 400),
        ("/socket", 403),
        ("/early", 200),
        ("/slow", 499),
    ]


async def seen_by_the_app(trusted, *headers):
    async def app(scope, receive, send):
        if scope["type"] != "lifespan":
            seen.append((scope["client"][0], scope["scheme"]))

    seen = []
    async with HttpServer(app, port=0, trusted_proxies=trusted).running() as server:
        await read_to_end(await request(server, "GET /", *headers))
    return seen[0]


@pytest.mark.parametrize("trusted", [(), ["10.0.0.0/8", "::1"]])
async def test_the_headers_of_others_are_ignored(trusted):
    headers = "X-Forwarded-For: 10.0.0.1", "X-Forwarded-Proto: https"
    assert await seen_by_the_app(trusted, *headers) == ("127.0.0.1", "http")


@pytest.mark.parametrize(
    ("lines", "client"),
    [
        ([], "127.0.0.1"),
        (["192.0.2.1"], "192.0.2.1"),
        (["192.0.2.66, 192.0.2.1, 10.0.0.1"], "192.0.2.1"),
        (["192.0.2.66", "192.0.2.1,::ffff:10.0.0.1"], "192.0.2.1"),
        (["10.0.0.2, 10.0.0.1"], "10.0.0.2"),
        (["192.0.2.1:4000"], "192.0.2.1"),
        (["[2001:db8::1]:4000"], "2001:db8::1"),
        (["2001:db8::1"], "2001:db8::1"),
        (["192.0.2.66, unknown, 10.0.0.1"], "10.0.0.1"),
        ([""], "127.0.0.1"),
    ],
)
async def test_the_client_is_the_last_address_that_is_not_trusted(lines, client):
    headers = [f"X-Forwarded-For: {line}" for line in lines]
    assert await seen_by_the_app(["127.0.0.1", "10.0.0.0/8"], *headers) == (client, "http")


@pytest.mark.parametrize(
    ("value", "others", "scheme"),
    [
        ("HTTPS", (), "https"),
        ("https, http", (), "http"),
        ("ftp", (), "http"),
        ("https", WEBSOCKET, "wss"),
    ],
)
async def test_the_scheme_is_what_the_nearest_proxy_says(value, others, scheme):
    seen = await seen_by_the_app(["127.0.0.0/8"], f"X-Forwarded-Proto: {value}", *others)
    assert seen[1] == scheme


@pytest.mark.parametrize(
    ("addresses", "schemes", "scheme"),
    [
        ("203.0.113.9, 10.0.0.5", "https, http", "https"),
        ("203.0.113.9, 10.0.0.5", "https", "https"),
        ("203.0.113.9, 10.0.0.5", "https, http, http", "http"),
        ("192.0.2.66, 203.0.113.9, 10.0.0.5", "https, http, https", "http"),
        ("192.0.2.66, 203.0.113.9", "https, http", "http"),
    ],
)
async def test_the_scheme_comes_from_the_proxy_that_names_the_client(addresses, schemes, scheme):
    headers = f"X-Forwarded-For: {addresses}", f"X-Forwarded-Proto: {schemes}"
    assert await seen_by_the_app(["127.0.0.1", "10.0.0.0/8"], *headers) == ("203.0.113.9", scheme)


@pytest.mark.parametrize(
    "options",
    [
        {"trusted_proxies": "10.0.0.1"},
        {"trusted_proxies": ["*"]},
        {"trusted_proxies": ["10.0.0.1/8"]},
        {"trusted_proxies": None},
        {"max_header_bytes": 0},
        {"max_connections": 0},
        {"access_log": "yes"},
        {"bridge": True},
    ],
)
def test_a_bad_option_is_named(shop, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        HttpServer(shop.app(), **options)


@pytest.mark.parametrize("read_size", [7, 1000, 2**16])
@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"431"), (200_000, b"431")])
async def test_the_limit_on_headers_is_exact_however_they_arrive(
    shop, monkeypatch, caplog, read_size, excess, status
):
    monkeypatch.setattr(_transport, "RECEIVE_SIZE", read_size)
    others = len(f"GET / HTTP/1.1\r\nHost: test\r\n{CLOSE}\r\nCookie: \r\n\r\n")
    cookie = "Cookie: " + "x" * (20_000 + excess - others)
    async with HttpServer(shop.app(), port=0, max_header_bytes=20_000).running() as server:
        reply = await read_to_end(await request(server, "GET /", CLOSE, cookie))
    assert reply.split()[1] == status
    assert ("over max_header_bytes, which is 20,000" in caplog.text) == bool(excess)


async def test_large_http2_headers_fail_only_their_own_request(shop, caplog):
    async with HttpServer(shop.app(), port=0, max_header_bytes=1000).running() as server:
        client = await Http2.connect(server)
        async with client.stream:
            assert await client.body(await client.ask("/?" + "x" * 1000)) == b""
            assert await client.body(await client.ask("/")) == b"hello"
    first = next(e for e in client.events if isinstance(e, h2.events.ResponseReceived))
    assert dict(first.headers)[":status"] == "414"
    assert "over max_header_bytes" in caplog.text


async def test_past_max_connections_a_request_gets_503_but_a_probe_is_answered(shop, caplog):
    async with HttpServer(shop.app(), port=0, max_connections=1, health=True).running() as server:
        held = await request(server)
        await read_until(held, b"hello")
        async with client_of(server) as client:
            busy = await client.get("/slow")
            assert (busy.status_code, busy.headers["connection"]) == (503, "close")
            assert (await client.get("/healthz")).status_code == 200
            refused = await read_to_end(await request(server, "GET /", *WEBSOCKET))
            assert refused.startswith(b"HTTP/1.1 503")
            await held.send_eof()
            await read_to_end(held)
            assert (await client.get("/")).text == "hello"
    assert shop.log == []
    assert "refusing a connection, because max_connections is 1\n" in caplog.text


async def test_connections_past_the_limit_are_few_and_brief(shop, monkeypatch, mock_clock):
    monkeypatch.setattr(_admission, "MAX_EXCESS_CONNECTIONS", 1)
    async with HttpServer(shop.app(), port=0, max_connections=1).running() as server:
        held, silent, third = [
            await trio.open_tcp_stream("127.0.0.1", server.port) for _ in range(3)
        ]
        assert await read_to_end(third) == b""
        mock_clock.jump(_admission.MAX_EXCESS_TIME)
        assert await read_to_end(silent) == b""
        await held.send_all(b"GET / HTTP/1.0\r\n\r\n")
        assert (await read_to_end(held)).endswith(b"hello")


async def test_a_client_that_closes_each_connection_is_never_past_the_limit(shop):
    async with HttpServer(shop.app(), port=0, max_connections=1).running() as server:
        for _ in range(50):
            async with await request(server, "GET /background") as stream:
                assert (await read_until(stream, b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
                await stream.send_eof()
        shop.go.set()


async def test_a_record_does_not_wait_for_a_background_task_after_a_half_close(records):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            while (await receive())["type"] != "http.disconnect":
                pass
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})
            logged.extend(record.status for record in records())

    logged = []
    async with HttpServer(app, port=0, access_log=True).running() as server:
        stream = await request(server)
        await stream.send_eof()
        await read_to_end(stream)
    assert logged == [200]
