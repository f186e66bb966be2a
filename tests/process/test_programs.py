"""Whole programs with a pool, and real signals."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.process.functions import Job
from tests.process.watching import is_running, pids_in, until
from trioruntime.local import LocalAws

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(ROOT / "src"), str(ROOT)])

SERVICE = """
import trio
from tests.process.functions import Job, handle
from trioruntime import App
from trioruntime.process import ProcessPool
from trioruntime.sqs import Consumer

def encode(job: Job) -> None:
    handle(job)

pool = ProcessPool(2)
app = App(pool, Consumer("jobs", pool.wrap(encode), wait_time=1))

if __name__ == "__main__":
    trio.run(app.serve)
"""

SCRIPT = [sys.executable, "service.py"]
COMMAND = [Path(sys.executable).with_name("trioruntime"), "run", "service:app"]


@contextlib.asynccontextmanager
async def busy_service(command, directory, *jobs, **variables):
    """Yield the process and its queue, once every job has begun."""
    (directory / "service.py").write_text(SERVICE)
    local, file = LocalAws(), directory / "pids"
    queue = local.create_queue("jobs")
    for action, seconds in jobs:
        queue.send(Job(action, str(file), seconds))
    async with local.serving() as url:
        environment = {**os.environ, "PYTHONPATH": PATH, "AWS_ENDPOINT_URL": url, **variables}
        process = await trio.lowlevel.open_process(
            command, cwd=directory, env=environment, start_new_session=True
        )
        try:
            await until(lambda: len(pids_in(file)) >= len(jobs))
            yield process, queue
        finally:
            process.kill()
            await process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("command", [SCRIPT, COMMAND], ids=["script", "trioruntime run"])
async def test_ctrl_c_to_the_process_group_drains(command, tmp_path):
    async with busy_service(command, tmp_path, ("hold", 2)) as (process, queue):
        os.killpg(process.pid, signal.SIGINT)
        assert await process.wait() == 0
    assert (queue.statistics().received, queue.statistics().acked) == (1, 1)


@pytest.mark.slow
async def test_sigterm_to_every_process_drains(tmp_path):
    async with busy_service(SCRIPT, tmp_path, ("hold", 2)) as (process, queue):
        for pid in (process.pid, *pids_in(tmp_path / "pids")):
            os.kill(pid, signal.SIGTERM)
        assert await process.wait() == 0
    assert (queue.statistics().received, queue.statistics().acked) == (1, 1)


@pytest.mark.slow
async def test_killing_the_parent_leaves_no_orphan_even_if_it_holds_the_gil(tmp_path):
    async with busy_service(SCRIPT, tmp_path, ("hold", 100), ("program", 0)) as (process, _):
        await until(lambda: len(pids_in(tmp_path / "pids")) == 3)
        children = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()  # noqa: ASYNC221
        process.kill()
        everything = {*map(int, children), *pids_in(tmp_path / "pids")}
        await until(lambda: not any(map(is_running, everything)))


@pytest.mark.slow
async def test_a_handler_that_never_ends_is_released_within_the_grace_period(tmp_path):
    service = busy_service(COMMAND, tmp_path, ("hold", 100), TRIORUNTIME_GRACE_PERIOD="5")
    async with service as (process, queue):
        process.terminate()
        # The command exits with 5 if the grace period runs out.
        assert await process.wait() == 0
        assert queue.statistics().visible == 1
    assert not is_running(*pids_in(tmp_path / "pids"))


POOL = "import trio\nfrom trioruntime.process import ProcessPool\npool = ProcessPool(1)\n"
GUARDED = "if __name__ == '__main__':\n def f(n: int): ...\n pool.wrap(f)\n trio.run(pool.serve)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "argument", "says"),
    [
        ("trio.run(pool.serve)", "script.py", "guard trio.run with __name__"),
        (GUARDED, "script.py", "StartError"),
        (GUARDED, "-", "cannot import f from an interactive session"),
    ],
    ids=["no guard", "defined under the guard", "no file"],
)
def test_a_script_that_workers_cannot_import_fails_and_says_why(source, argument, says, tmp_path):
    (tmp_path / "script.py").write_text(POOL + source)
    result = subprocess.run(
        [sys.executable, argument],
        input=POOL + source,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": PATH},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert says in result.stderr
