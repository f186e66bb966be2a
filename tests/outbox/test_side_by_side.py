"""A replica of release 0.1 and one of this code share an outbox and a schedule."""

import os
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import trio
from sqlalchemy import create_engine

from trioruntime.local import LocalAws

RELEASE = "6240162"
ROWS = 50

# Both releases run this. Each also adds rows that only the other's relay can send.
REPLICA = """
import sys, trio, trioruntime
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Outbox, Schedule
from trioruntime.sqs import Publisher

url, source, own, other, rows = sys.argv[1:]
assert trioruntime.__file__.startswith(source), trioruntime.__file__
db = BlockingDatabase(url)
shared, ticks, ours, theirs = map(Publisher, ["shared", "ticks", own, other])
outbox = Outbox(db, shared, ticks, ours, create=True, poll_interval=0.1)
unstarted = Outbox(db, theirs)
body = lambda tick: f"{own} {tick.timestamp():.0f}"
schedule = Schedule(outbox, "* * * * * *", ticks, body, name="beat", missed="all")

def add(connection, number):
    outbox.add(connection, shared, f"{own} {number}")
    unstarted.add(connection, theirs, str(number))

async def add_rows():
    for number in range(int(rows)):
        await db.run(add, number)

job = trioruntime.Job(add_rows)
trio.run(trioruntime.App(db, shared, ticks, ours, outbox, schedule, job).serve)
"""


@pytest.fixture
def sources(tmp_path):
    root = Path(__file__).parents[2]
    command = ["git", "archive", RELEASE, "src"]
    archive = subprocess.run(command, cwd=root, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this copy of the project lacks the release's commit")
    subprocess.run(["tar", "-x"], cwd=tmp_path, input=archive.stdout, check=True)
    return {"old": str(tmp_path / "src"), "new": str(root / "src")}


@pytest.mark.slow
@pytest.mark.parametrize("empty_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
async def test_every_row_is_sent_and_no_tick_repeats(empty_url, sources, first, second):
    local = LocalAws()
    queues = {name: local.create_queue(name) for name in ("shared", "ticks", "old", "new")}

    def bodies(name):
        return [message.body for message in queues[name].messages()]

    async def start(own, other):
        command = [sys.executable, "-c", REPLICA, empty_url, sources[own], own, other, str(ROWS)]
        env = {**os.environ, "PYTHONPATH": sources[own], "AWS_ENDPOINT_URL": endpoint}
        env |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        env |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing")
        return await nursery.start(partial(trio.run_process, command, env=env))

    async def more_ticks(count):
        await queues["ticks"].wait_for(sent=len(bodies("ticks")) + count, timeout=60)

    async with local.serving() as endpoint, trio.open_nursery() as nursery:
        earlier = await start(first, second)
        await more_ticks(1)
        later = await start(second, first)
        for name, count in ("old", ROWS), ("new", ROWS), ("shared", 2 * ROWS):
            await queues[name].wait_for(sent=count, timeout=60)
        await more_ticks(3)
        earlier.terminate()
        await earlier.wait()
        await more_ticks(2)
        later.terminate()
        await later.wait()

    numbers = [str(number) for number in range(ROWS)]
    assert Counter(bodies("old")) == Counter(bodies("new")) == Counter(numbers)
    assert Counter(bodies("shared")) == Counter(f"{by} {n}" for by in sources for n in numbers)
    engine = create_engine(empty_url)
    with engine.connect() as connection:
        unsent = connection.exec_driver_sql("SELECT body FROM trioruntime_outbox").scalars().all()
    engine.dispose()
    fired = sorted((int(at), by) for by, at in map(str.split, bodies("ticks") + unsent))
    seconds = [at for at, _ in fired]
    assert seconds == list(range(seconds[0], seconds[-1] + 1))
    assert (fired[0][1], fired[-1][1]) == (first, second)
