import os

import pytest

from tests.process.functions import Job, forget_to_send, handle, handle_batch, quote
from tests.process.watching import is_running, pids_in, until
from trioruntime import App
from trioruntime.process import ProcessPool
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Router, Sns


def serving(pool, handler, kind=Consumer, **options):
    return App(pool, kind("jobs", handler, finish_polls=False, **options)).running()


@pytest.mark.slow
async def test_a_handler_that_holds_the_gil_past_the_visibility_runs_once(local_aws, tmp_path):
    queue, file = local_aws.create_queue("jobs", visibility_timeout=2), tmp_path / "pids"
    pool = ProcessPool(1)
    async with serving(pool, pool.wrap(handle)):
        queue.send(Job("hold", str(file), 3))
        await queue.wait_for(acked=1)
    assert (queue.statistics().received, len(pids_in(file))) == (1, 1)


async def test_a_timeout_kills_the_worker_which_is_replaced(local_aws, tmp_path):
    queue, file, seen = local_aws.create_queue("jobs"), tmp_path / "pids", []
    pool = ProcessPool(1, observers=[seen.append])
    async with serving(pool, pool.wrap(handle), handler_timeout=1):
        queue.send(Job("hold", str(file), 100))
        await until(lambda: any(each.stage == "restart" for each in seen))
        queue.send(Job("return", str(file)))
        await queue.wait_for(acked=1, hidden=1)
        killed, replacement = pids_in(file)
        assert not is_running(killed)
        assert is_running(replacement)
    assert [each.outcome for each in seen if each.stage == "invoke"] == ["cancelled", "success"]


async def test_a_segfault_fails_only_its_own_message(local_aws, caplog):
    queue, dead = local_aws.create_queue("jobs"), local_aws.create_queue("dead")
    pool = ProcessPool(2)
    for job in [Job("hold", seconds=1), Job("segfault"), *[Job("return")] * 5]:
        queue.send(job)
    async with serving(pool, pool.wrap(handle), dead_letter=DeadLetter("dead", max_receives=1)):
        await queue.wait_for(acked=7)
    [message] = dead.messages()
    assert "segfault" in message.body
    assert "was ended by signal 11" in caplog.text


async def test_a_router_decodes_for_a_worker_and_retry_sees_its_error(local_aws):
    def retry(message, error):
        delays.append(error.retry_after)
        return error.retry_after

    queue, delays = local_aws.create_queue("jobs"), []
    pool = ProcessPool(1)
    router = Router({"busy": pool.wrap(handle), "return": pool.wrap(handle)}, field="action")
    async with serving(pool, router, retry=retry):
        queue.send(Job("busy", seconds=77))
        queue.send(Job("return"))
        await queue.wait_for(acked=1)
        await until(lambda: delays)
    assert delays == [77]


def handle_notification(notification: Sns[Job]) -> None:
    handle(notification.message)


async def test_an_envelope_reaches_a_worker(local_aws, tmp_path):
    queue, file = local_aws.create_queue("jobs"), tmp_path / "pids"
    pool = ProcessPool(1)
    async with serving(pool, pool.wrap(handle_notification)):
        queue.send(Job("return", str(file)))
        await queue.wait_for(acked=1)
        assert pids_in(file) == [await pool.run(os.getpid)]


async def test_a_batch_goes_to_one_worker(local_aws, tmp_path):
    queue, file = local_aws.create_queue("jobs"), tmp_path / "pids"
    pool = ProcessPool(1)
    for _ in range(3):
        queue.send(Job("return", str(file)))
    async with serving(pool, pool.wrap(handle_batch), BatchConsumer, batch_size=3):
        await queue.wait_for(acked=3)
    assert len(pids_in(file)) == 3


async def test_a_workers_error_that_quotes_the_body_is_logged_without_it(local_aws, caplog):
    local_aws.create_queue("jobs").send("a very private body")
    pool = ProcessPool(1)
    async with serving(pool, pool.wrap(quote)):
        await until(lambda: "in quote" in caplog.text)
    assert "very private" not in caplog.text


async def test_a_send_that_a_worker_never_awaits_fails_its_message(local_aws):
    queue, dead = local_aws.create_queue("jobs"), local_aws.create_queue("dead")
    pool = ProcessPool(1)
    queue.send("a")
    options = {"dead_letter": DeadLetter("dead", max_receives=1)}
    async with serving(pool, pool.wrap(forget_to_send), **options):
        await queue.wait_for(acked=1)
        # The next call of the same worker does not inherit the failure.
        await pool.run(handle, Job("return"))
    assert len(dead.messages()) == 1
