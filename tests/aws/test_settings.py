"""Region, endpoint, TLS and proxy, as the environment sets them."""

import base64
import socket
import threading

import boto3
import botocore.session
import httpx
import pytest
import trio
import trio.testing
from botocore.config import Config

from tests.aws.servers import failure_of, reply, tunnel_to
from trioruntime import LifecycleError
from trioruntime.aws import AwsClient


async def request_for(service, operation, **options) -> httpx.Request:
    """Return what a client would send. Nothing leaves the process."""
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(200))
    await AwsClient(transport=transport, **options).call(service, operation)
    return requests[0]


async def region_used(**options):
    request = await request_for("sqs", "ListQueues", **options)
    return request.headers["authorization"].split("/")[2]


async def test_the_region_comes_from_the_most_specific_place(monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert await region_used() == "eu-west-1"
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-2")
    assert await region_used() == "eu-west-2"
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    assert await region_used() == "eu-west-3"
    session = boto3.Session(region_name="us-west-1")
    assert await region_used(session=session) == "us-west-1"
    assert await region_used(session=session, region="us-west-2") == "us-west-2"


async def test_aws_region_alone_is_enough_and_its_lack_is_explained(server, aws, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    error = await failure_of(aws)
    assert (error.code, error.retryable) == ("NoRegion", False)
    assert "set AWS_REGION" in str(error)
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    await aws.call("sqs", "ListQueues")
    assert server.requests[0].scope[2] == "ap-south-1"


@pytest.mark.parametrize(
    ("service", "operation", "host", "scope"),
    [
        ("sqs", "ListQueues", "sqs.us-west-2", "us-west-2/sqs"),
        ("cloudwatch", "PutMetricData", "monitoring.us-west-2", "us-west-2/monitoring"),
        ("ssm", "GetParameter", "ssm.us-west-2", "us-west-2/ssm"),
        ("organizations", "ListRoots", "organizations.us-east-1", "us-east-1/organizations"),
    ],
)
async def test_each_service_has_its_own_endpoint(monkeypatch, service, operation, host, scope):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    request = await request_for(service, operation, region="us-west-2")
    assert request.url == f"https://{host}.amazonaws.com"
    assert f"/{scope}/aws4_request" in request.headers["authorization"]


async def test_the_fips_setting_picks_the_fips_endpoint(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    assert (await request_for("sqs", "ListQueues")).url.host == "sqs-fips.us-east-1.amazonaws.com"


async def test_the_endpoint_comes_from_the_most_specific_place(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_CLOUDWATCH_LOGS", f"{server.url}/logs")
    await aws.call("sqs", "ListQueues")
    await aws.call("logs", "PutLogEvents")
    async with AwsClient(endpoint_url=f"{server.url}/given") as other:
        await other.call("logs", "PutLogEvents")
    assert [request.target for request in server.requests] == ["/", "/logs", "/given"]


async def test_a_request_is_addressed_as_its_service_expects(server, aws):
    await aws.call("sqs", "ListQueues")
    await aws.call("secretsmanager", "GetSecretValue")
    names = "x-amz-target", "content-type", "x-amzn-query-mode"
    assert [[request.headers.get(name) for name in names] for request in server.requests] == [
        ["AmazonSQS.ListQueues", "application/x-amz-json-1.0", "true"],
        ["secretsmanager.GetSecretValue", "application/x-amz-json-1.1", None],
    ]


@pytest.mark.parametrize(
    ("service", "operation", "code", "advice"),
    [
        ("sdb", "ListDomains", "UnsupportedService", "use aiobotocore or boto3"),
        ("sqz", "ListQueues", "UnsupportedService", "no service named 'sqz'"),
        ("sqs", "list_queues", "UnknownOperation", "'GetQueueUrl'"),
        ("logs", "StartLiveTail", "UnknownOperation", "no plain JSON operation"),
    ],
)
async def test_what_cannot_be_called_is_explained(server, aws, service, operation, code, advice):
    error = await failure_of(aws, service, operation)
    assert (error.code, error.retryable, server.requests) == (code, False, [])
    assert advice in str(error)


async def test_aws_max_attempts_sets_the_default(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    server.will(reply(b"", 503))
    await failure_of(aws)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("retries", "attempts"),
    [({"total_max_attempts": 1}, 1), ({"max_attempts": 1}, 2), ({"mode": "standard"}, 3)],
)
async def test_a_sessions_retries_come_before_the_variable(server, monkeypatch, retries, attempts):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    session = botocore.session.Session()
    session.set_default_client_config(Config(retries=retries))
    server.will(reply(b"", 503))
    async with AwsClient(session=session) as aws:
        await failure_of(aws)
    assert len(server.requests) == attempts


async def test_a_configured_endpoint_comes_before_the_fips_setting(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    await aws.call("sqs", "ListQueues")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        ("AWS_PROFILE", "absent", "absent"),
        ("AWS_MAX_ATTEMPTS", "many", "AWS_MAX_ATTEMPTS"),
        ("AWS_REGION", "not a region", "not a region"),
        ("AWS_ENDPOINT_URL", "user:private@127.0.0.1", "AWS_ENDPOINT_URL"),
        ("AWS_ENDPOINT_URL", "http://user:private@127.0.0.1:9", "AWS_ENDPOINT_URL"),
        ("AWS_CA_BUNDLE", "absent.pem", "AWS_CA_BUNDLE"),
        ("HTTPS_PROXY", "ftp://user:private@127.0.0.1:9", "HTTPS_PROXY"),
        ("HTTPS_PROXY", "http://user:private@127.0.0.1:port", "HTTPS_PROXY"),
    ],
)
async def test_a_bad_variable_is_named(serve, aws, monkeypatch, variable, value, named):
    monkeypatch.setenv("AWS_ENDPOINT_URL", (await serve("127.0.0.1")).url)
    monkeypatch.setenv(variable, value)
    error = await failure_of(aws)
    assert (error.code, error.retryable) == ("BadConfiguration", False)
    assert named in str(error) and "private" not in str(error)


@pytest.mark.parametrize("proxied", [False, True], ids=["direct", "proxied"])
@pytest.mark.parametrize(
    ("name", "trust"), [("127.0.0.1", False), ("other.test", True)], ids=["untrusted", "wrong host"]
)
async def test_a_bad_certificate_is_refused(serve, trusted, monkeypatch, name, trust, proxied):
    server, proxy = await serve(name), await serve()
    proxy.will(tunnel_to(server))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url if proxied else "")
    if not trust:
        monkeypatch.delenv("AWS_CA_BUNDLE")
    async with AwsClient(endpoint_url=server.url) as aws:
        error = await failure_of(aws)
    assert (error.code, error.retryable) == ("TlsError", False)
    assert "AWS_CA_BUNDLE" in str(error)
    assert (server.requests, proxy.accepted) == ([], proxied)
    await server.until_all_closed()


async def test_a_refused_connection_is_retryable_and_says_where():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        async with AwsClient(endpoint_url=f"http://{address}") as aws:
            error = await failure_of(aws.with_options(attempts=1))
    assert (error.code, error.status, error.retryable) == ("ConnectionError", None, True)
    assert address in str(error) and "refused" in str(error)


async def test_plain_http_goes_through_http_proxy(server, serve, aws, monkeypatch):
    proxy = await serve()
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
    await aws.call("sqs", "ListQueues")
    assert (proxy.requests[0].target, server.requests) == (f"{server.url}/", [])


async def test_no_proxy_exempts_a_host(server, serve, aws, monkeypatch):
    proxy = await serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "other.test,127.0.0.1")
    await aws.call("sqs", "ListQueues")
    assert (len(server.requests), proxy.accepted) == (1, 0)


async def test_a_proxys_password_goes_to_the_proxy_and_into_no_error(serve, once, monkeypatch):
    server, proxy = await serve("127.0.0.1"), await serve()
    proxy.will(reply(b"", 407))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:private@127.0.0.1:{proxy.port}")
    error = await failure_of(once)
    sent = proxy.requests[0].headers["proxy-authorization"].removeprefix("Basic ")
    assert base64.b64decode(sent) == b"user:private"
    assert "HTTPS_PROXY" in str(error) and "private" not in str(error)


class SlowSession(botocore.session.Session):
    def __init__(self):
        super().__init__()
        self.proceed = threading.Event()
        self.threads = []

    def create_client(self, *args, **kwargs):
        self.threads.append(threading.current_thread())
        self.proceed.wait(60)
        return super().create_client(*args, **kwargs)


async def test_callers_share_one_setup_and_can_abandon_it(mock_clock, server):
    session = SlowSession()
    async with AwsClient(session=session) as aws, trio.open_nursery() as nursery:
        async with trio.open_nursery() as impatient:
            impatient.start_soon(aws.call, "sqs", "ListQueues")
            impatient.cancel_scope.cancel()
        for _ in range(3):
            nursery.start_soon(aws.call, "sqs", "ListQueues")
        session.proceed.set()
    assert len(server.requests) == 3
    assert len(session.threads) == 1 and session.threads != [threading.current_thread()]


async def test_closing_during_the_setup_opens_nothing(server):
    async def call():
        with pytest.raises(LifecycleError):
            await aws.call("sqs", "ListQueues")

    session = SlowSession()
    aws = AwsClient(session=session)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await trio.testing.wait_all_tasks_blocked()
        await aws.aclose()
        session.proceed.set()
    assert server.accepted == 0
