"""The stop of a real process in which everything hangs at once."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import trio

from trioruntime.local import Fault, LocalAws

GRACE = 10
PROGRAM = Path(sys.executable).with_name("trioruntime")
COMMAND = [PROGRAM, "run", "hung:create_app", f"--grace-period={GRACE}"]
BODIES = ["blocking", "async", "sleeping"]


@pytest.mark.slow
@pytest.mark.parametrize(("aws_answers", "blocks_trio"), [(True, False), (False, True)])
async def test_the_process_ends_before_sigkill(postgres, tmp_path, aws_answers, blocks_trio):
    local, output = LocalAws(), bytearray()
    queue = local.create_queue("orders", visibility_timeout=300)

    async def read_until(word, times):
        while output.count(word) < times:
            chunk = await process.stdout.receive_some()
            assert chunk, (tmp_path / "log").read_text()
            output.extend(chunk)

    async with local.serving() as url, trio.open_nursery() as nursery:
        env = {**os.environ, "AWS_ENDPOINT_URL": url, "DATABASE_URL": postgres.url()}
        env["BLOCK_TRIO"] = str(blocks_trio)
        run = partial(trio.run_process, COMMAND, cwd=Path(__file__).parent, env=env, check=False)
        with (tmp_path / "log").open("wb") as file, trio.fail_after(90):
            process = await nursery.start(partial(run, stdout=subprocess.PIPE, stderr=file))
            await read_until(b"ready", 1)
            with postgres.frozen():
                for body in BODIES:
                    queue.send(body)
                await read_until(b"handling", len(BODIES))
                if not aws_answers:
                    local.inject("*", Fault.hang(), times=None)
                process.terminate()
                # This is what the platform does.
                with trio.move_on_after(GRACE):
                    await process.wait()
                process.kill()
                status = await process.wait()
                await read_until(b"flush", 2)

    log = (tmp_path / "log").read_text()
    assert status == 5, log
    assert "thread is stuck working" in log
    assert ("The grace period is nearly over" in log) == blocks_trio, log
    assert output.count(b"flush success" if aws_answers else b"flush timeout") == 2, log
    statistics = queue.statistics()
    assert (statistics.acked, statistics.hidden) == (0, 0 if aws_answers else len(BODIES)), log
    if aws_answers:
        assert [event.message for event in local.log_events("shop", "hung")] == ["last words"]
