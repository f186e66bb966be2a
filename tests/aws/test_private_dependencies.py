"""The undocumented names of botocore and boto3 that `aws/_botocore_private.py` uses.

For each name, one test fails when a new release drops it. Another takes the name away, and checks
the fallback.
"""

import ssl
from datetime import UTC, datetime, timedelta

import boto3
import botocore.credentials
import botocore.httpsession
import botocore.session
import botocore.utils
import pytest

from tests.aws.servers import failure_of, refusal, reply
from trioruntime.aws import AwsClient
from trioruntime.aws._botocore_private import (
    botocore_session_of,
    default_ca_bundle,
    environment_proxies,
    ruled_endpoint,
    signing_region,
)


def test_a_boto3_session_still_keeps_botocores_as_session():
    inner = botocore.session.Session()
    outer = boto3.Session(botocore_session=inner)
    assert outer._session is inner
    assert botocore_session_of(outer) is inner


async def test_a_boto3_session_works_if_that_attribute_is_renamed(server):
    session = boto3.Session("GIVEN", "secret")
    session._renamed = vars(session).pop("_session")
    async with AwsClient(session=session) as aws:
        await aws.call("sqs", "ListQueues")
    assert server.requests[0].access_key == "GIVEN"


def test_the_request_signer_still_knows_where_a_global_service_signs(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # The client is only inspected, and sends nothing.
    client = botocore.session.Session().create_client("organizations", "us-west-2")
    assert client._request_signer.region_name == "us-east-1"
    assert signing_region(client) == "us-east-1"


def test_without_the_request_signer_a_regional_service_signs_in_its_region():
    client = botocore.session.Session().create_client("sqs", "eu-west-3")
    del client._request_signer
    assert signing_region(client) == "eu-west-3"


def test_without_the_endpoint_rules_the_clients_own_url_is_used(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # The client is only inspected, and sends nothing.
    client = botocore.session.Session().create_client("sqs", "eu-west-3")
    operation = client.meta.service_model.operation_model("ListQueues")
    del client._ruleset_resolver
    assert ruled_endpoint(client, operation) == ("https://sqs.eu-west-3.amazonaws.com", {})


@pytest.fixture
async def container_agent(serve, monkeypatch, tmp_path):
    """Make a container's credential endpoint the only source of keys. It gives OLD, then NEW."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for variable in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(variable, str(tmp_path / variable))
    expiry = (datetime.now(UTC) + timedelta(hours=6)).isoformat()
    fields = {"SecretAccessKey": "secret", "Token": "token", "Expiration": expiry}
    agent = await serve()
    agent.will(reply({"AccessKeyId": "OLD", **fields}), reply({"AccessKeyId": "NEW", **fields}))
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.url)


async def keys_used_around_a_rejection(server, aws):
    server.will(refusal("ExpiredToken", 403), reply())
    await aws.call("sqs", "ListQueues")
    return [request.access_key for request in server.requests]


async def test_botocore_still_invalidates_rejected_keys(container_agent, server, aws):
    assert await keys_used_around_a_rejection(server, aws) == ["OLD", "NEW"]


async def test_without_invalidation_the_call_is_retried_with_the_same_keys(
    container_agent, server, aws, monkeypatch
):
    monkeypatch.delattr(botocore.credentials, "invalidate_rejected_credentials")
    assert await keys_used_around_a_rejection(server, aws) == ["OLD", "OLD"]


def test_botocore_still_names_its_ca_bundle():
    assert default_ca_bundle() == botocore.httpsession.get_cert_path(True)
    assert ssl.create_default_context(cafile=default_ca_bundle()).get_ca_certs()


@pytest.mark.parametrize("system_trusts_it", [True, False])
async def test_without_that_bundle_the_systems_certificates_decide(
    serve, authority, once, monkeypatch, tmp_path, system_trusts_it
):
    monkeypatch.delattr(botocore.httpsession, "get_cert_path")
    for variable in "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE":
        monkeypatch.delenv(variable, raising=False)
    server = await serve("127.0.0.1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    if system_trusts_it:
        authority.cert_pem.write_to_path(tmp_path / "system.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
        await once.call("sqs", "ListQueues")
        assert len(server.requests) == 1
    else:
        assert (await failure_of(once)).code == "TlsError"


def test_botocore_still_reads_proxies_from_the_environment(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "direct.test")
    proxies = botocore.utils.get_environ_proxies("https://proxied.test")
    assert proxies["https"] == "http://127.0.0.1:9"
    assert botocore.utils.get_environ_proxies("https://direct.test") == {}


def test_without_that_function_the_proxy_variables_still_apply(monkeypatch):
    # No call is made here, because botocore's own credential providers use the function too.
    monkeypatch.delattr(botocore.utils, "get_environ_proxies")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "direct.test")
    assert environment_proxies("https://proxied.test")["https"] == "http://127.0.0.1:9"
    assert environment_proxies("https://direct.test") == {}
