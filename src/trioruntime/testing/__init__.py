"""Helpers for tests. The fixtures `local_aws`, `start` and `observations` load by themselves."""

from ._message import message
from ._observations import Observations

__all__ = ["Observations", "message"]
