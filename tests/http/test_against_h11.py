"""The server gets requests that are split at any byte, and must read them as h11 does."""

from itertools import pairwise

import h11
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from trioruntime.http import HttpServer
from trioruntime.http._transport import SocketTransport
from trioruntime.http._watcher import InputWatch

SEEDED = settings(max_examples=settings.default.max_examples * 3 // 2)

# Bodies are made of the pieces that could be taken for the end of a request.
BODIES = st.lists(
    st.sampled_from([b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"\r", b"\n", b"GET / HTTP/1.1", b"\xff"]),
    max_size=5,
).map(b"".join)
VALUES = st.text(" \tab,;=é", max_size=8).map(str.encode)
HEADERS = st.lists(st.tuples(st.sampled_from([b"A", b"x-b", b"Cookie", b"Upgrade"]), VALUES))


@st.composite
def requests(draw):
    method = draw(st.sampled_from([b"GET", b"HEAD", b"POST", b"PUT", b"PURGE", b"GETTER"]))
    target = draw(st.sampled_from([b"/", b"/a/b", b"/a%20b?c=d", b"/?a?b", b"//a"]))
    headers, body = [(b"Host", b"a"), *draw(HEADERS)], b""
    framing = draw(st.sampled_from(["none", "length", "chunks"]))
    if framing == "length":
        body = draw(BODIES)
        headers.append((b"Content-Length", b"%d" % len(body)))
    elif framing == "chunks":
        headers.append((b"Transfer-Encoding", draw(st.sampled_from([b"chunked", b"Chunked"]))))
        for chunk in draw(st.lists(BODIES.filter(bool), max_size=3)):
            body += b"%X%b\r\n%b\r\n" % (len(chunk), draw(st.sampled_from([b"", b";a=b"])), chunk)
        body += b"0\r\n" + draw(st.sampled_from([b"", b"Trailer: a\r\n"])) + b"\r\n"
    lines = [b"%b:%b" % header for header in draw(st.permutations(headers))]
    return b"\r\n".join([b"%b %b HTTP/1.1" % (method, target), *lines, b"", body])


def split(data, draw):
    if draw(st.integers(0, 9)) == 0:
        cuts = range(len(data))
    else:
        cuts = draw(st.sets(st.integers(0, len(data)), max_size=10))
    return [data[a:b] for a, b in pairwise(sorted({0, *cuts, len(data)}))]


def read_with_h11(data):
    """Return the whole requests that h11 finds before the end of the input, or an error."""
    found = []
    # RFC 9112 asks a server to skip empty lines before a request, which h11 leaves to its caller.
    while data := data.lstrip(b"\r\n"):
        connection, body = h11.Connection(h11.SERVER), b""
        connection.receive_data(data)
        try:
            head = connection.next_event()
            while isinstance(event := connection.next_event(), h11.Data):
                body += event.data
        except h11.RemoteProtocolError:
            break
        if event is h11.NEED_DATA:
            break
        found.append((head.method, head.target, list(head.headers), body))
        data = connection.trailing_data[0]
    return found


async def read_with_the_server(pieces, app_waits):
    """Return the whole requests that the app gets, and the bytes that the client gets."""

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        if app_waits:
            await trio.lowlevel.checkpoint()
        body, event = b"", {"more_body": True}
        while event["more_body"]:
            if (event := await receive())["type"] == "http.disconnect":
                return
            body += event["body"]
        query = scope["query_string"]
        target = scope["raw_path"] + (b"?" + query if query else b"")
        # h11 puts this one value in lower case.
        headers = [(n, v.lower() if n == b"transfer-encoding" else v) for n, v in scope["headers"]]
        found.append((scope["method"].encode(), target, headers, body))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    async def receive_next_piece(transport):
        # A socket would join the pieces again.
        await trio.lowlevel.checkpoint()
        return next(unread, b"")

    async def parse_next_piece(watch):
        return watch._parse(await receive_next_piece(watch))

    found, unread = [], iter(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SocketTransport, "receive", receive_next_piece)
        patch.setattr(InputWatch, "receive", parse_next_piece)
        async with (
            HttpServer(app, port=0).running() as server,
            await trio.open_tcp_stream("127.0.0.1", server.port) as stream,
        ):
            return found, b"".join([data async for data in stream])


def bodies_of_responses(data, methods):
    connection = h11.Connection(h11.CLIENT)
    connection.receive_data(data)
    for method in methods:
        connection.send(h11.Request(method=method, target="/", headers=[("host", "a")]))
        connection.send(h11.EndOfMessage())
        assert connection.next_event().status_code == 200
        body = b""
        while isinstance(event := connection.next_event(), h11.Data):
            body += event.data
        yield body
        connection.start_next_cycle()
    assert connection.trailing_data[0] == b""


@SEEDED
@given(st.lists(requests(), min_size=1, max_size=4), st.booleans(), st.data())
def test_valid_requests_are_read_alike_and_h11_reads_the_responses(sent, app_waits, data):
    pieces = split(b"".join(sent), data.draw)
    expected = read_with_h11(b"".join(sent))
    found, replies = trio.run(read_with_the_server, pieces, app_waits)
    assert len(expected) == len(sent)
    assert found == expected
    assert list(bodies_of_responses(replies, [method for method, *_ in found])) == [
        b"" if method == b"HEAD" else body for method, *_, body in found
    ]


@SEEDED
@given(st.lists(requests(), min_size=1, max_size=3), st.data())
def test_of_damaged_requests_the_server_accepts_only_what_h11_reads_alike(sent, data):
    whole = b"".join(sent)
    at = data.draw(st.integers(0, len(whole) - 1))
    damage = data.draw(st.sampled_from([b"", b" ", b"\r", b"\n", b"\0", b":", b"1", b"\t"]))
    whole = whole[:at] + damage + whole[at + data.draw(st.integers(0, 1)) :]
    found, _ = trio.run(read_with_the_server, split(whole, data.draw), False)
    assert found == trio.run(read_with_the_server, [whole], False)[0]
    assert found == read_with_h11(whole)[: len(found)]
