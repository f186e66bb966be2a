import sys

import pytest

from benchmarks import celery_tasks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_benchmark_still_runs_and_prints_its_table(monkeypatch, capsys):
    monkeypatch.setattr(celery_tasks, "WARM_UP_TASKS", 1)
    celery_tasks.run(tasks=10, rounds=1)
    table = capsys.readouterr().out
    assert all(f"| {name} " in table for name in celery_tasks.CONTENDERS)
