import pytest

from trioruntime.bridge import LoopKind
from trioruntime.bridge._loops import TRIO_ASYNCIO_RUNS


def use_loop(monkeypatch, kind):
    """Make *kind* the default loop of every bridge and `Database`, whatever the clock."""
    if kind == "trio" and not TRIO_ASYNCIO_RUNS:
        pytest.skip("trio-asyncio doesn't run on this Python")
    monkeypatch.setattr("trioruntime.bridge._loops._kind_for_clock", lambda: LoopKind(kind))
