"""Points every client at something other than AWS, such as `LocalAws`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import httpx
import trio

# `LocalAws` applies no policy to a request under this path, with which the command line sets it up
# and sends to it. No bucket's name begins with an underscore.
OPERATOR_PATH = "/_operator"


@dataclass(frozen=True, kw_only=True)
class EndpointOverride:
    """Where clients go instead of AWS: through *transport* if given, else to *endpoint_url*.

    Such a client signs with fake keys, reads none of the user's settings and starts no thread.
    Work that would go to a thread blocks instead, so that a virtual clock can't jump over it.

    Attributes:
        trio_token: Returns the token of the Trio run that is using *transport*, if one is.
    """

    region: str
    endpoint_url: str
    transport: httpx.AsyncBaseTransport | None = None
    trio_token: Callable[[], trio.lowlevel.TrioToken | None] = lambda: None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Apply to every client that is made, or first used, inside this block."""
        token = current_override.set(self)
        _installed.append(self)
        try:
            yield
        finally:
            _installed.remove(self)
            current_override.reset(token)


current_override: ContextVar[EndpointOverride | None] = ContextVar("current_override", default=None)

# Those that are installed in any context, oldest first.
_installed: list[EndpointOverride] = []


def override_for_thread() -> EndpointOverride | None:
    """Return the current override, or else the latest, since a new thread inherits no context."""
    return current_override.get() or next(iter(_installed[-1:]), None)
