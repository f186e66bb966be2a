import functools
import os
import signal
import threading
import traceback

import pytest
import trio

from tests.process import functions
from tests.process.functions import Busy, Job, fail, handle, identify, prepare
from tests.process.watching import is_running, pids_in, until
from trioruntime import ConfigError, LifecycleError, StartError, Status
from trioruntime._core import cpus
from trioruntime.process import ProcessPool, WorkerError
from trioruntime.sqs import Message


async def test_errors_come_back_with_the_workers_traceback_and_cost_no_worker():
    async def failure(kind, how, says):
        with pytest.raises(kind, match=says) as caught:
            await pool.run(fail, how)
        if "result" not in how:
            assert 'functions.py", line' in "".join(traceback.format_exception(caught.value))
        return caught.value

    async with ProcessPool(1).running() as pool:
        pid = await pool.run(os.getpid)
        assert (await failure(KeyError, "chained", "outer")).__cause__.errno == 2
        busy = await failure(Busy, "holds a socket", "is busy")
        assert (busy.retry_after, busy.connection) == (3, "<socket>")
        await failure(WorkerError, "local class", "fail raised Local: no such codec")
        await failure(WorkerError, "unloadable error", "fail raised ValueError")
        await failure(WorkerError, "exit", "fail raised SystemExit: 3")
        await failure((RecursionError, WorkerError), "recursion", "maximum recursion depth")
        await failure(WorkerError, "unpicklable result", "of type lock, cannot be pickled")
        await failure(WorkerError, "unloadable result", "result of fail cannot be unpickled")
        with pytest.raises(TypeError, match="arguments picklable"):
            await pool.run(fail, threading.Lock())
        assert await pool.run(os.getpid) == pid != os.getpid()
    assert not is_running(pid)


async def test_a_worker_is_replaced_after_max_tasks_and_each_runs_init_once():
    async with ProcessPool(1, init=prepare, max_tasks=2).running() as pool:
        first, second, third = [await pool.run(identify) for _ in range(3)]
        assert first == second != third
        assert (first[1], third[1]) == (1, 1)
        assert not is_running(first[0])


async def test_a_cached_function_given_as_init_is_loaded_before_the_first_call():
    async with ProcessPool(1, init=functions.load_model).running() as pool:
        assert await pool.run(functions.use_model) == ("model", 1, 1)


async def test_a_worker_that_dies_while_idle_fails_no_call(caplog):
    async with ProcessPool(1, init=prepare).running() as pool:
        pid = await pool.run(os.getpid)
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not is_running(pid))
        assert (await pool.run(identify))[1] == 1
    assert f"worker {pid} died while it was idle" in caplog.text


async def test_an_init_that_raises_fails_the_start():
    with pytest.raises(StartError, match="the model is missing") as caught:
        await ProcessPool(2, init=functools.partial(prepare, __file__)).serve()
    assert isinstance(caught.value.__cause__, FileNotFoundError)


async def test_an_init_that_hangs_is_killed_at_the_start_timeout(tmp_path, mock_clock):
    file = tmp_path / "pids"
    pool = ProcessPool(1, init=functools.partial(handle, Job("hold", str(file), 100)))

    async def serve():
        with pytest.raises(StartError):
            await pool.serve()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve)
        mock_clock.rate = 1
        await until(lambda: pids_in(file))
        mock_clock.jump(30)
    assert not is_running(*pids_in(file))


async def test_the_pool_is_down_until_a_replacement_can_start(tmp_path, caplog):
    broken = tmp_path / "broken"
    pool = ProcessPool(1, init=functools.partial(prepare, broken))
    async with pool.running():
        broken.touch()
        with pytest.raises(WorkerError, match="exited with status 7 in _exit"):
            await pool.run(os._exit, 7)
        await until(lambda: "the model is missing" in caplog.text)
        assert (await pool.health()).status is Status.DOWN
        broken.unlink()
        assert await pool.run(abs, -1) == 1
        assert (await pool.health()).status is Status.UP


async def test_a_cancellation_kills_the_programs_that_the_worker_started(tmp_path):
    file = tmp_path / "pids"
    async with ProcessPool(1).running() as pool:
        async with trio.open_nursery() as calls:
            calls.start_soon(pool.run, handle, Job("program", str(file)))
            await until(lambda: len(pids_in(file)) == 2)
            calls.cancel_scope.cancel()
        worker, program = pids_in(file)
        assert not is_running(worker)
        await until(lambda: not is_running(program))


async def test_the_close_ends_the_calls_that_the_report_shows(tmp_path):
    async def call(kind):
        with pytest.raises(kind):
            await pool.run(handle, Job("hold", str(file), 100))

    file, seen = tmp_path / "pids", []
    pool = ProcessPool(1, observers=[seen.append])
    await call(LifecycleError)
    async with trio.open_nursery() as nursery, pool.running():
        await pool.run(abs, 1)
        nursery.start_soon(call, WorkerError)
        await until(lambda: pids_in(file))
        nursery.start_soon(call, LifecycleError)
        await trio.testing.wait_all_tasks_blocked()
        running, waiting = pool.describe_work()
        assert running.startswith(f"worker {pids_in(file)[0]}: running handle for ")
        assert waiting == "calls that wait for a worker: 1"
        assert pool.statistics().active_jobs == 1
    assert not is_running(*pids_in(file))
    assert [each.outcome for each in seen if each.stage == "invoke"] == ["success", "failure"]
    assert {each.backend for each in seen} == {"process"}


async def test_a_worker_that_does_not_exit_is_killed_within_the_close(caplog):
    async with ProcessPool(1, close_timeout=2).running() as pool:
        pid = await pool.run(functions.leave_a_thread)
    assert not is_running(pid)
    assert f"worker {pid} was ended by signal 9" in caplog.text


def takes_message(message: "Message[Job]"): ...
def takes_messages(messages: list[Message[Job]]): ...
def takes_anything(message): ...
async def is_async(job: Job): ...


def make_local():
    def local(job: Job): ...

    return local


@pytest.mark.parametrize(
    ("fn", "says"),
    [
        (lambda job: None, "cannot import <lambda>"),
        (make_local(), "cannot import make_local.<locals>.local"),
        (functools.partial(handle, threading.Lock()), "cannot import handle"),
        (is_async, "a plain function"),
        (takes_message, "annotate the parameter 'message'"),
        (takes_messages, "annotate the parameter 'messages'"),
        (takes_anything, "annotate the parameter 'message'"),
        (3, "callable"),
    ],
)
def test_wrap_refuses_what_cannot_run_in_a_worker(fn, says):
    with pytest.raises(ConfigError, match=says):
        ProcessPool(1).wrap(fn)


async def test_a_function_whose_name_was_rebound_to_its_wrapper_fails_the_start(monkeypatch):
    pool = ProcessPool(1)
    monkeypatch.setattr(functions, "handle", pool.wrap(handle))
    with pytest.raises(StartError, match="leave its name bound"):
        await pool.serve()


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1.5}, {"max_tasks": 0}, {"init": lambda: None}]
)
def test_a_bad_setting_is_refused(options):
    with pytest.raises(ConfigError, match="ProcessPool 'processes'"):
        ProcessPool(**options)


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "workers"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/a1\n0::/", {**V1, "cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/", {**V1, "cpu/cpu.cfs_quota_us": "-1\n"}, 8),
        ("", {}, 8),
    ],
)
def test_the_default_size_follows_the_cpu_quota(membership, files, workers, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert ProcessPool().workers == workers
