"""Points every client at something other than AWS, such as `LocalAws`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import httpx


@dataclass(frozen=True, kw_only=True)
class EndpointOverride:
    """Where clients go instead of AWS: through *transport* if given, else to *endpoint_url*.

    Such a client signs with fake keys, reads none of the user's settings and starts no thread.
    Work that would go to a thread blocks instead, so that a virtual clock can't jump over it.
    """

    region: str
    endpoint_url: str
    transport: httpx.AsyncBaseTransport | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Apply to every client that is made, or first used, inside this block."""
        token = current_override.set(self)
        try:
            yield
        finally:
            current_override.reset(token)


current_override: ContextVar[EndpointOverride | None] = ContextVar("current_override", default=None)
