"""The processes that a function in a worker starts."""

import os
import signal
import subprocess
import sys

import pytest
import trio

from tests.process import children
from tests.process.test_programs import PATH
from tests.process.watching import is_running, pids_in, until
from trioruntime.process import ProcessPool, WorkerError

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="the search reads /proc")


@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_a_function_can_open_and_terminate_a_multiprocessing_pool(method):
    async with ProcessPool(1).running() as pool:
        with trio.fail_after(60):
            assert await pool.run(children.map_in_a_pool, method) == [1, 2]


async def test_sigterm_ends_a_forked_child_even_straight_after_the_fork():
    async with ProcessPool(1).running() as pool:
        for _ in range(20):
            assert await pool.run(children.fork_and_signal, signal.SIGTERM) == -signal.SIGTERM
        pid = await pool.run(os.getpid)
        await pool.run(os.kill, pid, signal.SIGTERM)
        assert await pool.run(os.getpid) == pid


async def test_a_forked_child_that_leaves_the_function_exits_and_sends_no_reply():
    async with ProcessPool(1).running() as pool:
        for status in (0, 3):
            assert await pool.run(children.fork_and_leave, status) == status


@needs_proc
@pytest.mark.parametrize("how", ["session", "group", "orphan", "session and no environment"])
async def test_a_cancellation_kills_a_program_that_left_the_group_and_no_other(how, tmp_path):
    file, other = tmp_path / "cancelled", tmp_path / "other"
    async with ProcessPool(2).running() as pool, trio.open_nursery() as nursery:
        nursery.start_soon(pool.run, children.start_program, how, other, "wait")
        async with trio.open_nursery() as calls:
            calls.start_soon(pool.run, children.start_program, how, file, "wait")
            await until(lambda: pids_in(file) and pids_in(other))
            calls.cancel_scope.cancel()
        await until(lambda: not is_running(*pids_in(file)))
        assert is_running(*pids_in(other))
        nursery.cancel_scope.cancel()


@needs_proc
@pytest.mark.parametrize("how", ["fork", "session", "group", "orphan"])
async def test_a_workers_death_fails_its_call_at_once_and_kills_its_programs(how, tmp_path):
    file = tmp_path / "pids"
    async with ProcessPool(1).running() as pool:
        with trio.fail_after(30), pytest.raises(WorkerError, match="was ended by signal 9"):
            await pool.run(children.start_program, how, file, "die")
        await until(lambda: not is_running(*pids_in(file)))


SCRIPT = """
import trio
from tests.process.children import start_program
from trioruntime.process import ProcessPool

async def main():
    async with ProcessPool(1).running() as pool:
        await pool.run(start_program, "session", "pids", "wait")

trio.run(main)
"""


@needs_proc
async def test_killing_the_parent_kills_a_program_in_another_session(tmp_path):
    process = await trio.lowlevel.open_process(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env={**os.environ, "PYTHONPATH": PATH}
    )
    try:
        await until(lambda: pids_in(tmp_path / "pids"))
    finally:
        process.kill()
        await process.wait()
    await until(lambda: not is_running(*pids_in(tmp_path / "pids")))


IN_A_DAEMON_THREAD = """
import sys, threading, time, trio
from trioruntime.process import ProcessPool

async def main():
    async with ProcessPool(1).running() as pool, trio.open_nursery() as nursery:
        nursery.start_soon(pool.run, time.sleep, int(sys.argv[1]))
        await trio.sleep(0.2)
        started.set()
        await trio.sleep_forever()

started = threading.Event()
threading.Thread(target=trio.run, args=(main,), daemon=True).start()
started.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("seconds_of_work", ["0", "600"])
def test_a_pool_in_a_daemon_thread_lets_the_interpreter_exit(seconds_of_work):
    command = [sys.executable, "-c", IN_A_DAEMON_THREAD, seconds_of_work]
    assert subprocess.run(command, timeout=30, check=False).returncode == 0
