"""The HTTP server, fitted to the lifecycle."""

from __future__ import annotations

import dataclasses
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Unpack

import trio

from .._core.component import Component, ComponentOptions
from .._core.errors import LifecycleError
from .._core.extras import needing_extra
from .._core.health import Statistics
from .._core.logs import logger
from .._core.settings import Settings
from ._asgi import AsgiApp, Receive, Scope, Send, reply
from ._disconnect import CancelOnDisconnect
from ._health import HealthRoutes
from ._lifespan import lifespan
from ._listeners import accept, close, listening

if TYPE_CHECKING:
    from ._site import Site


class HttpServer(Component):
    """Serves *asgi_app* over HTTP/1.1, HTTP/2 and WebSockets.

    With no app it answers its App's probes, and serves the metrics of a `PrometheusMetrics` there.
    It then does so from its start until its close, all through the drain.

    Args:
        port: With 0, any free one; `port` and `url` then say which.
        cancel_on_disconnect: Whether a request is cancelled when its client leaves.
        drain_delay: The first seconds of the drain, in which it still accepts though readiness
            fails, so that a load balancer has time to notice.
        health: Whether to answer /healthz and /readyz; by default, only if there is no app.
        ssl_context: For TLS. Its ALPN protocols are set to HTTP/2 and HTTP/1.1.
        keep_alive_timeout: How long an idle connection stays. Keep it above the load balancer's.
    """

    default_name = "http"
    backend = "http"

    def __init__(
        self,
        asgi_app: AsgiApp | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        cancel_on_disconnect: bool = False,
        drain_delay: float = 0,
        health: bool | None = None,
        ssl_context: ssl.SSLContext | None = None,
        keep_alive_timeout: float = 75,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        with needing_extra("http", "HttpServer"):
            import anycorn  # noqa: F401
        self._settings = settings = Settings(f"HttpServer {self.name!r}")
        self._app = None if asgi_app is None else settings.function("asgi_app", asgi_app)
        self._host = settings.instance("host", host, str)
        self._port = settings.whole("port", port, 0, 65_535)
        self._cancels = settings.instance("cancel_on_disconnect", cancel_on_disconnect, bool)
        self._drain_delay = settings.between("drain_delay", drain_delay, 0)
        health = asgi_app is None if health is None else health
        self._health = settings.instance("health", health, bool)
        if ssl_context is not None:
            settings.instance("ssl_context", ssl_context, ssl.SSLContext)
        self._tls = ssl_context
        self._keep_alive_timeout = settings.positive("keep_alive_timeout", keep_alive_timeout)
        self._site: Site | None = None
        if options.get("shutdown_timeout") is not None:
            self._check_drain_delay()

    @property
    def port(self) -> int:
        """The port. If any free one was asked for, it is known once the server has opened."""
        if not self._port:
            raise LifecycleError(f"{self.name} has no port until it has opened")
        return self._port

    @property
    def url(self) -> str:
        """An address at which this machine reaches the server, with no '/' at its end."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        host = f"[{host}]" if ":" in host else host
        return f"{'https' if self._tls else 'http'}://{host}:{self.port}"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        from ._site import Site

        self._check_drain_delay()
        if self._tls:
            self._tls.set_alpn_protocols(["h2", "http/1.1"])
        app = self._assemble()
        async with listening(self._host, self._port) as self._listeners, lifespan(app) as state:
            self._port = self._listeners[0].socket.getsockname()[1]
            self._site = Site(
                server=self,
                app=app,
                state=state,
                tls=self._tls,
                keep_alive_timeout=self._keep_alive_timeout,
            )
            logger.info("%s is listening at %s", self.name, self.url)
            async with trio.open_nursery() as nursery:
                if self._app is None:
                    self._start_accepting(nursery)
                yield
                nursery.cancel_scope.cancel()

    async def work(self, stopping: trio.Event) -> None:
        assert self._site is not None
        if self._app is None:
            await stopping.wait()
            await trio.sleep(self._drain_delay)
            return
        async with trio.open_nursery() as nursery:
            self._start_accepting(nursery)
            await stopping.wait()
            await trio.sleep(self._drain_delay)
            close(self._listeners)
            await self._site.drain()

    def statistics(self) -> Statistics:
        """`active_jobs` counts requests and WebSockets."""
        active = self._site.active if self._site else 0
        return dataclasses.replace(super().statistics(), active_jobs=active)

    def _check_drain_delay(self) -> None:
        if self._drain_delay and self._drain_delay >= self.shutdown_timeout:
            allowed = f"less than the shutdown_timeout of {self.shutdown_timeout:g} s"
            self._settings.refuse("drain_delay", allowed, self._drain_delay)

    def _assemble(self) -> AsgiApp:
        app = self._serve_metrics if self._app is None else self._app
        app = CancelOnDisconnect(app) if self._cancels else app
        return HealthRoutes(app, self.app or self) if self._health else app

    def _start_accepting(self, nursery: trio.Nursery) -> None:
        from ._connection import Connection

        def take(stream: trio.SocketStream) -> None:
            assert self._site is not None
            nursery.start_soon(Connection(self._site, stream).serve, name=f"{self.name} connection")

        for listener in self._listeners:
            nursery.start_soon(accept, self.name, listener, take, name=f"{self.name} accept")

    async def _serve_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        members: tuple[Any, ...] = self.app.components if self.app else ()
        exporters = [member for member in members if member.backend == "prometheus"]
        if scope["type"] == "http" and scope["path"] == "/metrics" and exporters:
            await exporters[0].asgi_app(scope, receive, send)
        elif scope["type"] == "http":
            await reply(send, 404)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
