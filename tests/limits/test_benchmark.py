"""The limits' benchmark runs. It fails by itself unless every message is deleted."""

import pytest

from benchmarks import limits
from tests.postgres_server import find_programs


@pytest.mark.slow
@pytest.mark.skipif(not find_programs(), reason="PostgreSQL is not installed")
def test_the_benchmark_still_runs_and_prints_its_table(capsys):
    limits.run(["Keyed"], messages=50, rounds=1)
    assert "| Keyed " in capsys.readouterr().out
