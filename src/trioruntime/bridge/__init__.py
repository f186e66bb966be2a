"""Call asyncio code from Trio, or run an App inside an asyncio program."""

from ._bridge import AsyncioBridge
from ._guest import running_in_asyncio

__all__ = ["AsyncioBridge", "running_in_asyncio"]
