import subprocess
import sys
from pathlib import Path


def test_the_consume_benchmark_still_runs_and_prints_its_table():
    arguments = "-m benchmarks.consume --messages 50 --rounds 1 -c trioruntime -c floor"
    command, root = [sys.executable, *arguments.split()], Path(__file__).parents[1]
    table = subprocess.check_output(command, cwd=root, text=True)
    assert "| trioruntime" in table
    assert "| floor" in table
