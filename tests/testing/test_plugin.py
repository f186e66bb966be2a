import subprocess
import sys

import pytest
import trio

from trioruntime import StartError
from trioruntime.local import WaitTimeout
from trioruntime.sqs import Consumer, Verdict
from trioruntime.testing import message

SAMPLE = """
from dataclasses import dataclass
from trioruntime import App
from trioruntime.sqs import Consumer

@dataclass
class Order:
    id: int
    sku: str

async def ship(order: Order) -> None: ...

def create_app():
    return App(Consumer("orders", ship, concurrency=50))

async def test_ships(local_aws, start, autojump_clock):
    queue = local_aws.create_queue("orders")
    await start(create_app())
    queue.send('{"id": 1, "sku": "A"}')
    await queue.wait_for(acked=1)
"""
MISBEHAVING = """
import contextlib, pytest, trio
from trioruntime import Job, Resource

async def test_leaks(local_aws, start):
    async def careless():
        trio.lowlevel.spawn_system_task(trio.sleep_forever, name="forgotten")
    await start(Job(careless))
    await trio.testing.wait_all_tasks_blocked()

@pytest.mark.trio
async def test_leaks_without_start(local_aws):
    trio.lowlevel.spawn_system_task(trio.sleep_forever)

async def test_fails_to_close(start):
    @contextlib.contextmanager
    def broken():
        yield
        raise OSError("disk full")
    await start(Resource(broken))
"""


@pytest.mark.slow
def test_the_sample_passes_unconfigured_and_leaks_and_bad_closes_fail(pytester):
    pytester.makepyfile(test_sample=SAMPLE, test_bad=MISBEHAVING)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["*leaked tasks*", "*Task 'forgotten'*", "*disk full*"])


def test_without_the_extra_it_is_light_and_harmless(pytester):
    pytester.makepyfile(
        no_extra="import sys; sys.modules['pytest_trio'] = None",
        test_plain="""
        import sys
        def test_is_light():
            assert not {"botocore", "httpx", "msgspec"} & set(sys.modules)
        def test_needs_it(start): ...
        """,
    )
    plugins = ["-p", "no_extra", "-p", "trioruntime.testing._plugin"]
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *plugins]
    output = subprocess.run(command, cwd=pytester.path, capture_output=True, text=True).stdout
    assert "1 passed, 1 error" in output
    assert "start needs trioruntime's 'testing' extra" in output


def test_other_clients_are_pointed_at_nothing(monkeypatch, request):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL_SQS", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_PROFILE", "production")
    request.getfixturevalue("local_aws")
    assert boto3.Session().client("sqs").meta.endpoint_url == "http://127.0.0.1:9"


async def test_ten_minutes_with_heartbeats_and_a_retry_are_virtual(
    local_aws, start, observations, autojump_clock
):
    async def handler(message):
        await trio.sleep(600)
        assert message.receive_count == 2

    queue = local_aws.create_queue("orders")
    queue.send("a")
    await start(Consumer("orders", handler, retry=60))
    await queue.wait_for(acked=1, received=2)
    assert trio.current_time() == pytest.approx(1260, abs=1)
    assert observations.total("heartbeat", component="orders") > 50


async def test_a_wait_fails_with_the_handlers_error(local_aws, start, autojump_clock):
    async def handler(message):
        raise KeyError("sku")

    with pytest.raises(StartError, match="does not exist"):
        await start(Consumer("orders", handler))
    queue = local_aws.create_queue("orders")
    queue.send("a")
    await start(Consumer("orders", handler))
    with pytest.raises(WaitTimeout, match="KeyError: 'sku'") as raised:
        await queue.wait_for(acked=1)
    assert isinstance(raised.value.__cause__, KeyError)


def test_a_made_message_keeps_its_first_verdict():
    made = message({"id": 1}, attributes={"shop": "eu"}, receive_count=3)
    assert (made.body, made.raw, made.attributes) == ({"id": 1}, '{"id":1}', {"shop": "eu"})
    assert (made.receive_count, made.verdict) == (3, None)
    made.retry(5)
    made.ack()
    assert made.verdict == Verdict(action="retry", delay=5)
