"""The switch that points every client at something other than AWS."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import httpx


@dataclass(frozen=True, kw_only=True)
class StandIn:
    """Where clients go instead of AWS: through *transport* if given, else to *endpoint_url*.

    Such a client signs with dummy keys, reads none of the user's settings and starts no thread.
    """

    region: str
    endpoint_url: str
    transport: httpx.AsyncBaseTransport | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Apply to every client that is made, or first used, inside this block."""
        token = current_stand_in.set(self)
        try:
            yield
        finally:
            current_stand_in.reset(token)


current_stand_in: ContextVar[StandIn | None] = ContextVar("current_stand_in", default=None)
