"""`trioruntime run --workers`: how the processes start, stop and are replaced."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from tests.cli.running import running
from trioruntime._core import cpus
from trioruntime.cli import _run, main

PLAIN = "app = App(Part(), supervision=QUICK)"
HELD = """
class Held(Part):
    async def drain(self):
        await until_exists("go")
app = App(Held(), {})
"""
# A call through `PyDLL` keeps the GIL. This one outlasts the tests' wait.
HOLD_THE_GIL = """
import ctypes
def hold():
    libc, line = ctypes.PyDLL(None), f"blocked {os.getpid()}\\n".encode()
    libc.write(1, line, len(line))
    libc.sleep(90)
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda source, *args, **options: stack.enter_context(
            running(tmp_path, source, "--workers=2", *args, **options)
        )


@pytest.mark.parametrize("text", ["0", "-1", "many", "1.5", "257", ""])
def test_a_bad_count_is_refused(text):
    result = CliRunner().invoke(main, ["run", "service:app", f"--workers={text}"])
    assert result.exit_code == 2
    assert "from 1 to 256, or auto" in result.output


def test_auto_is_the_containers_cpu_limit(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    monkeypatch.setattr(cpus, "CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert _run.run.make_context("run", ["service:app", "--workers=auto"]).params["workers"] == 3


def test_ctrl_c_is_one_signal_and_each_log_line_names_its_worker(start, tmp_path):
    run = start(HELD.format(""))
    pids = run.pids("ready", 2)
    os.killpg(run.process.pid, signal.SIGINT)
    run.pids("draining", 2)
    (tmp_path / "go").touch()
    assert run.finish() == 0
    assert sorted(run.pids("drained", 2)) == sorted(pids)
    assert sorted(run.wait_for(r"\[(worker-\d) trioruntime\] app stopped")) == [
        "worker-1",
        "worker-2",
    ]
    assert len(run.wait_for("Received SIGINT")) == 1


@pytest.mark.slow
def test_a_platform_that_signals_every_process_ends_no_drain(start, tmp_path):
    run = start(HELD.format(""), "--log-format=json")
    pids = run.pids("ready", 2)
    run.process.terminate()
    run.pids("draining", 2)
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    records = [json.loads(each) for each in run.wait_for(r"^.*Received SIGTERM: stopping.*$", 3)]
    (tmp_path / "go").touch()
    assert run.finish() == 0
    assert len(run.pids("drained", 2)) == len(run.pids("ready", 2)) == 2
    assert {each.get("worker") for each in records} == {None, 1, 2}


@pytest.mark.slow
def test_sigusr1_reaches_every_worker_and_a_second_signal_ends_every_drain(start):
    run = start(HELD.format("grace_period=600"))
    run.wait_for("has started", 2)
    run.process.send_signal(signal.SIGUSR1)
    assert len(set(run.wait_for(r"\[(worker-\d) .*Received SIGUSR1", 2))) == 2
    run.process.terminate()
    run.pids("draining", 2)
    assert run.finish(signal.SIGTERM) == 0
    assert "drained " not in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "args"), [("grace_period=3", []), ("grace_period=600", ["--grace-period=3"])]
)
def test_a_frozen_worker_is_killed_within_the_grace_period(start, option, args):
    run = start(f"app = App(Part(), {option})", *args)
    frozen, other = run.pids("ready", 2)
    os.kill(frozen, signal.SIGSTOP)
    run.process.terminate()
    # The default grace period would take longer than this.
    assert run.process.wait(20) == 5
    assert run.pids("drained", 1) == [other]
    run.wait_for(f"{frozen} was killed at the end of its grace period")


@pytest.mark.slow
def test_the_workers_of_a_killed_parent_drain_and_exit_even_if_stopped(start):
    run = start(PLAIN)
    pids = run.pids("ready", 2)
    run.wait_for("has started", 2)
    os.kill(pids[0], signal.SIGSTOP)
    run.finish(signal.SIGKILL)
    assert sorted(run.pids("drained", 2)) == sorted(pids)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "say('blocked'); threading.Event().wait()",
        "async def block(): say('blocked'); threading.Event().wait()\n"
        "app = App(Job(block), grace_period=2)",
        f"{HOLD_THE_GIL}\nhold()",
        f"{HOLD_THE_GIL}\nasync def block(): hold()\napp = App(Job(block), grace_period=2)",
    ],
    ids=["importing", "working", "importing with the GIL", "working with the GIL"],
)
def test_a_blocked_worker_does_not_outlive_a_killed_parent(start, source):
    run = start(source)
    run.pids("blocked", 2)
    assert run.finish(signal.SIGKILL) == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "status"),
    [("raise ConfigError('oops')", 2), ("raise OSError('oops')", 3), ("os.abort()", 3)],
)
def test_one_failed_start_stops_all_with_its_status(start, tmp_path, failure, status):
    source = f"""
class Opener(Part):
    @contextlib.asynccontextmanager
    async def open(self):
        if is_first("failed"):
            await until_exists("go")
            {failure}
        yield
app = Opener()
"""
    run = start(source)
    pids = run.pids("ready", 1)
    (tmp_path / "go").touch()
    assert run.finish() == status
    assert run.pids("drained", 1) == pids


def test_a_bad_target_is_status_2(start):
    run = start("")
    assert run.finish() == 2
    assert "no attribute 'app'" in run.output


@pytest.mark.slow
def test_a_worker_that_dies_is_restarted_up_to_the_apps_limit(start):
    run = start(PLAIN)
    victim, survivor = run.pids("ready", 2)
    for count in (3, 4):
        os.kill(victim, signal.SIGKILL)
        victim = run.pids("ready", count)[-1]
    os.kill(victim, signal.SIGKILL)
    assert run.finish() == 4
    assert run.pids("drained", 1) == [survivor]
    assert "failed for good after 2 restarts" in run.output
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_sighup_replaces_one_worker_at_a_time_and_sigterm_replaces_its_worker(start):
    run = start("app = App(Part(), supervision=Supervision(restarts=0))")
    run.wait_for(r"The process \d+ has started", 2)
    run.process.send_signal(signal.SIGHUP)
    run.wait_for("Every worker has been restarted")
    events = run.wait_for(r"^.*\[(worker-\d)\] The process \d+ (has started|exited)", 6)[2:]
    assert events == [(f"worker-{n}", what) for n in (1, 2) for what in ("exited", "has started")]
    os.kill(run.pids("ready", 4)[-1], signal.SIGTERM)
    run.pids("ready", 5)
    assert run.finish(signal.SIGTERM) == 0
    assert len(run.pids("drained", 5)) == 5


@pytest.mark.slow
def test_a_request_to_stop_in_one_worker_drains_all_at_once(start, tmp_path):
    source = """
class Held(Part):
    async def drain(self):
        await until_exists("end")
async def stop():
    if is_first("stopper"):
        await until_exists("go")
        app.request_stop()
app = App(Held(), Job(stop))
"""
    run = start(source)
    run.pids("ready", 2)
    (tmp_path / "go").touch()
    run.pids("draining", 2)
    (tmp_path / "end").touch()
    assert run.finish() == 0
    assert len(run.pids("drained", 2)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "member",
    [
        "Job(work, stop_app=True)",
        "Consumer('orders', work, stop_when_idle=1, wait_time=1)",
    ],
    ids=["job", "idle"],
)
def test_a_run_ends_when_every_worker_has_finished_its_work(start, tmp_path, member):
    source = f"""
from trioruntime.sqs import BlockingPublisher, Consumer
if is_first("sent"):
    BlockingPublisher("orders").send("one")
async def work(body: str = ""):
    if is_first("busy"):
        await until_exists("go")
        say("handled")
app = App(Part(), {member})
"""
    run = start(source, "--local", "--port=0")
    run.wait_for("exited with status 0")
    assert len(run.pids("draining", 1)) == 1
    (tmp_path / "go").touch()
    assert run.finish() == 0
    assert len(run.pids("handled", 1)) == 1
    assert len(run.pids("ready", 2)) == 2


@pytest.mark.slow
def test_the_default_pools_of_all_workers_add_up_to_the_cpus(start):
    source = """
from trioruntime.process import ProcessPool
from trioruntime._core import cpus
cpus.usable_cpus = lambda: 5
say("size", ProcessPool().workers)
app = Part()
"""
    assert sorted(start(source).wait_for(r"^size (\d+)", 2)) == ["2", "3"]


@pytest.mark.slow
def test_as_pid_1_the_parent_reaps_orphans_and_stops_on_sigterm(start):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine allows no PID namespace")
    source = """
import subprocess
async def abandon():
    say("parent", os.getppid())
    orphan = int(subprocess.check_output("sleep 0.1 & echo $!", shell=True))
    # A zombie still takes signals.
    with contextlib.suppress(ProcessLookupError):
        while True:
            os.kill(orphan, 0)
            await trio.sleep(0.02)
    say("reaped")
app = App(Part(), Job(abandon))
"""
    run = start(source, prefix=unshare)
    run.pids("parent 1", 2)
    run.pids("reaped", 2)
    # `unshare` passes no signal on, but its child is in its process group.
    os.killpg(run.process.pid, signal.SIGTERM)
    assert run.finish() == 0
    assert len(run.pids("drained", 2)) == 2
