"""A client can read all of its response, although the server closes the connection."""

import socket
import ssl

import pytest
import trio
import trio.testing
import trustme

from tests.http.clients import read_until, request
from trioruntime.http import HttpServer

pytestmark = pytest.mark.usefixtures("driver")


@pytest.mark.parametrize(("pause", "closed_after"), [(1, 30), (6, 6)])
async def test_an_unread_upload_is_discarded_while_it_arrives(
    shop, mock_clock, pause, closed_after
):
    async with (
        HttpServer(shop.app(), port=0).running() as server,
        await request(server, "POST /early", "Content-Length: 1500000") as stream,
    ):
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await read_until(stream, b"hello")
        with pytest.raises(trio.BrokenResourceError):
            for _ in range(60):
                # The first send to a closed socket brings a reset, and the second then fails.
                for _ in range(2):
                    await stream.send_all(b"x" * 100)
                    await trio.testing.wait_all_tasks_blocked(0.005)
                mock_clock.jump(pause)
                await trio.testing.wait_all_tasks_blocked()
        assert closed_after <= trio.current_time() <= closed_after + pause


async def read_over_tls(app, data):
    """Return all that the server sends. This raises if it closes without `close_notify`."""
    authority = trustme.CA()
    ours = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs := ssl.create_default_context())

    def exchange():
        with (
            socket.create_connection(("127.0.0.1", server.port), timeout=30) as tcp,
            theirs.wrap_socket(tcp, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as tls,
        ):
            tls.sendall(data)
            return b"".join(iter(tls.recv, b""))

    async with HttpServer(app, port=0, ssl_context=ours).running() as server:
        return await trio.to_thread.run_sync(exchange)


@pytest.mark.parametrize("size", [0, 1_000_000])
async def test_tls_ends_with_close_notify(shop, size):
    head = (
        b"POST /early HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % size
    )
    assert (await read_over_tls(shop.app(), head + b"x" * size)).endswith(b"hello")


async def test_a_response_that_was_cut_short_has_no_close_notify(shop):
    with pytest.raises(ssl.SSLError, match="EOF"):
        await read_over_tls(shop.app(), b"GET /torn HTTP/1.0\r\n\r\n")
