"""Each private name that `bridge/_trio_loop.py` uses has a test here, which fails when it goes.

Importing trio-asyncio patches asyncio for good, so the tests of those patches use a new process.
"""

import subprocess
import sys

import psycopg.waiting
import pytest

from trioruntime.bridge import AsyncioBridge

pytestmark = pytest.mark.skipif(
    sys.version_info >= (3, 14),
    reason="These names are used only with trio-asyncio",
)

OPEN_A_BRIDGE = """
import asyncio, psycopg.waiting, trio
from trioruntime.bridge import AsyncioBridge

async def run_on_a_bridge(fn):
    async with AsyncioBridge(loop="trio").running() as bridge:
        return await bridge.run(fn)

async def module_of_the_loop():
    return type(psycopg.waiting.get_running_loop()).__module__

on_the_bridge = trio.run(run_on_a_bridge, module_of_the_loop)
afterwards = asyncio.run(module_of_the_loop())
print(on_the_bridge, afterwards)
"""


@pytest.fixture(scope="module")
def loop_modules():
    """The modules of the loops that psycopg finds on a bridge, and in a later `asyncio.run`."""
    done = subprocess.run([sys.executable, "-c", OPEN_A_BRIDGE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_psycopg_finds_the_loop_though_it_was_imported_before_trio_asyncio(loop_modules):
    assert loop_modules[0].startswith("trio_asyncio")


def test_trio_asyncios_policy_leaves_a_later_asyncio_run_alone(loop_modules):
    assert loop_modules[1].startswith("asyncio.")


async def test_opening_warns_only_if_psycopgs_private_name_has_gone(monkeypatch, caplog):
    async with AsyncioBridge(loop="trio").running():
        assert caplog.text == ""
    monkeypatch.delattr(psycopg.waiting, "get_running_loop")
    async with AsyncioBridge(loop="trio").running():
        assert "no psycopg.waiting.get_running_loop" in caplog.text
