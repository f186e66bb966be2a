import pytest

from benchmarks import processes


@pytest.mark.slow
def test_the_benchmark_of_workers_still_runs_and_prints_its_table(capsys):
    processes.run(messages=4, rounds=1, steps=10)
    table = capsys.readouterr().out
    assert all(f"| {name} " in table for name in processes.WORKERS)
