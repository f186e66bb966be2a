import ssl

import pytest
import trustme

from tests.aws.servers import Server, tunnel_to
from trioruntime.aws import AwsClient


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def trusted(authority, tmp_path, monkeypatch):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))


@pytest.fixture
def serve(nursery, authority):
    """Start a server, with a certificate for *name* if one is given."""

    async def serve(name=None):
        if name is None:
            return await Server().start(nursery)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(tls)
        return await Server(tls).start(nursery)

    return serve


@pytest.fixture
async def server(serve, monkeypatch):
    """A plain server, to which every client goes."""
    server = await serve()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


@pytest.fixture(params=["pool", "pool over TLS", "httpx through a proxy"])
async def peer(request, serve, trusted, monkeypatch):
    """A server to which every client goes, by each of the client's transports in turn."""
    peer = await serve(None if request.param == "pool" else "127.0.0.1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", peer.url)
    if request.param == "httpx through a proxy":
        peer.proxy = await serve()
        peer.proxy.will(tunnel_to(peer))
        monkeypatch.setenv("HTTPS_PROXY", peer.proxy.url)
    return peer


@pytest.fixture
async def aws():
    async with AwsClient() as aws:
        yield aws


@pytest.fixture
def once(aws):
    return aws.with_options(attempts=1)
