"""A call that has left its work undone fails, and one that has finished counts as complete."""

import pytest
import trio

from tests.process.functions import leave_undone, quote
from trioruntime import App
from trioruntime._core.completion import was_cut_short
from trioruntime.process import ProcessPool
from trioruntime.process._worker import Worker
from trioruntime.sqs import Consumer, DeadLetter

ERRORS = {
    "by coroutine": "the function returned a coroutine, so ship() never ran",
    "by generator": "the function returned a generator, so the code of ship_each never ran",
    "by async generator": "the function returned an async generator",
    "by exception": "the handler returned an exception, ValueError",
    "by exit": "leave_undone raised SystemExit: 0",
}


async def dead_letters(local_aws, pool, handler, bodies):
    queue, dead = local_aws.create_queue("jobs"), local_aws.create_queue("dead")
    for body in bodies:
        queue.send(body)
    limit = DeadLetter("dead", max_receives=1)
    async with App(
        pool, Consumer("jobs", handler, dead_letter=limit, finish_polls=False)
    ).running():
        await queue.wait_for(acked=len(bodies))
    return {each.body for each in dead.messages()}


async def test_a_handler_that_leaves_its_work_undone_fails_its_message(local_aws, caplog, capfd):
    pool = ProcessPool(1)
    assert await dead_letters(local_aws, pool, pool.wrap(leave_undone), ERRORS) == set(ERRORS)
    assert [error for error in ERRORS.values() if error not in caplog.text] == []
    assert "never awaited" not in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_handler_that_does_not_await_a_wrapped_function_fails(local_aws, caplog):
    async def handle(body: str):
        in_worker(body)

    pool = ProcessPool(1)
    in_worker = pool.wrap(quote)
    assert await dead_letters(local_aws, pool, handle, ["job"]) == {"job"}
    assert "processes: quote() was called but never awaited" in caplog.text


async def test_run_returns_an_exception_as_a_value():
    async with ProcessPool(1).running() as pool:
        assert repr(await pool.run(leave_undone, "exception")) == "ValueError('no stock')"


async def test_a_call_that_finished_before_its_cancellation_is_complete(monkeypatch):
    async def call_and_cancel(*args):
        reply = await call(*args)
        scope.cancel()
        return reply

    call = Worker.call
    monkeypatch.setattr(Worker, "call", call_and_cancel)
    async with ProcessPool(1).running() as pool:
        with trio.CancelScope() as scope:
            seen = (await pool.run(abs, -1), was_cut_short())
    assert seen == (1, False)
