"""Clients share what is slow to load, and a later client still sees what has changed."""

import ssl
from unittest import mock

import botocore.session
import trio
import trustme

from tests.aws.servers import failure_of
from trioruntime.aws import AwsClient


async def call_with_a_new_client():
    async with AwsClient() as aws:
        await aws.call("sqs", "ListQueues")


async def test_open_clients_load_botocore_and_the_certificates_once(peer, aws):
    session = botocore.session.Session
    with (
        mock.patch.object(
            session, "create_client", autospec=True, side_effect=session.create_client
        ) as made,
        mock.patch("ssl.create_default_context", wraps=ssl.create_default_context) as loaded,
    ):
        await aws.call("sqs", "ListQueues")
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(call_with_a_new_client)
    assert len(peer.requests) == 6
    assert (made.call_count, loaded.call_count) == (1, peer.url.startswith("https"))


async def test_a_later_client_sees_changed_variables(server, aws, monkeypatch):
    await aws.call("sqs", "ListQueues")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "LATER")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    await call_with_a_new_client()
    await aws.call("sqs", "ListQueues")
    assert [(request.access_key, request.scope[2]) for request in server.requests] == [
        ("testing", "us-east-1"),
        ("LATER", "eu-west-1"),
        ("testing", "us-east-1"),
    ]


async def test_a_later_client_sees_a_changed_profile(server, aws, monkeypatch, tmp_path):
    config, keys = tmp_path / "config", tmp_path / "keys"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    for variable in "AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(variable)
    config.write_text("[default]\nregion = eu-west-1\n")
    keys.write_text("[default]\naws_access_key_id = OLD\naws_secret_access_key = secret\n")
    await aws.call("sqs", "ListQueues")
    config.write_text("[default]\nregion = eu-west-2\n")
    async with AwsClient() as second:
        await second.call("sqs", "ListQueues")
        keys.write_text("[default]\naws_access_key_id = NEW\naws_secret_access_key = secret\n")
        await call_with_a_new_client()
    assert [(request.access_key, request.scope[2]) for request in server.requests] == [
        ("OLD", "eu-west-1"),
        ("OLD", "eu-west-2"),
        ("NEW", "eu-west-2"),
    ]


async def test_a_later_client_sees_a_changed_bundle(serve, trusted, aws, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", (await serve("127.0.0.1")).url)
    await aws.call("sqs", "ListQueues")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    async with AwsClient() as later:
        assert (await failure_of(later)).code == "TlsError"
