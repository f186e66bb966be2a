import contextvars
import gc
import threading

import pytest
import sniffio
import trio
from trio.testing import wait_all_tasks_blocked, wait_all_threads_completed

from tests.sqs.helpers import counts, fill, succeed
from trioruntime._core.completion import was_cut_short
from trioruntime.sqs import Consumer
from trioruntime.sqs._consumer.threads import HandlerThreads

# A thread that waits this long has been held up, and fails its test.
PATIENCE = 30


async def test_every_handler_of_a_receive_can_block_at_once(queue):
    barrier = threading.Barrier(30, timeout=PATIENCE)
    fill(queue, *map(str, range(30)))
    options = {"concurrency": 30, "finish_polls": False}
    async with Consumer("orders", lambda message: barrier.wait(), **options).running():
        await queue.wait_for(received=30, acked=30)


@pytest.mark.parametrize("position", [0, 4, 9])
async def test_a_slow_handler_delays_neither_the_calls_nor_the_results_around_it(queue, position):
    go = threading.Event()

    def handler(body: str):
        if body == str(position):
            go.wait()

    fill(queue, *map(str, range(10)))
    async with Consumer("orders", handler, finish_polls=False).running():
        try:
            await queue.wait_for(acked=9, timeout=PATIENCE)
            assert counts(queue) == (0, 1, 9)
        finally:
            go.set()
    assert counts(queue) == (0, 0, 10)


async def test_each_def_handler_has_a_context_of_its_own(queue):
    variable, seen = contextvars.ContextVar("variable", default="clean"), []

    def handler(body: str):
        seen.append(variable.get())
        variable.set(body)

    variable.set("from the program")
    fill(queue, *map(str, range(30)))
    async with Consumer("orders", handler, finish_polls=False).running():
        await queue.wait_for(acked=30)
    assert seen == ["from the program"] * 30


async def test_a_def_handler_can_call_into_trio_and_is_not_taken_for_async_code(queue):
    seen = []

    async def double(text):
        await trio.lowlevel.checkpoint()
        return text * 2

    def handler(body: str):
        seen.append(trio.from_thread.run(double, body))
        seen.append(trio.from_thread.run_sync(sniffio.current_async_library))
        with pytest.raises(sniffio.AsyncLibraryNotFoundError):
            sniffio.current_async_library()

    fill(queue, "a")
    async with Consumer("orders", handler, finish_polls=False).running():
        await queue.wait_for(received=1, acked=1)
    assert seen == ["aa", "trio"]


async def test_a_timeout_reaches_only_the_handler_that_ran_out_of_time(queue, mock_clock):
    started, go, cancelled = trio.Event(), threading.Event(), []

    def handler(body: str):
        if body == "slow":
            trio.from_thread.run_sync(started.set)
            go.wait(PATIENCE)
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            cancelled.append(body)
            raise

    fill(queue, "slow", "a", "b")
    options = {"concurrency": 1, "prefetch": 2, "handler_timeout": 1, "finish_polls": False}
    async with Consumer("orders", handler, **options).running():
        await started.wait()
        mock_clock.jump(2)
        await wait_all_tasks_blocked()
        mock_clock.rate = 1
        go.set()
        await queue.wait_for(acked=2, timeout=PATIENCE)
    assert cancelled == ["slow"]


async def test_a_call_that_is_cancelled_before_a_thread_takes_it_never_runs(monkeypatch):
    threads, workers, ran = HandlerThreads(None), [], []
    with monkeypatch.context() as patch:
        patch.setattr(trio.lowlevel, "start_thread_soon", lambda fn, deliver: workers.append(fn))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(threads.run, ran.append, "a")
            await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
    [work] = workers
    late = threading.Thread(target=work)
    late.start()
    late.join()
    assert ran == []


async def test_a_call_fails_if_no_thread_can_start_and_the_next_one_runs(monkeypatch):
    def refuse(fn, deliver):
        raise RuntimeError("can't start new thread")

    threads, ran = HandlerThreads(None), []
    with monkeypatch.context() as patch:
        patch.setattr(trio.lowlevel, "start_thread_soon", refuse)
        with pytest.raises(RuntimeError, match="can't start new thread"):
            await threads.run(ran.append, "a")
    await threads.run(ran.append, "b")
    assert ran == ["b"]


async def test_a_call_gives_its_handlers_result_and_awaits_an_awaitable_one():
    async def double(number):
        await trio.lowlevel.checkpoint()
        return number * 2

    threads = HandlerThreads(None)
    assert await threads.run(abs, -2) == 2
    assert await threads.run(lambda number: double(number), 2) == 4


@pytest.mark.parametrize("checks", [False, True])
async def test_a_cancelled_thread_has_completed_unless_it_met_the_cancellation(checks):
    def handler(scope):
        trio.from_thread.run_sync(scope.cancel)
        if checks:
            with pytest.raises(trio.Cancelled):
                trio.from_thread.check_cancelled()

    with trio.CancelScope() as scope:
        await HandlerThreads(None).run(handler, scope)
        cut_short = was_cut_short()
    assert cut_short == checks


async def test_trios_testing_tools_count_a_running_handler():
    go = threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(HandlerThreads(None).run, go.wait, PATIENCE)
        await wait_all_tasks_blocked()
        assert trio.testing.active_thread_count() == 1
        go.set()
        await wait_all_threads_completed()
        assert trio.testing.active_thread_count() == 0


@pytest.mark.parametrize(
    ("before", "concurrency", "during"),
    [(700, 10, 700), (700, 1000, 40_000), (700, 5000, 100_000), (0, 1000, 0), (10**6, 1000, 10**6)],
)
async def test_a_high_concurrency_raises_the_gc_threshold_until_the_stop(
    queue, before, concurrency, during, autojump_clock
):
    original = gc.get_threshold()
    gc.set_threshold(before)
    try:
        async with Consumer("orders", succeed, concurrency=concurrency).running():
            await wait_all_tasks_blocked()
            assert gc.get_threshold() == (during, *original[1:])
        assert gc.get_threshold() == (before, *original[1:])
    finally:
        gc.set_threshold(*original)
