"""The limit on the size of a request's body."""

import fastapi
import h2.events
import pytest
import trio

from tests.http.clients import Http2, client_of, read_to_end, read_until, request
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")

CHUNKED = "Transfer-Encoding: chunked"


def chunk(size):
    return b"%x\r\n%b\r\n" % (size, b"x" * size)


async def test_a_declared_body_over_100_mib_is_refused_before_it_is_sent(shop, caplog):
    async with HttpServer(shop.app(), port=0).running() as server:
        headers = f"Content-Length: {100 * 2**20 + 1}", "Expect: 100-continue"
        with trio.fail_after(30):
            reply = await read_to_end(await request(server, "POST /upload", *headers))
    assert reply.startswith(b"HTTP/1.1 413 ")
    assert shop.log == []
    assert "its body is over max_body_bytes, which is 104,857,600" in caplog.text


async def test_none_is_no_limit(shop):
    async with HttpServer(shop.app(), port=0, max_body_bytes=None).running() as server:
        reply = await read_to_end(await request(server, "POST /early", f"Content-Length: {2**40}"))
    assert reply.startswith(b"HTTP/1.1 200 ")


@pytest.mark.parametrize("limit", [10, 1_000_000])
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("http2", [False, True])
async def test_the_limit_is_exact_and_the_client_can_go_on(shop, limit, declared, http2):
    async def post(size):
        async def parts():
            yield b"x" * size

        return await client.post("/upload", content=b"x" * size if declared else parts())

    async with (
        HttpServer(shop.app(), port=0, max_body_bytes=limit).running() as server,
        client_of(server, http1=not http2, http2=http2) as client,
    ):
        assert (await post(limit + 1)).status_code == 413
        assert (await post(limit * 3)).status_code == 413
        assert (await post(limit)).text == str(limit)


async def test_chunks_that_come_with_the_head_count(shop):
    async with HttpServer(shop.app(), port=0, max_body_bytes=10).running() as server:
        body = chunk(11) + b"0\r\n\r\n"
        stream = await request(server, "POST /upload", CHUNKED, "Connection: close", body=body)
        assert (await read_to_end(stream)).startswith(b"HTTP/1.1 413 ")
    assert shop.log == []


@pytest.mark.parametrize("cancel", [False, True])
@pytest.mark.parametrize("http2", [False, True])
async def test_an_unfinished_body_is_refused_once_it_passes_the_limit(
    shop, http2, cancel, observations, caplog
):
    api = fastapi.FastAPI()

    @api.post("/")
    async def take(body: dict):
        shop.note("route ran")

    async def app(scope, receive, send):
        shop.note(scope["type"])
        await api(scope, receive, send)

    options = {"max_body_bytes": 10, "cancel_on_disconnect": cancel, "observers": [observations]}
    async with HttpServer(app, port=0, **options).running() as server:
        if http2:
            client = await Http2.connect(server)
            async with client.stream:
                await client.ask("/", "POST", end_stream=False)
                await shop.noted("http")
                client.h2.send_data(1, b"x" * 11)
                await client.flush()
                assert await client.status(1) == "413"
        else:
            stream = await request(server, "POST /", CHUNKED, body=chunk(6))
            await shop.noted("http")
            await stream.send_all(chunk(5))
            reply = await read_to_end(stream)
            assert reply.startswith(b"HTTP/1.1 413 ")
            assert reply.count(b"HTTP/1.1 ") == 1
    assert "route ran" not in shop.log
    assert observations.total("request", "cancelled") == 1
    assert "ERROR" not in caplog.text


async def answers_first(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.body", "body": b"stored"})


async def test_a_response_that_has_begun_is_cut_short():
    async with HttpServer(answers_first, port=0, max_body_bytes=10).running() as server:
        stream = await request(server, "POST /", CHUNKED)
        await read_until(stream, b"\r\n\r\n")
        await stream.send_all(chunk(11))
        assert await read_to_end(stream) == b""

        client = await Http2.connect(server)
        async with client.stream:
            await client.status(await client.ask("/", "POST", end_stream=False))
            client.h2.send_data(1, b"x" * 11)
            await client.flush()
            await client.wait_for(h2.events.StreamReset, 1)
