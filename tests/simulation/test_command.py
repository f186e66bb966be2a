import subprocess
import sys

import pytest

from tests.simulation.mutants import ROOT

# From Python 3.14, a pool's processes are not forked from their parent.
WITHOUT_FORK = """
import multiprocessing, runpy
multiprocessing.set_start_method("forkserver")
runpy.run_module("tests.simulation", run_name="__main__", alter_sys=True)
"""


@pytest.mark.slow
def test_the_command_runs_in_processes_that_are_not_forked():
    command = [sys.executable, "-c", WITHOUT_FORK, "--schedules=8"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, check=False)
    assert run.stdout.startswith("8 schedules of "), run.stderr
