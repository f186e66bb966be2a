"""Calls, retries and errors. These go to a stand-in in memory, on virtual time."""

import json
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import botocore.session
import httpx
import msgspec
import pytest
import trio

from tests.aws.servers import failure_of
from trioruntime import ConfigError, LifecycleError
from trioruntime.aws import AwsClient
from trioruntime.aws._environment import metadata_of
from trioruntime.aws._errors import is_throttle
from trioruntime.aws._override import EndpointOverride
from trioruntime.aws._services import LOCAL_SERVICES


class Scripted(httpx.AsyncBaseTransport):
    """Gives its `answers` in order, and then repeats the last one."""

    def __init__(self):
        self.answers = [httpx.Response(200)]
        self.requests = []
        self.times = []
        self.closed = False

    def will(self, *answers):
        self.answers = list(answers)

    async def handle_async_request(self, request):
        self.requests.append(request)
        self.times.append(trio.current_time())
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        return await answer(request) if callable(answer) else answer

    async def aclose(self):
        self.closed = True


def refused(code, status=400, message="No.", headers=None):
    body = {"__type": f"com.amazonaws.sqs#{code}", "message": message}
    return httpx.Response(status, json=body, headers=headers)


def stand_in(transport=None, url="http://127.0.0.1:9"):
    return EndpointOverride(region="eu-north-1", endpoint_url=url, transport=transport).installed()


@pytest.fixture
def wire():
    return Scripted()


@pytest.fixture
async def aws(wire):
    with stand_in(wire):
        client = AwsClient()
    async with client:
        yield client


class Entry(msgspec.Struct, rename="pascal", omit_defaults=True):
    id: str
    at: datetime | None = None


class Entries(msgspec.Struct, rename="pascal"):
    entries: list[Entry] = []


async def test_bytes_go_as_base64_and_datetimes_as_epoch_seconds(aws, wire):
    aware = datetime(1970, 1, 1, 1, 0, 1, 500_000, tzinfo=timezone(timedelta(hours=1)))
    naive = datetime(1970, 1, 2)
    await aws.call(
        "sqs", "Any", Blob=b"\xff", Text="12:30:00", List=({"At": aware}, Entry("a", naive))
    )
    assert json.loads(wire.requests[0].content) == {
        "Blob": "/w==",
        "Text": "12:30:00",
        "List": [{"At": 1.5}, {"Id": "a", "At": 86_400}],
    }


async def test_a_parameter_may_share_a_name_with_an_argument(aws, wire):
    await aws.call("logs", "Any", service="s", operation="o")
    assert json.loads(wire.requests[0].content) == {"service": "s", "operation": "o"}


@pytest.mark.parametrize("value", [object(), "private \ud800"])
async def test_parameters_that_cannot_be_json_are_refused_locally(aws, wire, value):
    error = await failure_of(aws, MessageBody=value)
    assert (error.code, error.retryable, wire.requests) == ("BadParameters", False, [])
    assert "private" not in str(error)


async def test_call_as_decodes_into_the_type(aws, wire):
    wire.will(httpx.Response(200, json={"Entries": [{"Id": "a", "New": 1}]}), httpx.Response(200))
    assert await aws.call_as(Entries, "sqs", "Any") == Entries([Entry("a")])
    assert await aws.call_as(Entries, "sqs", "Any") == Entries([])


async def test_a_reply_of_another_shape_is_retried(autojump_clock, aws, wire):
    wire.will(httpx.Response(200, json={"Entries": "none"}), httpx.Response(200, json={}))
    assert await aws.call_as(Entries, "sqs", "Any") == Entries([])
    assert len(wire.requests) == 2


async def test_an_error_goes_by_both_of_its_names(aws, wire):
    legacy = "AWS.SimpleQueueService.NonExistentQueue"
    wire.will(refused("QueueDoesNotExist", headers={"x-amzn-query-error": f"{legacy};Sender"}))
    error = await failure_of(aws, "sqs", "GetQueueUrl")
    assert (error.code, error.legacy_code, error.status) == ("QueueDoesNotExist", legacy, 400)
    assert error.matches(legacy) and error.matches("Other", "QueueDoesNotExist")
    assert not error.matches("Other")
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
    assert str(error) == (
        "sqs GetQueueUrl failed with QueueDoesNotExist (HTTP 400): No; "
        "check the queue's name, its account, and that its region is eu-north-1"
    )


@pytest.mark.parametrize(
    ("service", "operation", "action"),
    [
        ("sqs", "DeleteMessageBatch", "sqs:DeleteMessage"),
        ("logs", "PutLogEvents", "logs:PutLogEvents"),
        ("cloudwatch", "PutMetricData", "cloudwatch:PutMetricData"),
    ],
)
async def test_a_missing_permission_names_the_iam_action(aws, wire, service, operation, action):
    wire.will(refused("AccessDeniedException", 403))
    assert f"allow {action} in" in str(await failure_of(aws, service, operation))


async def test_an_error_is_one_line_and_repeats_no_value_that_was_sent(aws, wire):
    wire.will(refused("InvalidParameterValue", message="'a private body'\n\x1b for all-orders"))
    error = await failure_of(aws, QueueName="all-orders", Entries=[{"Body": "a private body"}])
    assert str(error).endswith(": '***' for all-orders")


@pytest.mark.parametrize(
    ("code", "status", "attempts"),
    [
        ("RequestThrottled", 403, 5),
        ("KmsThrottled", 400, 5),
        ("Anything", 429, 5),
        ("InternalError", 500, 5),
        ("ServiceUnavailableException", 503, 5),
        ("NotImplemented", 501, 1),
        ("InvalidSecurity", 403, 1),
        ("ReceiptHandleIsInvalid", 404, 1),
        ("Moved", 301, 1),
    ],
)
async def test_only_what_may_pass_is_retried(autojump_clock, aws, wire, code, status, attempts):
    wire.will(refused(code, status))
    error = await failure_of(aws)
    assert (error.code, error.retryable, len(wire.requests)) == (code, attempts > 1, attempts)
    assert "IAM" not in str(error)


def test_a_throttle_is_known_by_either_name():
    assert is_throttle("KmsThrottled") and is_throttle("KMS.ThrottlingException")
    assert not is_throttle("AccessDenied")


@pytest.mark.parametrize(("code", "first"), [("InternalError", 0.1), ("Throttling", 0.5)])
async def test_the_waits_double_with_jitter(autojump_clock, aws, wire, code, first):
    wire.will(refused(code, 500))
    await failure_of(aws)
    shares = [(wire.times[n + 1] - wire.times[n]) / (first * 2**n) for n in range(4)]
    assert all(0.499 < share < 1.001 for share in shares)
    assert len({round(share, 6) for share in shares}) > 1


async def test_a_wait_that_would_pass_the_deadline_is_skipped(autojump_clock, aws, wire):
    wire.will(refused("Throttling"))
    assert (await failure_of(aws.with_options(timeout=0.2))).code == "Throttling"
    assert trio.current_time() == 0


async def test_the_deadline_covers_all_attempts_and_recalls_the_last_failure(
    autojump_clock, aws, wire
):
    wire.will(refused("InternalError", 500), lambda request: trio.sleep_forever())
    error = await failure_of(aws)
    assert (error.code, trio.current_time()) == ("Timeout", 20)
    assert "InternalError" in str(error)


async def test_cancellation_interrupts_a_backoff(autojump_clock, aws, wire):
    wire.will(refused("Throttling"))
    with trio.move_on_after(0.1) as scope:
        await aws.call("sqs", "ListQueues")
    assert scope.cancelled_caught and len(wire.requests) == 1


def server_with_clock(offset):
    async def answer(request):
        now = datetime.now(UTC) + offset
        signed_at = datetime.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%S%z")
        if abs(now - signed_at) < timedelta(minutes=5):
            return httpx.Response(200)
        return refused("InvalidSignatureException", headers={"Date": format_datetime(now, True)})

    return answer


@pytest.mark.parametrize("minutes", [20, -20])
async def test_a_wrong_clock_is_corrected_for_every_call_in_flight(
    autojump_clock, aws, wire, minutes
):
    wire.will(server_with_clock(timedelta(minutes=minutes)))
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(aws.call, "sqs", "ListQueues")
    assert len(wire.requests) == 6


async def test_a_single_attempt_names_the_skew_and_still_learns_it(once, wire):
    for minutes in 20, 0:  # The second time, the machine's clock has been put right.
        wire.will(server_with_clock(timedelta(minutes=minutes)))
        error = await failure_of(once)
        assert error.retryable and "skew" in str(error)
        assert await once.call("sqs", "ListQueues") == {}


@pytest.mark.parametrize("date", [None, "soon", "Mon, 01 Jan 1 00:00:00 +9999"])
async def test_a_bad_signature_without_skew_is_final(aws, wire, date):
    date = date or format_datetime(datetime.now(UTC), True)
    wire.will(refused("InvalidSignatureException", headers={"Date": date}))
    assert "AWS_SECRET_ACCESS_KEY" in str(await failure_of(aws))
    assert len(wire.requests) == 1


async def test_a_view_keeps_the_options_that_it_does_not_change(autojump_clock, aws, wire):
    wire.will(refused("InternalError", 500))
    await failure_of(aws.with_options(attempts=2).with_options(timeout=60))
    assert len(wire.requests) == 2


async def test_a_view_closes_with_its_parent_but_not_the_other_way(aws):
    first, second = aws.with_options(), aws.with_options()
    await first.aclose()
    assert (first.closed, second.closed, aws.closed) == (True, False, False)
    assert await second.call("sqs", "ListQueues") == {}
    await aws.aclose()
    assert second.closed


async def test_a_closed_client_refuses_use_and_leaves_its_transport_open(wire):
    aws = AwsClient(transport=wire)
    assert await aws.call("sqs", "ListQueues") == {}
    await aws.aclose()
    await aws.aclose()
    with pytest.raises(LifecycleError):
        await aws.call("sqs", "ListQueues")
    with pytest.raises(LifecycleError):
        await aws.__aenter__()
    assert aws.closed and not wire.closed


@pytest.mark.parametrize(
    "options",
    [
        {"region": "US East"},
        {"region": 1},
        {"endpoint_url": "127.0.0.1:9"},
        {"endpoint_url": "ftp://127.0.0.1"},
        {"endpoint_url": "http://127.0.0.1:99999"},
        {"endpoint_url": "http://127.0.0.1/?a=b"},
        {"endpoint_url": "http://user:private@127.0.0.1"},
        {"endpoint_url": 9},
        {"session": "default"},
        {"transport": object()},
    ],
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))) as caught:
        AwsClient(**options)
    assert "private" not in str(caught.value)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"attempts": 0}, {"attempts": 1.5}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        AwsClient().with_options(**options)


async def test_a_stand_in_gets_dummy_keys_and_none_of_the_users_settings(server, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "missing")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    monkeypatch.delattr(trio.lowlevel, "start_thread_soon")
    async with AwsClient(region="us-west-2", endpoint_url="http://127.0.0.1:9") as aws:
        with stand_in(url=server.url):
            await aws.call("sqs", "ListQueues")
        await aws.call("logs", "PutLogEvents")
    assert [(r.access_key, r.scope[2]) for r in server.requests] == [("local", "eu-north-1")] * 2


async def test_a_clients_own_transport_wins_over_the_stand_ins(wire):
    with stand_in(Scripted()):
        await AwsClient(transport=wire).call("sqs", "ListQueues")
    assert len(wire.requests) == 1


async def test_a_client_in_use_is_not_captured_by_a_later_stand_in(server, wire):
    async with AwsClient() as aws:
        await aws.call("sqs", "ListQueues")
        with stand_in(wire):
            await aws.call("logs", "PutLogEvents")
    assert (len(server.requests), wire.requests) == (2, [])


async def test_a_stand_in_refuses_what_it_cannot_serve(aws):
    assert (await failure_of(aws, "ssm", "GetParameter")).code == "UnsupportedService"
    assert (await failure_of(aws, "sqs", "List\r\nQueues")).code == "UnknownOperation"


@pytest.mark.parametrize("name", LOCAL_SERVICES)
def test_the_stand_ins_dialects_equal_botocores_models(name):
    assert LOCAL_SERVICES[name] == metadata_of(botocore.session.Session().get_service_model(name))


def test_making_a_client_does_not_import_botocore():
    program = "import sys, trioruntime.aws as a; a.AwsClient(); print('botocore' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
