"""A transport for a service with many hosts, such as S3, which has one for each bucket."""

from collections import Counter
from collections.abc import Awaitable, Callable

import trio

from .._services import Endpoint
from .common import Reply, Request, Transport, connection_error

# How many hosts keep their connections. A host with a request in flight always keeps them.
MAX_HOSTS = 16


class TransportsByHost:
    """Sends each request through a transport for its host, and owns those transports.

    It starts with *transport*, for *endpoint*. It calls *make* for each other host.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        transport: Transport,
        make: Callable[[Endpoint], Awaitable[Transport]],
    ) -> None:
        self._scheme = endpoint.url.scheme
        self._make = make
        # The host that was used longest ago comes first.
        self._transports = {endpoint.authority: transport}
        self._in_flight: Counter[str] = Counter()
        self._closed = False

    async def send(self, request: Request) -> Reply:
        host = request.host
        if host not in self._transports:
            made = await self._make(Endpoint.parse(f"{self._scheme}://{host}"))
            # Meanwhile `close` may have been called, or another task may have made a transport for
            # this host. A new transport has no connection yet, so it can be dropped.
            if self._closed:
                raise connection_error(host, trio.ClosedResourceError())
            self._transports.setdefault(host, made)
        transport = self._transports[host] = self._transports.pop(host)
        self._in_flight[host] += 1
        try:
            return await transport.send(request)
        finally:
            self._in_flight[host] -= 1
            if not self._in_flight[host]:
                del self._in_flight[host]
            self._close_spare()

    def close(self) -> None:
        self._closed = True
        while self._transports:
            _, transport = self._transports.popitem()
            transport.close()

    def _close_spare(self) -> None:
        spare = len(self._transports) - MAX_HOSTS
        if spare > 0:
            idle = [host for host in self._transports if host not in self._in_flight]
            for host in idle[:spare]:
                self._transports.pop(host).close()
