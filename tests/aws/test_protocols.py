"""The query and REST protocols on the wire: signatures, retries, errors and S3's own rules."""

import base64
import io
import json
import subprocess
import sys
import threading
import time
import zlib
from datetime import UTC, datetime
from email.utils import formatdate
from unittest import mock

import botocore.session
import httpx
import pytest
import trio
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.aws.servers import failure_of, reply, silence, then_hang_up
from trioruntime import Backoff, ConfigError, LifecycleError
from trioruntime.aws import AwsClient, AwsError, _botocore_codec, _client
from trioruntime.aws._services import Endpoint
from trioruntime.aws._transport import by_host, common

OBJECT = {"Bucket": "bucket", "Key": "key"}
PUBLISH = {"TopicArn": "arn:aws:sns:us-east-1:1:topic", "Message": "a private message"}
PUBLISHED = reply(b"<R><PublishResult><MessageId>1</MessageId></PublishResult></R>")
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def loader():
    return botocore.session.Session().get_component("data_loader")


@pytest.fixture
def session(loader):
    """A session that does not have to load botocore's data again."""
    session = botocore.session.Session()
    session.register_component("data_loader", loader)
    session.set_credentials("ACCESS", "the-secret-key", "the-session-token")
    return session


@pytest.fixture
async def aws(session, monkeypatch):
    for name in "RETRY_BACKOFF", "THROTTLE_BACKOFF":
        monkeypatch.setattr(_client, name, Backoff(0.001))
    async with AwsClient(session=session, region="us-east-1") as aws:
        yield aws


def s3_error(code, status, extra="", headers=None):
    body = f"<Error><Code>{code}</Code><Message>No.</Message>{extra}</Error>"
    return reply(body.encode(), status, headers)


def sns_error(code, status=400, message="No."):
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return reply(
        f"<ErrorResponse>{error}<RequestId>r-1</RequestId></ErrorResponse>".encode(), status
    )


def crc32(body):
    return base64.b64encode(zlib.crc32(body).to_bytes(4, "big")).decode()


def signed_at(request):
    return datetime.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%S%z").astimezone(UTC)


def botocores_authorization(auth_class, service, request):
    """Sign again what the server received."""
    unsigned = ("authorization", "user-agent", "content-length")
    headers = {name: value for name, value in request.headers.items() if name not in unsigned}
    if "content-length" in request.headers["authorization"]:
        headers["content-length"] = request.headers["content-length"]
    url = f"http://{request.headers['host']}{request.target}"
    again = AWSRequest(request.method, url, headers, request.body)
    keys = Credentials("ACCESS", "the-secret-key", "the-session-token")
    with mock.patch("botocore.auth.get_current_datetime", return_value=signed_at(request)):
        auth_class(keys, service, "us-east-1").add_auth(again)
    return again.headers["Authorization"]


async def test_what_arrives_at_s3_has_botocores_signature(peer, aws):
    peer.will(reply(b""))
    body = bytes(range(256)) * 3000
    odd = {"Bucket": "bucket", "Key": "/a b//é+%2F?#~"}
    await aws.call("s3", "PutObject", **odd, Body=body, Metadata={"note": " two  spaces "})
    await aws.call("s3", "GetObject", **odd, VersionId="a+b/c =")
    await aws.call("s3", "DeleteObject", **odd)
    put, get, _ = peer.requests
    assert (put.target, put.body) == ("/bucket//a%20b//%C3%A9%2B%252F%3F%23~", body)
    assert put.headers["x-amz-checksum-crc32"] == crc32(body)
    assert put.headers.keys().isdisjoint({"expect", "x-amz-trailer", "content-encoding"})
    assert get.headers["x-amz-checksum-mode"] == "ENABLED"
    for request in peer.requests:
        assert request.headers["authorization"] == botocores_authorization(
            S3SigV4Auth, "s3", request
        )


async def test_other_services_have_botocores_signature_too(server, aws):
    server.will(PUBLISHED, reply(b"\x00\xff"))
    assert await aws.call("sns", "Publish", **PUBLISH) == {"MessageId": "1"}
    invoked = await aws.call("lambda", "Invoke", FunctionName="arn:a:b", Payload=b"{}")
    assert invoked == {"StatusCode": 200, "Payload": b"\x00\xff"}
    for service, request in zip(("sns", "lambda"), server.requests, strict=True):
        assert request.headers["authorization"] == botocores_authorization(
            SigV4Auth, service, request
        )


async def test_replies_without_a_body_leave_the_connection_usable(peer, aws):
    head = reply(b"", headers={"Content-Length": 2**40})
    missing = reply(b"", 404, {"Content-Length": 99})
    peer.will(head, missing, b"HTTP/1.1 204 No Content\r\n\r\n", reply(b"object"))
    assert (await aws.call("s3", "HeadObject", **OBJECT))["ContentLength"] == 2**40
    assert (await failure_of(aws, "s3", "HeadObject", **OBJECT)).code == "404"
    assert await aws.call("s3", "DeleteObject", **OBJECT) == {}
    assert (await aws.call("s3", "GetObject", **OBJECT))["Body"] == b"object"
    assert peer.accepted == 1


@pytest.mark.parametrize(
    "failure",
    [
        s3_error("SlowDown", 503),
        s3_error("RequestTimeout", 400),
        reply(b"", 500),
        reply(b"objecT", headers={"x-amz-checksum-crc32": crc32(b"object")}),
        then_hang_up(reply(b"obj", headers={"Content-Length": 6})),
        then_hang_up(b"HTTP/1.1 200 OK\r\n\r\nobj"),
    ],
    ids=["SlowDown", "RequestTimeout", "no body", "wrong CRC32", "cut short", "no length"],
)
async def test_a_failed_or_damaged_download_is_retried(server, aws, failure):
    server.will(failure, reply(b"object", headers={"x-amz-checksum-crc32": crc32(b"object")}))
    assert (await aws.call("s3", "GetObject", **OBJECT))["Body"] == b"object"
    assert len(server.requests) == 2


async def test_a_checksum_of_parts_is_not_taken_for_the_objects(server, once):
    server.will(reply(b"object", headers={"x-amz-checksum-crc32": "AAAAAA==-2"}))
    assert (await once.call("s3", "GetObject", **OBJECT))["Body"] == b"object"


@pytest.mark.parametrize("code", ["KMSThrottling", "Throttled", "ExpiredToken"])
async def test_a_publish_is_retried(server, aws, code):
    server.will(sns_error(code), PUBLISHED)
    assert await aws.call("sns", "Publish", **PUBLISH) == {"MessageId": "1"}


async def test_retries_share_an_idempotency_token(server, aws):
    server.will(reply(b"", 500), reply())
    await aws.call("scheduler", "CreateScheduleGroup", Name="nightly")
    first, second = server.requests
    assert b"ClientToken" in first.body
    assert first.body == second.body


async def test_each_json_call_gets_one_idempotency_token_unless_it_has_its_own(server, aws):
    server.will(reply(b"", 500), *[reply(b"{}")] * 4)
    await aws.call("ecs", "RunTask", taskDefinition="report")
    await aws.call("ecs", "RunTask", taskDefinition="report")
    await aws.call("ecs", "RunTask", taskDefinition="report", clientToken="mine")
    await aws.call("ecs", "ListTasks")
    first, retry, second, own, plain = (json.loads(each.body) for each in server.requests)
    assert first["clientToken"] == retry["clientToken"] != second["clientToken"]
    assert (own["clientToken"], plain) == ("mine", {})


async def test_an_error_inside_a_200_is_an_error(server, once):
    server.will(s3_error("InternalError", 200))
    error = await failure_of(once, "s3", "CopyObject", **OBJECT, CopySource="other/key")
    assert (error.code, error.retryable) == ("InternalError", True)


@pytest.mark.parametrize("operation", ["GetObject", "HeadObject"])
async def test_a_wrong_clock_is_corrected(server, aws, operation):
    date = {"Date": formatdate(time.time() + 3600, usegmt=True)}
    refusal = s3_error("RequestTimeTooSkewed", 403, headers=date)
    server.will(reply(b"", 403, date) if operation == "HeadObject" else refusal, reply(b""))
    await aws.call("s3", operation, **OBJECT)
    first, second = map(signed_at, server.requests)
    assert (second - first).total_seconds() > 3500


@pytest.mark.parametrize(
    "redirect",
    [
        s3_error("PermanentRedirect", 301, headers={"x-amz-bucket-region": "eu-west-1"}),
        reply(b"", 307, {"x-amz-bucket-region": "eu-west-1", "Location": "/elsewhere"}),
        s3_error("AuthorizationHeaderMalformed", 400, "<Region>eu-west-1</Region>"),
    ],
    ids=["301", "307", "400"],
)
async def test_a_buckets_region_is_followed_and_remembered(server, once, redirect):
    server.will(redirect, reply(b""))
    for bucket in "far", "far", "near":
        await once.call("s3", "GetObject", Bucket=bucket, Key="k")
    assert [(request.target, request.scope[2]) for request in server.requests] == [
        ("/far/k", "us-east-1"),
        ("/far/k", "eu-west-1"),
        ("/far/k", "eu-west-1"),
        ("/near/k", "us-east-1"),
    ]


@pytest.mark.parametrize(("regions", "sent"), [(["eu-west-1", "eu-west-2"], 2), (["a.test/"], 1)])
async def test_a_second_or_malformed_redirect_is_an_error(server, aws, regions, sent):
    server.will(*(reply(b"", 301, {"x-amz-bucket-region": region}) for region in regions))
    error = await failure_of(aws, "s3", "GetObject", **OBJECT)
    assert (type(error), error.status, len(server.requests)) == (AwsError, 301, sent)


async def test_a_redirect_changes_the_buckets_host(session, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # The transport below answers every request.
    hosts = []

    def answer(request):
        hosts.append(request.url.host)
        status = 301 if len(hosts) == 1 else 200
        return httpx.Response(status, headers={"x-amz-bucket-region": "eu-west-1"})

    transport = httpx.MockTransport(answer)
    async with AwsClient(session=session, region="us-west-2", transport=transport) as aws:
        await aws.call("s3", "HeadObject", **OBJECT)
    assert hosts == ["bucket.s3.us-west-2.amazonaws.com", "bucket.s3.eu-west-1.amazonaws.com"]


async def test_a_refusal_that_comes_during_an_upload_is_read(nursery, session):
    async def refuse_at_once(stream):
        await stream.receive_some()
        await stream.send_all(s3_error("AccessDenied", 403))

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, refuse_at_once, [listener])
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    async with AwsClient(session=session, endpoint_url=url) as aws:
        error = await failure_of(aws, "s3", "PutObject", **OBJECT, Body=bytes(20 * 2**20))
    assert error.code == "AccessDenied"
    assert "allow s3:PutObject" in str(error)


async def test_only_the_hosts_in_use_or_used_last_keep_their_transports(nursery, monkeypatch):
    monkeypatch.setattr(by_host, "MAX_HOSTS", 2)
    open_hosts = set()

    class Transport:
        def __init__(self, endpoint):
            self.host = endpoint.host
            open_hosts.add(self.host)

        async def send(self, request):
            await trio.sleep(float("inf") if self.host == "busy" else 0)

        def close(self):
            open_hosts.remove(self.host)

    async def make(endpoint):
        return Transport(endpoint)

    first = Endpoint.parse("https://busy")
    hosts = by_host.TransportsByHost(first, Transport(first), make)
    nursery.start_soon(hosts.send, common.Request("GET", "busy", "/", "", [], b""))
    for host in "abcd":
        await hosts.send(common.Request("GET", host, "/", "", [], b""))
    assert open_hosts == {"busy", "d"}
    hosts.close()
    assert not open_hosts


# From Python 3.14, the standard library refuses such a name inside botocore.
BAD_HEADER_NAME = "header's name" if sys.version_info < (3, 14) else "check the parameters"


@pytest.mark.parametrize(
    ("params", "advice"),
    [
        ({"Key": "a/../private"}, "'..' segment"),
        ({"Key": "./private"}, "'..' segment"),
        ({"Key": "private\ud800"}, "UnicodeEncodeError"),
        ({"Key": ""}, "Invalid length for parameter Key"),
        ({"Key": b"private"}, "Invalid type for parameter Key"),
        ({"Bucket": ".."}, "'..' segment"),
        ({"Bucket": "private/x"}, "Invalid bucket name"),
        ({"Bucket": "private--usw2-az1--x-s3"}, "directory bucket"),
        ({"Bucket": "arn:aws:s3:us-east-1:1:accesspoint/private"}, "ARN"),
        ({"Body": io.BytesIO(b"private")}, "Body must be bytes"),
        ({"Body": b"private", "ContentLength": 3}, "ContentLength"),
        ({"Boddy": b"private"}, 'Unknown parameter in input: "Boddy"'),
        ({"ContentType": "private\r\nx-other: 1"}, "printable ASCII"),
        ({"Metadata": {"a: private\r\nb": "c"}}, BAD_HEADER_NAME),
        ({"Metadata": {"a": "privaté"}}, "Non ascii"),
    ],
)
async def test_bad_parameters_are_explained_and_never_quoted(server, aws, params, advice):
    error = await failure_of(aws, "s3", "PutObject", **OBJECT | params)
    assert (error.code, error.retryable, server.requests) == ("BadParameters", False, [])
    assert advice in str(error)
    assert "privat" not in str(error)
    assert error.__context__ is None


async def test_an_error_repeats_neither_the_message_nor_the_keys(server, aws):
    server.will(sns_error("AuthorizationError", 403, "No a private message, the-session-token."))
    assert str(await failure_of(aws, "sns", "Publish", **PUBLISH)) == (
        "sns Publish failed with AuthorizationError (HTTP 403): No ***, ***; "
        "allow sns:Publish in the IAM policy of these credentials (request id r-1)"
    )


@pytest.mark.parametrize("status", [200, 300, 400, 502])
async def test_a_reply_that_is_not_the_services_is_never_quoted(server, once, status):
    doctype = b"<!DOCTYPE R [<!ENTITY e 'private'>]><R><PublishResult>&e;</PublishResult></R>"
    for body in b"private", b"<html>private</html>", b"<R><Error>private</Error></R>", doctype:
        server.will(reply(body, status))
        error = await failure_of(once, "sns", "Publish", **PUBLISH)
        assert error.code == ("BadReply" if status == 200 else str(status))
        assert "private" not in str(error)


async def test_a_refused_download_names_both_causes(server, aws):
    server.will(s3_error("AccessDenied", 403))
    text = str(await failure_of(aws, "s3", "GetObject", **OBJECT))
    assert "s3:GetObject" in text
    assert "s3:ListBucket" in text


async def test_an_event_stream_is_refused(server, aws):
    error = await failure_of(aws, "s3", "SelectObjectContent", **OBJECT)
    assert (error.code, server.requests) == ("UnknownOperation", [])
    assert "event stream" in str(error)


async def test_only_large_values_are_encoded_in_a_thread(server, aws, monkeypatch):
    in_thread = []
    write_request = _botocore_codec.write_request

    def record(*args):
        in_thread.append(threading.current_thread() is not threading.main_thread())
        return write_request(*args)

    monkeypatch.setattr(_botocore_codec, "write_request", record)
    server.will(PUBLISHED)
    for size in 100, 2**20:
        await aws.call("sns", "Publish", **PUBLISH | {"Message": "x" * size})
        await aws.call("s3", "PutObject", **OBJECT, Body=bytes(size))
    assert in_thread == [False, False, True, True]


async def test_a_call_has_its_deadline_and_closes_its_connection(server, aws):
    server.will(silence)
    await aws.prepare("s3")
    error = await failure_of(aws.with_options(timeout=0.2), "s3", "GetObject", **OBJECT)
    assert error.code == "Timeout"
    await server.until_all_closed()


async def test_max_reply_bytes_refuses_a_success_before_it_has_all_come(peer, aws):
    def unfinished(data):
        async def answer(request):
            await request.stream.send_all(data)
            await silence(request)

        return answer

    small = aws.with_options(max_reply_bytes=5)
    for start in reply(b"", headers={"Content-Length": 6}), CHUNKED + b"6\r\nsix...\r\n":
        peer.will(unfinished(start))
        error = await failure_of(small, "s3", "GetObject", **OBJECT)
        assert (error.code, error.retryable) == ("ReplyTooLarge", False)
    peer.will(reply(b"five."), CHUNKED + b"5\r\nfive.\r\n0\r\n\r\n", s3_error("NoSuchKey", 404))
    for _ in range(2):
        assert (await small.call("s3", "GetObject", **OBJECT))["Body"] == b"five."
    assert (await failure_of(small, "s3", "GetObject", **OBJECT)).code == "NoSuchKey"


async def test_max_reply_bytes_may_be_above_the_default(peer, aws, monkeypatch):
    monkeypatch.setattr(common, "MAX_REPLY_BYTES", 100_000)
    peer.will(reply(bytes(200_000)))
    assert (await failure_of(aws, "s3", "GetObject", **OBJECT)).code == "ReplyTooLarge"
    got = await aws.with_options(max_reply_bytes=200_000).call("s3", "GetObject", **OBJECT)
    assert got["Body"] == bytes(200_000)


@pytest.mark.parametrize("limit", [-1, 1.5, "1"])
def test_max_reply_bytes_is_checked(limit):
    with pytest.raises(ConfigError, match="max_reply_bytes"):
        AwsClient().with_options(max_reply_bytes=limit)


async def test_prepare_fetches_credentials_and_sends_nothing(server, monkeypatch):
    async with AwsClient() as aws:
        await aws.prepare("sns")
    with pytest.raises(LifecycleError):
        await aws.prepare("sns")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    async with AwsClient() as aws:
        with pytest.raises(AwsError, match="sns setup failed") as caught:
            await aws.prepare("sns")
    assert caught.value.matches("NoCredentials", "CredentialsError")
    assert server.accepted == 0


def test_a_json_service_loads_none_of_the_code_for_other_protocols():
    program = (
        "import sys, trio, trioruntime.aws as aws; trio.run(aws.AwsClient().prepare, 'sqs'); "
        "print([name for name in sys.modules if name.endswith(('_botocore_requests', 'by_host'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
