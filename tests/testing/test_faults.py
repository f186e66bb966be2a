"""`run_with_faults` tells bugs from their fixes, kills like a real kill, and says what it did."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import trio

from tests.testing.bugs import BUGS, FIXES, consuming, is_correct
from trioruntime import App, Component, ConfigError, Job, StartError
from trioruntime.local import LocalAws, WaitTimeout
from trioruntime.sqs import Consumer, Publisher
from trioruntime.testing import run_with_faults
from trioruntime.testing._plan import Action, Event, make_plan

# This seed kills the service where it first waits, and has no other kill.
KILLS_AT_FIRST_WAIT = next(
    seed
    for seed in range(0, 30_000, 30)
    if list(make_plan(seed).actions.items()) == [((Event.NEW_LINE, 1), Action.KILL)]
)


@pytest.fixture
def orders(local_aws):
    queue = local_aws.create_queue("orders")
    queue.send({"card": "4111-SECRET"})
    return queue


async def succeed(order: dict):
    await trio.sleep(1)


@pytest.mark.parametrize("first", [0, pytest.param(1017, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BUGS)
async def test_a_bug_is_caught_within_30_seeds(name, first, autojump_clock):
    for seed in range(first, first + 30):
        if not await is_correct(BUGS[name], seed):
            return
    pytest.fail("no seed caught it")


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("name", FIXES)
async def test_a_fix_passes(name, replicas, autojump_clock):
    for seed in range(replicas, 6, 2):
        assert await is_correct(FIXES[name], seed, replicas), seed


def test_any_30_seeds_in_a_row_kill_at_each_of_twelve_lines_and_around_each_call():
    wanted = {(Event.NEW_LINE, line) for line in range(1, 13)}
    wanted |= {(event, 1) for event in (Event.SEND, Event.SENT, Event.DELETE, Event.RECEIVED)}
    kills = [
        {moment for moment, action in make_plan(seed).actions.items() if action is Action.KILL}
        for seed in range(300)
    ]
    assert max(map(len, kills)) == 2
    for first in range(270):
        assert wanted <= set().union(*kills[first : first + 30])


@pytest.mark.parametrize("kind", ["trio", "asyncio", "thread"])
async def test_a_kill_runs_no_more_of_a_handler_but_leaves_its_with_blocks(
    kind, orders, local_aws, autojump_clock
):
    ran, lock = [], threading.Lock()

    @contextlib.contextmanager
    def noting():
        try:
            yield
        finally:
            ran.append("generator")

    async def in_a_loop(order: dict):
        try:
            with lock, noting(), contextlib.suppress(Exception):
                try:
                    ran.append("began")
                    ran.append(await (asyncio if kind == "asyncio" else trio).sleep(0))
                except BaseException:
                    ran.append("except")
                    raise
                finally:
                    ran.append("inner")
        finally:
            ran.append("outer")

    def in_a_thread(order: dict):
        try:
            with lock, noting():
                try:
                    ran.append("began")
                    ran.append(time.sleep(0))
                finally:
                    ran.append("inner")
        finally:
            ran.append("outer")

    create_app = consuming(in_a_thread if kind == "thread" else in_a_loop, kind)
    hooks = sys.gettrace(), sys.getprofile(), threading.getprofile()
    await run_with_faults(create_app, local_aws, seed=KILLS_AT_FIRST_WAIT)
    assert ran == ["began", "began", None, "inner", "generator", "outer"]
    assert hooks == (sys.gettrace(), sys.getprofile(), threading.getprofile())


async def test_a_killed_app_has_no_orderly_stop_and_reaches_aws_no_more(
    orders, local_aws, autojump_clock, caplog
):
    class Flusher(Component):
        @contextlib.asynccontextmanager
        async def open(self):
            try:
                yield
            finally:
                ended.append(self)

        async def settle(self):
            ended.append(self)

    class Farewell:
        async def __aenter__(self):
            pass

        async def __aexit__(self, kind, error, traceback):
            if error:
                with trio.move_on_after(5, shield=True), contextlib.suppress(Exception):
                    tried.append(True)
                    await apps[-1]["out"].send("farewell")

    async def handle(order: dict):
        async with Farewell():
            await trio.sleep(1)

    def create_app():
        apps.append(App(Flusher(), Publisher("out"), Consumer("orders", handle)))
        return apps[-1]

    apps, ended, tried = [], [], []
    out = local_aws.create_queue("out")
    await run_with_faults(create_app, local_aws, seed=KILLS_AT_FIRST_WAIT)
    assert ended == [apps[1]["flusher"]] * 2
    assert tried and not out.messages()
    operations = {call.operation for call in local_aws.calls}
    assert not operations & {"SendMessageBatch", "ChangeMessageVisibilityBatch"}
    assert not caplog.records


async def test_the_yield_of_a_context_manager_is_no_place_for_a_kill(
    orders, local_aws, autojump_clock
):
    @contextlib.asynccontextmanager
    async def marking():
        yield
        steps.append("marked")

    async def handle(order: dict):
        async with marking():
            steps.append("charged")

    steps = []
    await run_with_faults(consuming(handle), local_aws, seed=KILLS_AT_FIRST_WAIT)
    assert steps == ["charged", "marked"]


TRACE = """
import hashlib, logging, trio
from trio.testing import MockClock
from tests.testing.bugs import FIXES
from trioruntime.local import LocalAws
from trioruntime.testing import run_with_faults

async def trace(name, seed):
    local = LocalAws()
    lines = await run_with_faults(FIXES[name](local)[0], local, seed=seed, replicas=2)
    return lines, [(call.at, call.operation) for call in local.calls]

logging.disable()
for name in FIXES:
    for seed in range(0 if "thread" in name else 2):
        print(trio.run(trace, name, seed, clock=MockClock()))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="asyncio needs a thread there")
def test_a_seed_replays_exactly_in_another_process():
    def trace(hash_seed):
        return subprocess.check_output(
            [sys.executable, "-c", TRACE],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        ).splitlines()

    one = trace("1")
    assert one == trace("2")
    assert len(set(one)) == 10
    assert all("replays exactly" in line for line in one)


async def test_a_seed_gives_the_same_run_twice(autojump_clock):
    async def run(seed):
        local = LocalAws()
        create_app, _ = FIXES["keeps_the_highest_version"](local)
        return await run_with_faults(create_app, local, seed=seed, replicas=2)

    assert await run(5) == await run(5) != await run(6)


@pytest.mark.parametrize("clock", ["real", "virtual"])
def test_a_thread_gets_real_time_without_the_waits_and_the_timeline_says_so(clock):
    async def main():
        local = LocalAws()
        local.create_queue("orders", visibility_timeout=3600).send({})
        create_app = consuming(lambda order: time.sleep(0), wait_time=20)
        return await run_with_faults(create_app, local, seed=KILLS_AT_FIRST_WAIT)

    mock = trio.testing.MockClock(autojump_threshold=0)
    lines = trio.run(main, clock=mock if clock == "virtual" else None)
    assert "only the faults replay" in lines[0]
    assert any("from orders again" in line for line in lines)
    assert (mock.rate, mock.autojump_threshold) == (0, 0)


async def fail(order: dict):
    raise LookupError("no such sku")


async def hang(order: dict):
    await trio.sleep_forever()


async def hang_behind_a_shield(order: dict):
    with trio.CancelScope(shield=True):
        await trio.sleep_forever()


@pytest.mark.parametrize(
    ("handler", "why"),
    [(fail, "LookupError: no such sku"), (hang, "in hang"), (hang_behind_a_shield, "in hang_")],
)
async def test_a_queue_that_never_empties_fails_with_what_is_left_and_why(
    handler, why, orders, local_aws, autojump_clock
):
    with pytest.raises(WaitTimeout, match="orders has 1 left: message 1") as raised:
        await run_with_faults(consuming(handler), local_aws, seed=KILLS_AT_FIRST_WAIT, timeout=200)
    assert why in str(raised.value)
    assert "SECRET" not in str(raised.value)


async def test_a_handler_that_keeps_virtual_time_from_passing_fails_too(
    orders, local_aws, autojump_clock, monkeypatch
):
    async def spin(order: dict):
        while True:
            await trio.lowlevel.checkpoint()

    monkeypatch.setattr("trioruntime.testing._supervisor.REAL_TIMEOUT", 0.5)
    with pytest.raises(WaitTimeout, match="orders has 1 left"):
        await run_with_faults(consuming(spin), local_aws, seed=7)


async def test_an_app_that_cannot_start_raises_its_own_error(local_aws, autojump_clock):
    with pytest.raises(StartError, match="orders"):
        await run_with_faults(consuming(succeed), local_aws, seed=0, replicas=2)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"create_app": App()}, ConfigError, "the function that makes the App"),
        ({"create_app": lambda: None}, TypeError, "must return an App"),
        ({"create_app": lambda: App(Job(trio.sleep, 1))}, ConfigError, "no Consumer"),
        ({"local_aws": None}, ConfigError, "local_aws"),
        ({"seed": "1"}, ConfigError, "seed"),
        ({"replicas": 0}, ConfigError, "replicas"),
        ({"timeout": 0}, ConfigError, "timeout"),
    ],
)
async def test_a_mistaken_argument_is_named(change, error, text, local_aws, autojump_clock):
    arguments = {"create_app": consuming(succeed), "local_aws": local_aws, "seed": 0}
    with pytest.raises(error, match=text):
        await run_with_faults(**arguments | change)


FAILING = """
import pytest
import trio

from trioruntime.sqs import Consumer
from trioruntime.testing import run_with_faults

async def charge(order: dict):
    await trio.sleep(1)

@pytest.mark.trio
@pytest.mark.parametrize("seed", [0])
async def test_charges(local_aws, autojump_clock, seed):
    orders = local_aws.create_queue("orders")
    for _ in range(60):
        orders.send({"card": "secret".upper()})
    await run_with_faults(lambda: Consumer("orders", charge), local_aws, seed=seed)
    assert False

def test_another():
    assert False
"""


def test_a_failure_shows_a_short_timeline_and_the_command_that_replays_it(pytester):
    pytester.makepyfile(test_shop=FAILING)
    output = pytester.runpytest("-p", "no:django", "-p", "no:cacheprovider").stdout.str()
    assert output.count("Replay it with: pytest 'test_shop.py::test_charges[0]'") == 1
    timeline = output[output.index("Seed 0 ran on a virtual clock") : output.index("Replay it")]
    assert "replica 1 is killed at test_shop.py:8, in charge" in timeline
    assert len(timeline.splitlines()) < 40
    assert "SECRET" not in output


async def test_a_run_does_not_end_before_it_knows_the_queues(local_aws, orders, autojump_clock):
    class LateApp(App):
        """It runs for a while before its caller learns of that, as on a busy machine."""

        @contextlib.asynccontextmanager
        async def running(self):
            async with super().running():
                await trio.sleep(2)
                yield self

    await run_with_faults(lambda: LateApp(Consumer("orders", succeed)), local_aws, seed=7)
    assert not orders.messages()
