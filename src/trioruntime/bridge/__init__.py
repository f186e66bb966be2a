"""asyncio code, called from Trio; and an App, hosted by asyncio."""

from ._bridge import AsyncioBridge
from ._hosting import running_in_asyncio

__all__ = ["AsyncioBridge", "running_in_asyncio"]
