"""Views on other regions."""

import boto3
import botocore.session
import httpx
import pytest
from botocore.config import Config

from trioruntime import ConfigError, LifecycleError
from trioruntime.aws import AwsClient
from trioruntime.aws._override import EndpointOverride


def session_with_a_region_in_its_config():
    session = botocore.session.Session()
    session.set_default_client_config(Config(region_name="us-west-2"))
    return {"session": session}


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"region": "us-west-2"},
        lambda: {"session": boto3.Session(region_name="us-west-2")},
        session_with_a_region_in_its_config,
    ],
    ids=["argument", "boto3 session", "client config"],
)
async def test_a_view_goes_to_its_region_and_the_client_stays_in_its_own(monkeypatch, options):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # The transport keeps every request in the process.
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(200))
    async with AwsClient(transport=transport, **options()) as aws:
        await aws.with_options(region="eu-west-1").with_options(timeout=5).call("sqs", "ListQueues")
        await aws.call("sqs", "ListQueues")
    assert [(r.url.host, r.headers["authorization"].split("/")[2]) for r in requests] == [
        ("sqs.eu-west-1.amazonaws.com", "eu-west-1"),
        ("sqs.us-west-2.amazonaws.com", "us-west-2"),
    ]


async def test_a_configured_endpoint_gets_the_call_with_the_clients_keys(server, aws, monkeypatch):
    await aws.call("sqs", "ListQueues")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "LATER")
    await aws.with_options(region="eu-west-1").call("sqs", "ListQueues")
    own, other = server.requests
    assert (other.access_key, other.scope[2]) == (own.access_key, "eu-west-1")


async def test_a_view_needs_no_default_region(server, aws, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    await aws.with_options(region="eu-west-1").call("sqs", "ListQueues")
    assert server.requests[0].scope[2] == "eu-west-1"


async def test_a_view_on_the_clients_own_region_shares_its_connections(server, aws):
    await aws.call("sqs", "ListQueues")
    await aws.with_options(region="us-east-1").call("sqs", "ListQueues")
    assert (len(server.requests), server.accepted) == (2, 1)


async def test_a_view_closes_with_its_client(server, aws):
    view = aws.with_options(region="eu-west-1")
    await view.call("sqs", "ListQueues")
    await aws.aclose()
    await server.until_all_closed()
    with pytest.raises(LifecycleError):
        await view.call("sqs", "ListQueues")


async def test_a_stand_in_for_aws_gets_a_call_signed_for_the_views_region(server):
    with EndpointOverride(region="us-east-1", endpoint_url=server.url).installed():
        async with AwsClient() as aws:
            await aws.with_options(region="eu-west-1").call("sqs", "ListQueues")
    assert server.requests[0].scope[2] == "eu-west-1"


def test_a_view_refuses_what_is_not_a_region():
    with pytest.raises(ConfigError, match="the name of a region"):
        AwsClient().with_options(region="eu west")
