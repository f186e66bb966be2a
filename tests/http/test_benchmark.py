import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_of_servers_still_runs_and_prints_its_table():
    arguments = "-c trioruntime-cancel -c trioruntime-bridge -c floor --app waiting --rounds 1"
    arguments += " --requests 50 --warm-up 5"
    command = [sys.executable, "-m", "benchmarks.serve", *arguments.split()]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    assert "| waiting | trioruntime-cancel |" in output
    assert "| waiting | trioruntime-bridge |" in output
    assert "| waiting | floor " in output
