"""The component that serves HTTP: its settings, and what it does at each step of its life."""

import dataclasses
import importlib
import math
import os
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import trio

from .. import Component, ComponentOptions, LifecycleError, Need, Statistics
from .._core.collector import raised_gc_threshold
from .._core.extras import needing_extra
from ..lowlevel import Validator, get_logger
from ._admission import Admission, ConnectionLimit
from ._asgi import ROUTE_KEY, AsgiApp, Receive, Scope, Send, refuse, reply, route_path
from ._health import HealthRoutes, is_probe
from ._lifespan import lifespan
from ._listeners import accept_connections, close_listeners, open_listeners
from ._proxies import TrustedProxies
from ._routes import expose_django_requests
from ._server_state import ServerState
from ._settings import Settings
from ._transport import SocketTransport
from ._watcher import CAN_WAIT_FOR_SELECTOR, open_selector

if TYPE_CHECKING:
    from ..bridge import AsyncioBridge
    from ._connection import Connection
    from ._lending.lender import Lender

logger = get_logger("trioruntime")

# A client cannot connect to a wildcard address, so `url` gives the loopback address instead.
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

# The default `drain_delay` on Kubernetes, which goes on sending traffic to a pod after SIGTERM. It
# is this many seconds, but no more than this share of the drain.
KUBERNETES_DRAIN_DELAY = 5
KUBERNETES_DRAIN_SHARE = 0.25

# How many seconds an event stream has to end by itself, once the server has stopped accepting.
EVENT_STREAM_TIME = 2

# A server has no concurrency of its own. The garbage collector is set for this many requests.
USUAL_CONCURRENCY = 250

ROOT_PATH_PATTERN = re.compile(r"(/[^/\s?#%]+)*")
ROOT_PATH_RULE = "empty, or a path such as '/api' with no '/' at its end and no percent-encoding"


class HttpServer(Component):
    """Serves *asgi_app* over HTTP/1.1, HTTP/2 and WebSockets.

    With no app it answers its App's probes, and serves the metrics of a `PrometheusMetrics` there.
    It then does so from its start until its close, all through the drain.

    Args:
        port: With 0, any free one; `port` and `url` then say which.
        cancel_on_disconnect: Whether a request is cancelled when its client leaves.
        drain_delay: The first seconds of the drain, in which it still accepts though readiness
            fails, so that a load balancer has time to notice. By default there are a few on
            Kubernetes, and none elsewhere.
        health: Whether to answer /healthz and /readyz; by default, only if there is no app.
        ssl_context: For TLS. Its ALPN protocols are set to HTTP/2 and HTTP/1.1.
        keep_alive_timeout: How long an idle connection stays. Keep it above the load balancer's.
        access_log: Whether to log each request on the logger `trioruntime.access`.
        trusted_proxies: The addresses or networks whose `X-Forwarded-For` and `X-Forwarded-Proto`
            headers set a request's client and scheme.
        root_path: The prefix that a proxy strips from each path. The app gets it back.
        max_header_bytes: The most bytes in a request's line and headers. More get a 431.
        max_body_bytes: The most bytes in a request's body. More get a 413. None is no limit.
        max_connections: The most open connections. A request on a further one gets a 503.
        ws_ping_interval: The seconds between pings on a WebSocket. None sends no ping.
        bridge: The bridge on whose asyncio loop the app and its lifespan run. List it first.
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
        drain_delay: float | None = None,
        health: bool | None = None,
        ssl_context: ssl.SSLContext | None = None,
        keep_alive_timeout: float = 75,
        access_log: bool = False,
        trusted_proxies: Iterable[str] = (),
        root_path: str = "",
        max_header_bytes: int = 64 * 1024,
        max_body_bytes: int | None = 100 * 2**20,
        max_connections: int | None = None,
        ws_ping_interval: float | None = 20,
        bridge: "AsyncioBridge | None" = None,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        # A missing extra is reported now, although anycorn is not used until the server accepts.
        with needing_extra("http", "HttpServer"):
            importlib.import_module("anycorn")
        validator = Validator(f"HttpServer {self.name!r}")
        self._validator = validator
        self._asgi_app = None if asgi_app is None else validator.function("asgi_app", asgi_app)
        self._host = validator.instance("host", host, str)
        self._port = validator.whole("port", port, 0, 65_535)
        if drain_delay is not None:
            validator.between("drain_delay", drain_delay, 0)
        self._drain_delay = drain_delay
        if health is None:
            health = asgi_app is None
        self._answers_probes = validator.instance("health", health, bool)
        if ssl_context is not None:
            validator.instance("ssl_context", ssl_context, ssl.SSLContext)
        if max_body_bytes is not None:
            validator.whole("max_body_bytes", max_body_bytes, 1)
        if max_connections is not None:
            validator.whole("max_connections", max_connections, 1)
        if ws_ping_interval is not None:
            validator.positive("ws_ping_interval", ws_ping_interval)
        validator.instance("cancel_on_disconnect", cancel_on_disconnect, bool)
        self._settings = Settings(
            cancel_on_disconnect=cancel_on_disconnect,
            ssl_context=ssl_context,
            keep_alive_timeout=validator.positive("keep_alive_timeout", keep_alive_timeout),
            access_log=validator.instance("access_log", access_log, bool),
            trusted_proxies=TrustedProxies.parse(validator, trusted_proxies),
            root_path=validator.matching("root_path", root_path, ROOT_PATH_PATTERN, ROOT_PATH_RULE),
            max_header_bytes=validator.whole("max_header_bytes", max_header_bytes, 256),
            max_body_bytes=max_body_bytes or math.inf,
            max_connections=max_connections or math.inf,
            ws_ping_interval=ws_ping_interval,
        )
        self._bridge = bridge
        self._given_app = asgi_app
        if bridge is not None:
            # A server without a bridge does not pay for importing asyncio.
            from ._bridged import on_bridge

            self._asgi_app = on_bridge(validator, bridge, asgi_app)
        self._connections: set[Connection] = set()
        # These two are set by `open`.
        self._listeners: Sequence[trio.SocketListener] = ()
        self._server_state: ServerState | None = None
        # A timeout that is inherited from the App is not known yet. The App checks it under a grace
        # period, and `open` does otherwise.
        if options.get("shutdown_timeout") is not None:
            self.check_timeouts()

    @property
    def port(self) -> int:
        """The port. If any free one was asked for, it is known once the server has opened."""
        if not self._port:
            raise LifecycleError(f"{self.name} has no port until it has opened")
        return self._port

    @property
    def url(self) -> str:
        """An address at which this machine reaches the server, with no '/' at its end."""
        scheme = "https" if self._settings.ssl_context else "http"
        host = LOOPBACK_FOR_WILDCARD.get(self._host, self._host)
        if ":" in host:
            host = f"[{host}]"  # A URL puts an IPv6 address in brackets.
        return f"{scheme}://{host}:{self.port}"

    def describe_needs(self) -> Iterator[Need | Component]:
        yield Need("port", f"{self._port} on {self._host}")
        if self._bridge is not None:
            yield self._bridge

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self.check_timeouts()
        if self._bridge is not None:
            # The error of a bridge that is not open would be taken for an app without a lifespan.
            self._bridge._require_loop()
        if self._settings.ssl_context:
            self._settings.ssl_context.set_alpn_protocols(["h2", "http/1.1"])
        if self.is_observed:
            expose_django_requests(self._given_app)
        app = self._with_probes(self._serve_metrics if self._asgi_app is None else self._asgi_app)
        # The port is bound first, so that a busy one fails the start before the app's startup runs.
        async with (
            open_listeners(self._host, self._port) as self._listeners,
            lifespan(app) as lifespan_state,
            open_selector() as selector,
        ):
            self._port = self._listeners[0].socket.getsockname()[1]
            self._server_state = ServerState(self, self._settings, app, lifespan_state, selector)
            logger.info("%s is listening at %s", self.name, self.url)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._server_state.next_turn.run, name=f"{self.name} flush")
                # A server with no app answers probes while the other components start and drain.
                # So it accepts here, and not in `work`.
                if self._asgi_app is None:
                    self._start_accepting(nursery, None)
                yield
                nursery.cancel_scope.cancel()

    async def work(self, stopping: trio.Event) -> None:
        assert self._server_state is not None
        if self._asgi_app is None:
            await stopping.wait()
            # This server accepts until it closes, so it has no need of a delay by default.
            await trio.sleep(self._drain_delay or 0)
            return
        with raised_gc_threshold(USUAL_CONCURRENCY):
            await self._serve_until(stopping)

    async def _serve_until(self, stopping: trio.Event) -> None:
        assert self._server_state is not None
        async with self._open_lender() as lender, trio.open_nursery() as background:
            # The connections run in this nursery, so `work` returns when the last one has closed.
            async with trio.open_nursery() as connections:
                self._start_accepting(connections, lender)
                await stopping.wait()
                await trio.sleep(self._choose_drain_delay())
                close_listeners(self._listeners)
                # A connection whose task has not begun learns of the drain from this event alone.
                self._server_state.draining.set()
                for connection in self._connections:
                    connection.drain()
                if lender is not None:
                    lender.recall_all()
                background.start_soon(self._end_event_streams, lender)
            background.cancel_scope.cancel()

    def statistics(self) -> Statistics:
        """`active_jobs` counts requests and WebSockets."""
        active = len(self._server_state.active_requests) if self._server_state else 0
        return dataclasses.replace(super().statistics(), active_jobs=active)

    def check_timeouts(self) -> None:
        """Refuse a `drain_delay` that would take up the whole drain."""
        if self._drain_delay and self._drain_delay >= self.shutdown_timeout:
            allowed = f"less than the shutdown_timeout of {self.shutdown_timeout:g} s"
            allowed += " (which a grace_period sets, if it is not given)"
            self._validator.refuse("drain_delay", allowed, self._drain_delay)

    def _choose_drain_delay(self) -> float:
        if self._drain_delay is not None:
            return self._drain_delay
        if not os.environ.get("KUBERNETES_SERVICE_HOST"):
            return 0
        return min(KUBERNETES_DRAIN_DELAY, self.shutdown_timeout * KUBERNETES_DRAIN_SHARE)

    async def _end_event_streams(self, lender: "Lender | None") -> None:
        """End event streams until cancelled. A request may begin one at any time in the drain."""
        while True:
            await trio.sleep(EVENT_STREAM_TIME)
            for connection in self._connections:
                connection.end_event_streams()
            if lender is not None:
                lender.end_event_streams()

    def _open_lender(self) -> "AbstractAsyncContextManager[Lender | None]":
        if self._bridge is None or not CAN_WAIT_FOR_SELECTOR:
            return nullcontext()
        from ._lending.lender import open_lender

        state = self._server_state
        assert state is not None
        assert self._given_app is not None
        probes = None
        if isinstance(state.app, HealthRoutes):
            probes = partial(is_probe, state.app, self._settings.root_path)
        return open_lender(state, self._bridge, self._given_app, probes)

    def _with_probes(self, app: AsgiApp) -> AsgiApp:
        # `self.app` is the App that this component belongs to, if any.
        return HealthRoutes(app, self.app or self) if self._answers_probes else app

    def _start_accepting(self, nursery: trio.Nursery, lender: "Lender | None") -> None:
        # These modules need the `http` extra, and the rest of this package must work without it.
        from ._anycorn import protocol_settings
        from ._connection import Connection

        state = self._server_state
        assert state is not None
        settings = protocol_settings(state)
        # Probes are answered past the limit, or a busy server would be restarted as a dead one.
        busy_app = self._with_probes(lambda scope, receive, send: refuse(scope, send, 503))
        limit = ConnectionLimit(self.name, self._settings.max_connections, state.app, busy_app)

        def start_connection(stream: trio.SocketStream) -> None:
            if limit.is_overrun:
                limit.log_refusal()
                stream.socket.close()
                return
            transport = SocketTransport(stream, self._settings.ssl_context)
            connection = Connection(state, settings, transport, Admission(limit), lender)
            nursery.start_soon(connection.serve, self._connections, name=f"{self.name} connection")

        name = f"{self.name} accept"
        for listener in self._listeners:
            nursery.start_soon(accept_connections, self.name, listener, start_connection, name=name)

    async def _serve_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Act as the ASGI app of a server that was given none."""
        members: tuple[Any, ...] = self.app.components if self.app else ()
        exporters = [member for member in members if _is_exporter(member)]
        if scope["type"] == "http" and route_path(scope) == "/metrics" and exporters:
            scope[ROUTE_KEY] = "/metrics"
            await exporters[0].asgi_app(scope, receive, send)
        elif scope["type"] == "http":
            await reply(send, 404)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})


def _is_exporter(component: Component) -> bool:
    """Say whether *component* has an ASGI app that serves Prometheus metrics."""
    # An `asgi_app` alone is not enough, since it may be an app that must not be on this port.
    if not callable(getattr(component, "asgi_app", None)):
        return False
    has_registry = hasattr(getattr(component, "registry", None), "collect")
    # An exporter that does not expose its registry can identify itself by its backend.
    return has_registry or component.backend == "prometheus"
