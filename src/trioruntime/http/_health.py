"""Liveness and readiness routes."""

import re
from collections.abc import Iterable, Iterator, Sequence

import trio

from .._core.app import App
from .._core.component import Component
from .._core.health import Health, Status, worst
from .._core.settings import Settings
from .._core.states import State
from ._asgi import AsgiApp, Receive, Scope, Send, reply

PATH = re.compile(r"(/[^/\s?#]+)+")
PATH_RULE = "an absolute path, with no '/' at its end"
ALIVE = (State.STARTING, State.RUNNING, State.STOPPING)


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
        settings = Settings("HealthRoutes")
        self.app = settings.function("asgi_app", asgi_app)
        self._liveness = settings.matching("liveness_path", liveness_path, PATH, PATH_RULE)
        self._readiness = settings.matching("readiness_path", readiness_path, PATH, PATH_RULE)
        self._timeout = settings.positive("timeout", timeout)
        self._components = [settings.instance("each component", c, Component) for c in components]
        if liveness_path == readiness_path:
            settings.refuse("readiness_path", "different from liveness_path", readiness_path)
        if not components:
            settings.refuse("components", "one or more", components)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, components = self._match(scope["path"]) if scope["type"] == "http" else ("", ())
        if not components:
            await self.app(scope, receive, send)
        elif scope["method"] not in ("GET", "HEAD"):
            await reply(send, 405)
        elif route == self._liveness:
            await _answer(send, components, [_liveness(each) for each in components])
        else:
            await _answer(send, components, await self._check(components))

    def _match(self, path: str) -> tuple[str, Sequence[Component]]:
        if path in (self._liveness, self._readiness):
            return path, self._components
        route, _, name = path.rpartition("/")
        if route in (self._liveness, self._readiness):
            return route, [each for each in _family(self._components) if each.name == name][:1]
        return "", ()

    async def _check(self, components: Sequence[Component]) -> list[Health]:
        found: dict[Component, Health] = {}

        async def probe(component: Component) -> None:
            found[component] = await component.health(timeout=self._timeout)

        async with trio.open_nursery() as nursery:
            for component in components:
                nursery.start_soon(probe, component)
        return [found[component] for component in components]


def _members(component: Component) -> Sequence[Component]:
    return component.components if isinstance(component, App) else ()


def _family(components: Iterable[Component]) -> Iterator[Component]:
    """Yield *components*, then their members, level by level."""
    while level := list(components):
        yield from level
        components = [member for each in level for member in _members(each)]


def _liveness(component: Component) -> Health:
    status = Status.UP if component.state in ALIVE else Status.DOWN
    members = {member.name: _liveness(member) for member in _members(component)}
    return Health(status=status, state=component.state, components=members)


async def _answer(send: Send, components: Sequence[Component], found: list[Health]) -> None:
    details = {
        name: each.status
        for component, health in zip(components, found, strict=True)
        for name, each in (health.components or {component.name: health}).items()
    }
    status = worst(health.status for health in found)
    await reply(send, 200 if status is Status.UP else 503, {"status": status, "details": details})
