"""Gives a message to each kind of handler in docs/handlers.md, as it is printed there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.samples.blocks import python_blocks
from trioruntime.local import LocalAws

ROOT = Path(__file__).parent.parent
BLOCKS = python_blocks((ROOT / "docs/handlers.md").read_text())


@pytest.mark.parametrize(
    ("handler", "target"), [("ship", "shipments"), ("pack", "packed"), ("bill", "invoices")]
)
async def test_each_handler_publishes_its_order(handler, target, local_aws, start):
    orders, sent = local_aws.create_queue("orders"), local_aws.create_queue(target)
    [block] = [block for block in BLOCKS if f"def {handler}(" in block.source]
    names = {"__name__": __name__}
    exec(BLOCKS[0].source + block.source, names)
    app = await start(names["app"])
    orders.send({"id": 7, "sku": "A"})
    await orders.wait_for(acked=1)
    assert [json.loads(each.body) for each in sent.messages()] == [{"order": 7}]
    app.request_stop(timeout=0)


async def test_the_cpu_bound_worker_runs_under_the_command(tmp_path):
    [block] = [block for block in BLOCKS if block.file_name == "primes.py"]
    (tmp_path / "primes.py").write_text(block.source)
    local = LocalAws()
    queue = local.create_queue("limits")
    queue.send(100)
    command = [Path(sys.executable).with_name("trioruntime"), "run", "primes:app"]
    async with local.serving() as url:
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "AWS_ENDPOINT_URL": url}
        process = await trio.lowlevel.open_process(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        )
        async with process.stdout:
            try:
                await queue.wait_for(acked=1)
                assert b"there are 25 primes below 100" in await process.stdout.receive_some()
            finally:
                process.kill()
                await process.wait()
