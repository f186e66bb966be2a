"""A message that kills a real process, which a supervisor restarts."""

import json
import os
import sys
from pathlib import Path

import pytest
import trio

from trioruntime.local import LocalAws

WORKER = [sys.executable, str(Path(__file__).with_name("fatal_worker.py"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "max_receives", "handler"),
    [
        ("", None, "in_trio"),
        ("", 2, "in_a_thread"),
        (".fifo", None, "in_a_thread"),
        (".fifo", 5, "in_trio"),
    ],
)
async def test_only_the_message_that_kills_the_process_is_dead_lettered(
    tmp_path, suffix, max_receives, handler
):
    local, output, statuses = LocalAws(), tmp_path / "finished", []
    dead = local.create_queue(f"dead{suffix}")
    policy = {"dead_letter_queue": dead, "max_receives": max_receives} if max_receives else {}
    queue = local.create_queue(f"orders{suffix}", visibility_timeout=2, **policy)
    good = [str(number) for number in range(20)]
    for number, body in enumerate([*good[:4], "fatal", *good[4:]]):
        queue.send(body, group=str(number % 7) if suffix else None)

    async def supervise(url, file):
        command = [*WORKER, queue.name, "" if max_receives else dead.name, handler]
        env = {**os.environ, "AWS_ENDPOINT_URL": url}
        while True:
            ended = await trio.run_process(command, env=env, stdout=file, check=False)
            statuses.append(ended.returncode)

    with output.open("ab") as file:
        async with local.serving() as url, trio.open_nursery() as nursery:
            nursery.start_soon(supervise, url, file)
            await queue.wait_for(visible=0, hidden=0, delayed=0, timeout=90)
            nursery.cancel_scope.cancel()
    [dead_letter] = dead.messages()
    assert dead_letter.body == "fatal"
    note = json.loads(dead_letter.attributes["trioruntime.dead_letter"])
    assert "kills the process" in note["reason"]
    assert set(output.read_text().split()) == set(good)
    assert statuses == [9] * 4
