"""Liveness and readiness routes."""

import re
from collections.abc import Iterable, Iterator, Sequence

import trio

from .. import App, Component, Health, State, Status
from ..lowlevel import Validator
from ._asgi import ROUTE_KEY, AsgiApp, Receive, Scope, Send, reply, route_path

# What the liveness and readiness paths must look like, and how an error describes that.
PATH_PATTERN = re.compile(r"(/[^/\s?#]+)+")
PATH_RULE = "an absolute path, with no '/' at its end"

# The states in which a component passes the liveness probe. It passes while it starts and stops,
# or an orchestrator would kill the process in the middle of either.
LIVE_STATES = (State.STARTING, State.RUNNING, State.STOPPING)


class HealthRoutes:
    """ASGI middleware that answers probes for *components*, and passes on everything else.

    Liveness looks only at states. Readiness runs every check side by side, within *timeout*.
    Adding `/<name>` to either path asks about one component.
    """

    def __init__(
        self,
        asgi_app: AsgiApp,
        *components: Component,
        liveness_path: str = "/healthz",
        readiness_path: str = "/readyz",
        timeout: float = 1.0,
    ) -> None:
        validator = Validator("HealthRoutes")
        self.app = validator.function("asgi_app", asgi_app)
        self._liveness_path = validator.matching(
            "liveness_path", liveness_path, PATH_PATTERN, PATH_RULE
        )
        self._readiness_path = validator.matching(
            "readiness_path", readiness_path, PATH_PATTERN, PATH_RULE
        )
        self._timeout = validator.positive("timeout", timeout)
        self._components = [
            validator.instance("each component", component, Component) for component in components
        ]
        if liveness_path == readiness_path:
            validator.refuse("readiness_path", "different from liveness_path", readiness_path)
        if not components:
            validator.refuse("components", "one or more", components)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        route, components = self._match(scope["path"])
        if not components and scope.get("root_path"):
            route, components = self._match(route_path(scope))
        if not components:
            await self.app(scope, receive, send)
            return
        scope[ROUTE_KEY] = route if components is self._components else route + "/{name}"
        if scope["method"] not in ("GET", "HEAD"):
            await reply(send, 405)
        elif route == self._liveness_path:
            results = [_check_liveness(component) for component in components]
            await _send_results(send, components, results)
        else:
            results = await self._check_readiness(components)
            await _send_results(send, components, results)

    def _match(self, path: str) -> tuple[str, Sequence[Component]]:
        """Return the probe's path and the components it asks about, or none if it is no probe."""
        if path in (self._liveness_path, self._readiness_path):
            return path, self._components
        route, _, name = path.rpartition("/")
        if route in (self._liveness_path, self._readiness_path):
            # If nested Apps have components of the same name, the outermost one is meant.
            for component in _walk_breadth_first(self._components):
                if component.name == name:
                    return route, [component]
        return "", ()

    async def _check_readiness(self, components: Sequence[Component]) -> list[Health]:
        results: dict[Component, Health] = {}

        async def probe(component: Component) -> None:
            results[component] = await component.health(timeout=self._timeout)

        async with trio.open_nursery() as nursery:
            for component in components:
                nursery.start_soon(probe, component)
        return [results[component] for component in components]


def is_probe(routes: HealthRoutes, root_path: str, scope: Scope) -> bool:
    """Say whether *routes* will answer a request whose path does not have *root_path* yet."""
    path = scope["path"]
    return bool(routes._match(path)[1] or (root_path and routes._match(root_path + path)[1]))


def _members(component: Component) -> Sequence[Component]:
    return component.components if isinstance(component, App) else ()


def _walk_breadth_first(components: Iterable[Component]) -> Iterator[Component]:
    """Yield *components*, then their members, level by level."""
    while level := list(components):
        yield from level
        components = [member for parent in level for member in _members(parent)]


def _check_liveness(component: Component) -> Health:
    status = Status.UP if component.state in LIVE_STATES else Status.DOWN
    members = {member.name: _check_liveness(member) for member in _members(component)}
    return Health(status=status, state=component.state, components=members)


async def _send_results(send: Send, components: Sequence[Component], results: list[Health]) -> None:
    """Respond with the worst status. In the details, an App is replaced by its members."""
    details: dict[str, Status] = {}
    for component, health in zip(components, results, strict=True):
        listed = health.components or {component.name: health}
        for name, listed_health in listed.items():
            details[name] = listed_health.status
    status = Status.worst(health.status for health in results)
    http_status = 200 if status is Status.UP else 503
    await reply(send, http_status, {"status": status, "details": details})
