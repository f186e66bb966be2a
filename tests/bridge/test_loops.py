"""The `loop` option and the clock choose the loop. What is installed does not."""

import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trio

from trioruntime import ConfigError, StartError
from trioruntime.bridge import AsyncioBridge, running_in_asyncio

needs_trio_asyncio = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="trio-asyncio doesn't run on this Python"
)


async def current_thread():
    return threading.current_thread().name


async def thread_of(bridge):
    async with bridge.running():
        return await bridge.run(current_thread)


@pytest.mark.slow
def test_asyncio_libraries_work_on_a_default_bridge_and_nothing_is_patched(postgres):
    url = postgres.url().replace("+psycopg", "")
    program = Path(__file__).with_name("libraries.py")
    done = subprocess.run([sys.executable, program, url], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {
        "plain view": [200, "TEA"],
        "async view": [200, "TEA"],
        "aiofiles": '"""A program',
        "asgiref": "there and back",
        "asyncpg": 1,
        "psycopg": [2],
        "a_subprocess": 3,
        "Database": 4,
        "patched": [],
        "imported trio-asyncio": False,
    }


@pytest.mark.parametrize("is_installed", [True, False])
async def test_the_default_is_a_thread_whatever_is_installed(is_installed, monkeypatch):
    if not is_installed:
        monkeypatch.setitem(sys.modules, "trio_asyncio", None)
    assert await thread_of(AsyncioBridge()) == "trioruntime.bridge"


@needs_trio_asyncio
async def test_the_trio_loop_runs_on_trios_thread():
    assert await thread_of(AsyncioBridge(loop="trio")) == await current_thread()


@needs_trio_asyncio
async def test_asyncio_code_follows_a_virtual_clock_by_default(autojump_clock):
    async with AsyncioBridge().running() as bridge:
        await bridge.run(asyncio.sleep, 600)
        assert trio.current_time() == 600


async def test_a_thread_that_was_asked_for_is_used_under_a_virtual_clock(mock_clock):
    assert await thread_of(AsyncioBridge(loop="thread")) == "trioruntime.bridge"


@pytest.mark.parametrize(("loop", "is_the_hosts"), [(None, True), ("thread", False)])
def test_a_host_lends_its_loop_unless_another_was_asked_for(loop, is_the_hosts):
    async def main():
        async with running_in_asyncio(AsyncioBridge(loop=loop)) as bridge:
            return await bridge.call_trio(bridge.run, current_thread) == await current_thread()

    assert asyncio.run(main()) == is_the_hosts


@needs_trio_asyncio
async def test_a_missing_trio_asyncio_is_an_error_that_names_the_extra(monkeypatch, mock_clock):
    monkeypatch.setitem(sys.modules, "trio_asyncio", None)
    with pytest.raises(ConfigError, match=r"loop='trio' needs trio_asyncio.*'asyncio' extra"):
        AsyncioBridge(loop="trio")
    with pytest.raises(StartError, match=r"virtual clock needs trio_asyncio.*'asyncio' extra"):
        await thread_of(AsyncioBridge())


async def test_where_trio_asyncio_cannot_run_a_virtual_clock_gets_the_thread(
    monkeypatch, mock_clock
):
    if sys.version_info < (3, 14):
        monkeypatch.setattr("trioruntime.bridge._loops.TRIO_ASYNCIO_RUNS", False)
    assert await thread_of(AsyncioBridge()) == "trioruntime.bridge"
    with pytest.raises(ConfigError, match=r"only on Python 3\.11 to 3\.13"):
        AsyncioBridge(loop="trio")


def test_an_unknown_loop_is_refused():
    with pytest.raises(ConfigError, match="loop must be 'thread' or 'trio'"):
        AsyncioBridge(loop="uvloop")
