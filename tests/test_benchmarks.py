import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import handlers, restarts, workers
from benchmarks.workload import Workload


@pytest.mark.slow
def test_the_consume_benchmark_still_runs_and_prints_its_table():
    arguments = "-m benchmarks.consume --messages 50 --rounds 1 -c trioruntime -c floor"
    command, root = [sys.executable, *arguments.split()], Path(__file__).parents[1]
    table = subprocess.check_output(command, cwd=root, text=True)
    assert "| trioruntime" in table
    assert "| floor" in table


@pytest.mark.slow
def test_without_a_newer_python_the_handlers_benchmark_runs_ours_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(handlers, "INTERPRETERS", ())
    handlers.run(list(handlers.TARGETS), Workload(messages=50), rounds=1)
    table = capsys.readouterr().out
    assert all(f"| {kind} " in table for kind in ("trio", "asyncio", "def"))
    assert "fanferro was skipped: it needs Python 3.12" in table


@pytest.mark.slow
def test_the_workers_benchmark_still_runs_and_prints_its_table(capsys):
    workers.run(messages=20, rounds=1, steps=1000)
    assert "| Two workers" in capsys.readouterr().out


@pytest.mark.slow
def test_a_rolling_restart_loses_no_message_and_fails_no_request():
    result = restarts.trial(restarts.restart, 1)
    assert result.accepted
    assert (result.lost, result.failures) == (0, [])


@pytest.mark.slow
def test_a_killed_worker_loses_no_message():
    result = restarts.trial(restarts.kill, 2)
    assert result.accepted
    assert result.lost == 0
