"""What RFC 9112 and the ASGI specification require of HTTP/1, on real sockets."""

import asyncio
import contextvars
import logging
import weakref

import pytest
import trio
import trio.testing

from tests.http.clients import Http2, Shop, in_trio, read_to_end, read_until, request
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")

LAST = b"GET /last HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


async def exchange(app, data, **options):
    async with HttpServer(app, port=0, **options).running() as server:
        stream = await trio.open_tcp_stream("127.0.0.1", server.port)
        await stream.send_all(data)
        with trio.fail_after(30):
            return await read_to_end(stream)


def answering(status=200, headers=(), *parts):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": status, "headers": headers})
            for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body"})

    return app


async def echo(scope, receive, send):
    if scope["type"] != "http":
        return
    body, event = b"", {"more_body": True}
    while event.get("more_body"):
        event = await receive()
        body += event.get("body", b"")
    host = dict(scope["headers"]).get(b"host", b"").decode()
    text = f"[{scope['method']} {host} {scope['path']} {scope['query_string']} {body}]".encode()
    await answering(200, [(b"content-length", b"%d" % len(text))], text)(scope, receive, send)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (POST + b"Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked\r\nContent-Length: 3\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (POST + b"Content-Length: 1, 2\r\n\r\nab", 400),
        (POST + b"Content-Length: -1\r\n\r\n", 400),
        (POST + b"Content-Length: +1\r\n\r\na", 400),
        (POST + b"Content-Length: 0x1\r\n\r\na", 400),
        (POST + b"Content-Length:\r\n\r\n", 400),
        (POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n", 400),
        (POST + b"Content-Length : 1\r\n\r\na", 400),
        (POST + b"Transfer-Encoding: chunked, gzip\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501),
        (POST + b"Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (CHUNKED + b"z\r\n", 400),
        (CHUNKED + b"1\r\nab\r\n0\r\n\r\n", 400),
        (CHUNKED + b"1\na\n0\n\n", 400),
        (CHUNKED + b"f" * 17 + b"\r\n", 400),
        (CHUNKED + b"0\r\nTrailer: " + b"x" * 140_000 + b"\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nA: b\r\n c\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nA: b\0c\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nHost: a\n\n", 400),
        (b"GET / HTTP/2.0\r\nHost: a\r\n\r\n", 400),
        (b"GET  / HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET /  HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET /\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a b\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a/b@c\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a:b\r\n\r\n", 400),
        (b"GET / HTTP/1.0\r\nHost: a?\r\n\r\n", 400),
        (b"GET http://a:b/ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET /" + b"x" * 70_000 + b" HTTP/1.1\r\nHost: a\r\n\r\n", 414),
        (b"GET /%ff HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"G(T / HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
    ],
    ids=lambda value: repr(value)[-60:],
)
async def test_a_malformed_request_is_refused_and_nothing_after_it_is_served(data, status):
    reply = await exchange(echo, data + LAST)
    assert reply.startswith(b"HTTP/1.1 %d " % status)
    assert reply.count(b"HTTP/1.1 ") == 1
    assert b"connection: close\r\n" in reply


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        (b"\r\n\r\nGET /a%20%C3%A9?b=%20 HTTP/1.1\r\nHost: a \r\n\r\n", "GET a /a é b'b=%20' b''"),
        (b"GET http://b:1/c?d HTTP/1.1\r\nHost: a\r\n\r\n", "GET b:1 /c b'd' b''"),
        (b"GET /50%off/%41% HTTP/1.1\r\nHost: a\r\n\r\n", "GET a /50%off/A% b'' b''"),
        (b"GET / HTTP/1.1\r\nHost: [::1]:80\r\n\r\n", "GET [::1]:80 / b'' b''"),
        (b"GET / HTTP/1.1\r\nHost: my_app.a-b.\r\n\r\n", "GET my_app.a-b. / b'' b''"),
        (b"GET / HTTP/1.1\r\nHost:\r\n\r\n", "GET  / b'' b''"),
        (
            b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings\r\n"
            b"Upgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n\r\n",
            "GET a / b'' b''",
        ),
        (b"OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n", "OPTIONS a * b'' b''"),
        (b"BREW / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx", "BREW a / b'' b'x'"),
        (b"PLAY / HTTP/1.1\r\nHost: a\r\n\r\n", "PLAY a / b'' b''"),
        (CHUNKED + b"1;a=b\r\nx\r\n0\r\nHost: b\r\n\r\n", "POST a / b'' b'x'"),
        (
            POST + b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\nx",
            "POST a / b'' b'x'",
        ),
        (POST + b"Connection: upgrade\r\nUpgrade: other\r\n\r\n", "POST a / b'' b''"),
    ],
)
async def test_an_unusual_request_is_served_and_so_is_the_next(data, seen):
    reply = (await exchange(echo, data + LAST)).decode()
    assert f"[{seen}]HTTP/1.1 200 OK" in reply
    assert reply.endswith("[GET a /last b'' b'']")


async def test_a_bad_chunk_ends_a_request_that_is_running(shop, observations):
    async with HttpServer(shop.app(), port=0, observers=[observations]).running() as server:
        stream = await request(server, "POST /upload", "Transfer-Encoding: chunked")
        await shop.noted("upload began")
        await stream.send_all(b"nonsense\r\n")
        reply = await read_to_end(stream)
    assert reply.startswith(b"HTTP/1.1 400 ")
    assert reply.count(b"HTTP/1.1 ") == 1
    assert observations.total("request", "cancelled") == 1


@pytest.mark.parametrize(
    ("method", "status", "keeps_length"),
    [(b"HEAD", 200, True), (b"GET", 304, True), (b"GET", 204, False)],
)
@pytest.mark.parametrize("headers", [[], [(b"Content-Length", b"3")]])
async def test_some_responses_have_no_body(method, status, keeps_length, headers):
    data = method + b" / HTTP/1.1\r\nHost: a\r\n\r\n"
    reply = await exchange(answering(status, headers, b"abc"), data + LAST)
    head, rest = reply.split(b"\r\n\r\n", 1)
    assert rest.startswith(b"HTTP/1.1 ")
    assert b"transfer-encoding" not in head
    assert (b"content-length: 3" in head) == (keeps_length and bool(headers))


async def test_http_1_0_gets_no_chunks_and_no_100_and_is_closed():
    data = b"POST / HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\nx"
    reply = await exchange(answering(200, [], b"a", b"", b"b"), data + LAST)
    assert reply.startswith(b"HTTP/1.1 200 OK\r\ndate: ")
    assert reply.endswith(b" GMT\r\nconnection: close\r\n\r\nab")


async def test_an_empty_part_does_not_end_a_chunked_response():
    reply = await exchange(answering(200, [], b"a", b"", b"b"), LAST)
    assert reply.endswith(b"\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n")


async def test_an_app_can_close_the_connection():
    app = answering(200, [(b"Connection", b"Close")])
    assert (await exchange(app, POST + b"\r\n" + LAST)).count(b"HTTP/1.1 200") == 1


@pytest.mark.parametrize(
    ("status", "header"),
    [
        (200, (b"a", b"secret\r\nset-cookie: b")),
        (200, (b"a", b"secret\nb")),
        (200, (b"a", b"secret\0")),
        (200, (b"a: secret\r\nb", b"c")),
        (200, (b"", b"secret")),
        (200, (b"content-length", b"secret")),
        (200, (b"transfer-encoding", b"secret")),
        (100, (b"a", b"secret")),
        (1000, (b"a", b"secret")),
    ],
)
async def test_a_response_that_http_forbids_becomes_a_500(status, header, caplog):
    reply = await exchange(answering(status, [header]), LAST)
    assert reply.startswith(b"HTTP/1.1 500 ")
    assert b"secret" not in reply
    assert "InvalidResponse" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("part", "how"), [(b"a", "shorter"), (b"abc", "longer")])
async def test_a_body_of_the_wrong_length_closes_the_connection(part, how, caplog):
    app = answering(200, [(b"content-length", b"2")], part)
    reply = await exchange(app, POST + b"\r\n" + LAST)
    assert reply.count(b"HTTP/1.1 ") == 1
    assert len(reply.partition(b"\r\n\r\n")[2]) < 2
    assert f"{how} than its Content-Length" in caplog.text


async def test_a_client_that_expects_100_gets_it_before_it_sends(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        headers = "Expect: 100-Continue", "Content-Length: 3", "Connection: close"
        stream = await request(server, "POST /upload", *headers)
        assert await read_until(stream, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        await stream.send_all(b"abc")
        assert (await read_to_end(stream)).endswith(b"\r\n\r\n3")


async def test_a_body_that_the_app_does_not_read_is_not_asked_for():
    head = POST + b"Expect: 100-continue\r\nContent-Length: 3\r\n\r\n"
    reply = await exchange(answering(401), head)
    assert reply.startswith(b"HTTP/1.1 401 ")
    assert reply.count(b"HTTP/1.1 ") == 1
    # The client's next request would otherwise be taken for the body.
    assert b"connection: close\r\n" in reply


@pytest.mark.parametrize(
    ("path", "authority", "status"),
    [("/", "a/b@c", "400"), ("/" + "x" * 2000, "a", "414")],
    ids=["host", "target"],
)
async def test_http_2_refuses_the_same_hosts_and_targets(path, authority, status):
    async with HttpServer(echo, port=0, max_header_bytes=1000).running() as server:
        client = await Http2.connect(server)
        async with client.stream:
            head = {":method": "GET", ":path": path, ":scheme": "http", ":authority": authority}
            client.h2.send_headers(1, list(head.items()), end_stream=True)
            await client.flush()
            assert await client.status(1) == status


async def test_a_small_body_that_comes_after_its_response_leaves_the_connection_usable(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        stream = await request(server, "POST /early", "Content-Length: 3")
        await read_until(stream, b"hello")
        await stream.send_all(b"abc" + LAST)
        assert (await read_to_end(stream)).startswith(b"HTTP/1.1 404 ")


async def test_the_head_is_sent_while_the_app_waits_with_the_body():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await in_trio(seen.wait)
            await send({"type": "http.response.body"})

    seen = trio.Event()
    async with HttpServer(app, port=0).running() as server, await request(server) as stream:
        with trio.fail_after(30):
            assert (await read_until(stream, b"\r\n\r\n")).startswith(b"HTTP/1.1 200 ")
        seen.set()


async def test_a_background_task_does_not_hold_up_the_next_request(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        stream = await request(server, "GET /background", body=LAST)
        with trio.fail_after(30):
            assert b"acceptedHTTP/1.1 404 " in await read_to_end(stream)
        assert shop.log == []
        shop.go.set()
    assert shop.log == ["background finished"]


@pytest.mark.parametrize("waits", [False, True])
async def test_each_request_of_a_connection_has_its_own_context_and_state(waits):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            seen.append((user.get(None), dict(scope["state"])))
            user.set("first")
            scope["state"]["user"] = "first"
            if waits:
                await in_trio(trio.testing.wait_all_tasks_blocked)
            await answering()(scope, receive, send)

    user, seen = contextvars.ContextVar("user"), []
    await exchange(app, (POST + b"\r\n") * 2 + LAST)
    assert seen == [(None, {})] * 3


async def test_pipelined_requests_are_answered_in_order_after_a_half_close():
    async with HttpServer(echo, port=0).running() as server:
        stream = await trio.open_tcp_stream("127.0.0.1", server.port)
        await stream.send_all(
            b"".join(b"GET /%d HTTP/1.1\r\nHost: a\r\n\r\n" % n for n in range(50))
        )
        await stream.send_eof()
        reply = await read_to_end(stream)
    assert [part.split()[0] for part in reply.split(b"[GET a /")[1:]] == [
        b"%d" % n for n in range(50)
    ]


async def test_a_refusal_does_not_quote_the_request(caplog):
    caplog.set_level(logging.DEBUG, "trioruntime")
    await exchange(echo, POST + b"Content-Length: secret\r\n\r\n")
    assert "refused a request with status 400, because it is malformed" in caplog.text
    assert "secret" not in caplog.text


async def test_an_early_response_to_a_large_upload_says_that_the_connection_closes(shop):
    async with HttpServer(shop.app(), port=0).running() as server:
        reply = await read_to_end(await request(server, "POST /early", "Content-Length: 400000"))
    assert reply.endswith(b"connection: close\r\n\r\nhello")


async def test_an_endless_response_to_head_ends_when_its_client_leaves(shop):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            try:
                while True:
                    await send({"type": "http.response.body", "body": b"x", "more_body": True})
            finally:
                shop.note("ended")

    async with HttpServer(app, port=0).running() as server:
        async with await request(server, "HEAD /") as stream:
            await read_until(stream, b"\r\n\r\n")
        await shop.noted("ended")


async def test_an_idle_connection_does_not_keep_its_last_request(driver):
    async def app(scope, receive, send):
        scope["state"]["upload"] = upload = Shop()
        uploads.add(upload)
        await answering()(scope, receive, send)

    uploads = weakref.WeakSet()
    async with HttpServer(app, port=0).running() as server, await request(server) as stream:
        await read_until(stream, b"0\r\n\r\n")
        if driver == "asyncio":
            await server.bridge.run(asyncio.sleep, 0)  # The loop's thread ends the request's task.
        assert len(uploads) == 1  # This one is the lifespan's.


@pytest.mark.parametrize("ending", [LAST, b""], ids=["request", "timeout"])
async def test_a_connection_goes_on_during_the_background_task_of_a_later_request(
    shop, mock_clock, ending
):
    async with HttpServer(shop.app(), port=0).running() as server:
        stream = await request(server)
        await read_until(stream, b"hello")
        await stream.send_all(b"GET /background HTTP/1.1\r\nHost: a\r\n\r\n")
        await read_until(stream, b"accepted")
        await trio.testing.wait_all_tasks_blocked(0.01)
        if ending:
            await stream.send_all(ending)
        else:
            mock_clock.jump(75)
        assert (await read_to_end(stream)).startswith(b"HTTP/1.1 404 ") == bool(ending)
        assert shop.log == []
        shop.go.set()
