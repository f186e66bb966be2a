"""What the connections of one server share."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anycorn.config import Config
from anycorn.worker_context import WorkerContext

from .._core.component import Component
from .._core.states import State
from ._asgi import AsgiApp

if TYPE_CHECKING:
    from ._connection import Connection


def anycorn_config() -> Config:
    config = Config()
    config.errorlog = None
    config.include_server_header = False
    config.keep_alive_max_requests = 2**30  # At this count, HTTP/2 drops the requests in flight.
    return config


@dataclass(kw_only=True)
class Site:
    """*state* is the lifespan's. *active* counts the requests and WebSockets that are running."""

    server: Component
    app: AsgiApp
    state: dict[str, Any]
    tls: ssl.SSLContext | None
    keep_alive_timeout: float
    config: Config = field(default_factory=anycorn_config)
    context: WorkerContext = field(default_factory=lambda: WorkerContext(None))
    connections: set[Connection] = field(default_factory=set)
    active: int = 0

    @property
    def stopping(self) -> bool:
        return self.server.state is State.STOPPING

    @property
    def draining(self) -> bool:
        return self.context.terminated.is_set()

    async def drain(self) -> None:
        """Close the connections that are idle, and each of the others when it becomes so."""
        await self.context.terminated.set()
        for connection in self.connections:
            connection.drain()
