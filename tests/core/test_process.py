"""Real signals in real processes, and what an import costs."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import trio

from trioruntime import App, Job, LifecycleError, State

PROGRAM = Path(__file__).with_name("program.py")


@contextmanager
def program(way, drain="quick"):
    command = [sys.executable, "-u", PROGRAM, way, drain]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def signal_after(line, process, number):
    assert process.stdout.readline() == f"{line}\n"
    process.send_signal(number)


def ending(process):
    return process.stdout.read().splitlines(), process.wait()


@pytest.mark.parametrize(
    ("way", "number"),
    [("main", SIGTERM), ("main", SIGINT), ("alone", SIGTERM), ("embedded with signals", SIGTERM)],
)
def test_the_first_signal_stops_gracefully(way, number):
    with program(way) as process:
        signal_after("working", process, number)
        assert ending(process) == (["draining", "drained", "closed REQUESTED"], 0)


def test_the_second_signal_ends_the_drain_and_still_closes():
    with program("main", "slow") as process:
        signal_after("working", process, SIGTERM)
        signal_after("draining", process, SIGINT)
        assert ending(process) == (["closed REQUESTED"], 0)


@pytest.mark.parametrize("way", ["embedded", "entered", "without signals"])
def test_otherwise_signals_are_left_alone(way):
    with program(way) as process:
        signal_after("working", process, SIGTERM)
        assert ending(process) == ([], -SIGTERM)


@pytest.mark.parametrize("way", ["entered", "without signals"])
def test_a_keyboard_interrupt_still_closes_everything(way):
    with program(way) as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(SIGINT)
        lines, status = ending(process)
    assert (lines[-1].split()[0], status) == ("closed", -SIGINT)


def test_a_keyboard_interrupt_cannot_break_the_runtime_itself():
    with program("interrupted") as process:
        lines, status = ending(process)
    assert (lines[-1], status) == ("closed REQUESTED", -SIGINT)


def test_signals_are_given_back_while_serve_waits_for_a_stuck_task():
    with program("stuck", "stuck") as process:
        signal_after("working", process, SIGTERM)
        assert "closed REQUESTED\n" in iter(process.stdout.readline, "")
        signal_after("signals given back", process, SIGTERM)
        assert ending(process) == ([], -SIGTERM)


async def test_off_the_main_thread_an_app_runs_but_cannot_take_signals():
    app = App(Job(trio.sleep, 0, stop_app=True))
    await trio.to_thread.run_sync(trio.run, app.serve)
    assert app.state is State.STOPPED
    with pytest.raises(LifecycleError, match="needs the main thread"):
        await trio.to_thread.run_sync(trio.run, App(signals=True).serve)


def test_the_import_loads_nothing_but_trio_and_the_standard_library():
    code = """
import sys, trio
before = set(sys.modules)
import trioruntime
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*new - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "trioruntime\n"
