"""A blocked Trio thread, SIGUSR1 and the exit deadline, in real processes."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from trioruntime import App

COMMAND = [Path(sys.executable).with_name("trioruntime"), "run"]


@contextmanager
def run(factory, *options):
    with subprocess.Popen(
        [*COMMAND, f"stalling:{factory}", *options],
        cwd=Path(__file__).parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        bufsize=1,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    seen = ""
    for line in process.stdout:
        seen += line
        if text in line:
            return seen
    pytest.fail(f"{text!r} is not in:\n{seen}")


def test_each_stall_is_logged_once_with_its_line_component_and_message():
    with run("two_stalls") as process:
        log = ""
        for _ in range(2):
            log += read_until(process, "# The blocking line.")
            process.stdin.write("\n")
        log += process.stdout.read()
        assert process.wait() == 0
    assert log.count("by resize (message m-17), at ") == 2


@pytest.mark.parametrize("factory", ["counts_threads", "without_stall_reports"])
def test_the_watchdog_waits_for_signals_even_if_it_reports_no_stalls(factory):
    with run(factory) as process:
        assert "watchdog" in read_until(process, "MainThread")


async def test_an_embedded_app_starts_no_thread():
    before = set(threading.enumerate())
    async with App(grace_period=30).running():
        assert set(threading.enumerate()) <= before


def test_the_process_ends_by_its_grace_period_though_trio_is_blocked():
    with run("blocked_in_c", "--grace-period", "2") as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGTERM)
        log = process.stdout.read()
        assert process.wait() == 5
    assert "The grace period is nearly over" in log
    assert "# The blocking line." in log


@pytest.mark.slow
def test_a_thread_that_is_left_behind_does_not_outlast_the_grace_period():
    with run("leaves_a_thread") as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 5


@pytest.mark.slow
def test_a_signal_to_a_forked_child_does_not_end_the_parent():
    with run("terminates_a_child") as process:
        log = process.stdout.read()
        assert process.wait() == 0, log


def test_timeouts_that_cannot_fit_are_a_bad_setting():
    with run("cannot_fit", "--grace-period", "30") as process:
        log = process.stdout.read()
        assert process.wait() == 2
    assert "40 s for draining" in log
    assert "Traceback" not in log


def test_sigusr1_logs_what_everything_is_doing_and_stops_nothing():
    with run("busy") as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGUSR1)
        report = read_until(process, "could not describe its work: ValueError")
        process.send_signal(signal.SIGTERM)
        assert "stopping gracefully" in process.stdout.read()
        assert process.wait() == 0
    for expected in ("inner: RUNNING", "resizer: RUNNING", "# The waiting line.", "picture 17"):
        assert expected in report


def test_a_program_keeps_its_own_sigusr1_handler():
    with run("own_sigusr1") as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGUSR1)
        assert "is running" not in read_until(process, "mine")
