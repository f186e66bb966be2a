"""Services are addressed and signed as botocore does it. No request leaves the process."""

import botocore.session
import httpx
import pytest
from botocore import xform_name

from tests.aws.servers import failure_of
from trioruntime.aws import AwsClient

REGIONS = ("us-west-2", "cn-north-1")

# Loading every model takes over a minute. So these are the services that the components use, and
# some for each way in which a service can differ from those.
CALLS = [
    ("sqs", "ListQueues", {}),
    ("logs", "DescribeLogGroups", {}),
    ("sns", "ListTopics", {}),
    ("sts", "GetCallerIdentity", {}),
    ("s3", "GetObject", {"Bucket": "plain", "Key": "a b/c"}),
    ("s3", "GetObject", {"Bucket": "with.dot", "Key": "k"}),
    # The name in the host or in the signature is not the service's own.
    ("cloudwatch", "ListMetrics", {}),
    ("ecr", "DescribeRepositories", {}),
    ("sesv2", "GetAccount", {}),
    # One region serves the whole partition.
    ("organizations", "ListRoots", {}),
    ("budgets", "DescribeBudgets", {"AccountId": "123456789012"}),
    ("iam", "ListRoles", {}),
    ("route53", "GetHostedZone", {"Id": "/hostedzone/Z1"}),
    # The endpoint rules take parameters from the call.
    ("kinesis", "ListStreams", {}),
    ("events", "ListRules", {}),
    ("s3control", "ListJobs", {"AccountId": "123456789012"}),
]


class Intercepted(Exception):
    """Carries a request out of botocore, in place of sending it."""


def intercept(request, **_):
    raise Intercepted(request)


def destination(url, authorization):
    """Return the URL, and the region and the service for which the request was signed."""
    return str(url).rstrip("/"), *authorization.split("/")[2:4]


def botocores_destination(session, service, operation, params, region):
    client = session.create_client(service, region)
    client.meta.events.register_first("before-send", intercept)
    try:
        getattr(client, xform_name(operation))(**params)
    except Intercepted as intercepted:
        [request] = intercepted.args
        return destination(request.url, request.headers["Authorization"].decode())


@pytest.fixture(scope="module")
def loader():
    """Keeps botocore's data between the tests."""
    return botocore.session.Session().get_component("data_loader")


@pytest.mark.parametrize(("service", "operation", "params"), CALLS)
async def test_a_service_has_botocores_endpoint_and_signing_scope(
    monkeypatch, loader, service, operation, params
):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(418))
    session = botocore.session.Session()
    session.register_component("data_loader", loader)
    async with AwsClient(session=session, transport=transport) as aws:
        for region in REGIONS:
            await failure_of(aws.with_options(region=region), service, operation, **params)
            sent = requests.pop()
            assert destination(sent.url, sent.headers["authorization"]) == botocores_destination(
                session, service, operation, params, region
            )
