"""`stop_when_idle`, which ends the App once the queues are empty and nothing is held."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.sqs.helpers import Handler, counts, fill
from trioruntime import App, ConfigError, State
from trioruntime.local import Fault, LocalAws
from trioruntime.sqs import Consumer


async def test_a_job_that_finds_nothing_stops(queue, autojump_clock):
    await Consumer("orders", Handler(), stop_when_idle=30).serve()
    assert 30 <= trio.current_time() <= 35


async def test_a_running_handler_is_not_idle(queue, autojump_clock):
    fill(queue, "a:100")
    await App(Consumer("orders", Handler(), stop_when_idle=10)).serve()
    assert counts(queue) == (0, 0, 1)
    assert 110 <= trio.current_time() <= 120


async def test_a_handler_that_has_acknowledged_is_not_idle_either(queue, autojump_clock):
    async def handle(message):
        message.ack()
        await trio.sleep(100)

    fill(queue, "a")
    await App(Consumer("orders", handle, stop_when_idle=10)).serve()
    assert trio.current_time() >= 110


async def test_every_such_consumer_must_be_idle_also_in_a_nested_app(
    local_aws, queue, autojump_clock
):
    async def pass_on(body: str):
        await trio.sleep(50)
        fill(second, "b:50")

    second, handler = local_aws.create_queue("second"), Handler()
    local_aws.create_queue("other")
    fill(queue, "a")
    inner = App(Consumer("second", handler, stop_when_idle=5), name="inner")
    await App(
        Consumer("orders", pass_on, stop_when_idle=5), inner, Consumer("other", handler)
    ).serve()
    assert handler.finished == ["b:50"]


async def test_failed_polls_are_not_idle(local_aws, queue, autojump_clock):
    async with Consumer("orders", Handler(), stop_when_idle=10).running() as consumer:
        local_aws.inject("ReceiveMessage", Fault.refuse(), times=None)
        await trio.sleep(300)
        assert consumer.state is State.RUNNING
        local_aws.clear_faults()
        await trio.sleep(9)
        assert consumer.state is State.RUNNING
        await trio.sleep(20)
        assert consumer.state is State.STOPPED


async def test_a_pause_is_not_idle(local_aws, queue, autojump_clock):
    local_aws.create_queue("other")
    paused = Consumer("orders", Handler(), stop_when_idle=10)
    async with App(paused, Consumer("other", Handler(), stop_when_idle=100)).running() as app:
        await trio.sleep(50)
        paused.pause()
        await trio.sleep(300)
        paused.resume()
        await trio.sleep(9)
        assert app.state is State.RUNNING
        await trio.sleep(15)
        assert app.state is State.STOPPED


@pytest.mark.parametrize("options", [{"stop_when_idle": 0}, {"stop_when_idle": 5, "wait_time": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match="stop_when_idle"):
        Consumer("orders", Handler(), **options)


JOB = """
from trioruntime import App
from trioruntime.sqs import Consumer

def show(body: str):
    print(body)

app = App(Consumer("orders", show, stop_when_idle=1, wait_time=1))
"""


@pytest.mark.slow
async def test_a_real_process_handles_the_queue_and_exits_with_0(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    local = LocalAws()
    fill(local.create_queue("orders"), "a", "b")
    async with local.serving() as url:
        command = [Path(sys.executable).with_name("trioruntime"), "run", "job:app"]
        environment = {**os.environ, "AWS_ENDPOINT_URL": url}
        job = await trio.run_process(
            command, cwd=tmp_path, env=environment, capture_stdout=True, stderr=subprocess.DEVNULL
        )
    assert (job.returncode, sorted(job.stdout.decode().replace("\n", ""))) == (0, ["a", "b"])
