"""Call asyncio code from Trio, or run an App inside an asyncio program."""

from ._bridge import AsyncioBridge
from ._guest import running_in_asyncio
from ._loops import LoopKind

__all__ = ["AsyncioBridge", "LoopKind", "running_in_asyncio"]
