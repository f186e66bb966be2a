"""What holds for any input."""

import json
from datetime import UTC, datetime, timedelta, timezone
from unittest import mock

import trio
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.aws.servers import refusal, reply, then_hang_up
from trioruntime.aws import AwsError
from trioruntime.aws._services import LOCAL_SERVICES, Endpoint, Service
from trioruntime.aws._signing import AccessKeys, Signer
from trioruntime.aws._transport.parser import ReplyParser
from trioruntime.aws._wire_format import encode_params

words = st.text(st.characters(min_codepoint=0x21, max_codepoint=0x7E), min_size=1, max_size=40)
urls = st.builds(
    "{}://{}{}{}".format,
    st.sampled_from(["http", "https"]),
    st.sampled_from(["sqs.example.test", "Queue.Example.Test", "127.0.0.1", "[::1]"]),
    st.sampled_from(["", ":80", ":443", ":4566"]),
    st.sampled_from(["", "/", "/aws", "/a/b/", "/a//b", "/a%20b", "/~a:b@c"]),
)


@given(
    name=st.sampled_from(["sqs", "logs", "cloudwatch"]),
    region=st.sampled_from(["us-east-1", "cn-north-1", "eusc-de-east-1"]),
    url=urls,
    keys=st.builds(AccessKeys, words, words, st.none() | words),
    second=st.integers(0, 2**32),
    bodies=st.lists(st.binary(), min_size=1, max_size=3),
)
def test_signatures_equal_botocores(name, region, url, keys, second, bodies):
    metadata = LOCAL_SERVICES[name]
    service = Service(name=name, metadata=metadata, region=region, endpoint=Endpoint.parse(url))
    ours = Signer(service, "Operation", keys, second)
    credentials = Credentials(keys.access_key, keys.secret_key, keys.token)
    theirs = SigV4Auth(credentials, metadata.signing_name, region)
    headers = service.headers("Operation")
    del headers["host"]  # botocore works that one out from the URL.

    now = datetime.fromtimestamp(second, UTC)
    for body in bodies:
        request = AWSRequest("POST", url, headers, body)
        with mock.patch("botocore.auth.get_current_datetime", return_value=now):
            theirs.add_auth(request)
        assert dict(ours.sign(body))["authorization"] == request.headers["Authorization"]


zones = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))


@given(at=st.datetimes(timezones=st.none() | zones))
def test_any_datetime_becomes_a_number_and_its_text_stays_text(at):
    texts = {"Bare": at.isoformat(), "Nested": json.dumps([at.isoformat()])}
    seconds = at.replace(tzinfo=at.tzinfo or UTC).timestamp()
    assert json.loads(encode_params({"At": at})) == {"At": seconds}
    assert json.loads(encode_params(texts)) == texts


@given(body=st.binary(), size=st.integers(1, 50))
def test_a_reply_reads_the_same_however_it_is_split(body, size):
    parser, data = ReplyParser(), reply(body, headers={"X-Name": "value"})
    *early, whole = [parser.feed(data[at : at + size]) for at in range(0, len(data), size)]
    assert not any(early)
    assert (whole.status, whole.header(b"x-name"), whole.body) == (200, "value", body)
    assert parser.keep_alive


def test_a_second_reply_that_nobody_asked_for_ends_the_connection():
    parser = ReplyParser()
    assert parser.feed(reply(b"first") + reply(b"second")).body == b"first"
    assert not parser.keep_alive


SAMPLES = [
    reply({"Messages": [{"Body": "é"}]}),
    reply(b"[" * 5000),
    reply(b'{"a":' * 5000, 400),
    reply(b'{"a": "\xff", "b": 1e999}'),
    reply({"__type": ["x"], "message": {"y": 1}}, 400),
    refusal("RequestExpired", headers={"Date": "Fri, 31 Dec 9999 23:59:59 -2359"}),
    refusal("RequestTimeTooSkewed", headers={"Date": "Mon, 01 Jan 0100 00:00:00 GMT"}),
    refusal("ExpiredToken", 403, "a\nb", {"x-amzn-query-error": "é;Sender"}),
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nTrailer: x\r\n\r\n",
    b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: other\r\n\r\n",
]


@st.composite
def damaged_replies(draw):
    data = bytearray(draw(st.sampled_from(SAMPLES)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, min(len(data), 250)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


async def test_no_reply_brings_out_anything_but_an_aws_error(peer, once):
    async def outcome_of(data):
        peer.will(then_hang_up(data))
        try:
            return await once.call("sqs", "ListQueues")
        except AwsError as error:
            return error

    @settings(suppress_health_check=list(HealthCheck))
    @given(damaged_replies() | st.binary())
    def check(data):
        outcome = trio.from_thread.run(outcome_of, data)
        assert isinstance(outcome, dict) or (outcome.code and str(outcome).isprintable())

    await trio.to_thread.run_sync(check)
