"""The outbox's benchmark runs. It fails by itself unless every row is sent once and deleted."""

import pytest

from benchmarks import outbox
from tests.postgres_server import find_programs


@pytest.mark.slow
@pytest.mark.skipif(not find_programs(), reason="PostgreSQL is not installed")
def test_the_benchmark_still_runs_and_prints_each_table(capsys):
    outbox.run(["delay", "fifo", "poll"], commits=2, rows=50, future_rows=100, rounds=1)
    tables = capsys.readouterr().out
    assert all(column in tables for column in ("99th percentile ms", "Rows/s", "Future rows"))
