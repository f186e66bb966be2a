"""Helpers for tests. The fixtures `local_aws`, `start` and `observations` load by themselves."""

from ._faults import run_with_faults
from ._message import message
from ._observations import Observations

__all__ = ["Observations", "message", "run_with_faults"]
