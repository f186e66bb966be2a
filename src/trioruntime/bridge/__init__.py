"""asyncio code, called from Trio."""

from ._bridge import AsyncioBridge

__all__ = ["AsyncioBridge"]
