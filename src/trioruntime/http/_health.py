"""Liveness and readiness routes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import trio

from .. import App, Component, Health, State, Status
from .._core.workers import Answer, this_process
from ..lowlevel import Validator
from ._asgi import ROUTE_KEY, AsgiApp, Receive, Scope, Send, reply, route_path

# What the liveness and readiness paths must look like, and how an error describes that.
PATH_PATTERN = re.compile(r"(/[^/\s?#]+)+")
PATH_RULE = "an absolute path, with no '/' at its end"

# The states in which a component passes the liveness probe. It passes while it starts and stops,
# or an orchestrator would kill the process in the middle of either.
LIVE_STATES = (State.STARTING, State.RUNNING, State.STOPPING)

# The seconds that another worker process has to answer, beyond the time for its checks.
WORKER_TIMEOUT = 1

# The status of a probe, and that of each component in its details.
Summary = tuple[Status, dict[str, Status]]


class HealthRoutes:
    """ASGI middleware that answers probes for *components*, and passes on everything else.

    Liveness looks only at states. Readiness runs every check side by side, within *timeout*.
    Adding `/<name>` to either path asks about one component. Under `--workers`, each answer
    covers every worker.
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
            return
        is_liveness = route == self._liveness_path
        timeout = 0 if is_liveness else self._timeout
        probe = _probe_liveness if is_liveness else partial(_probe_readiness, timeout)
        worker = this_process.worker
        if worker and (
            answers := await worker.ask_all(probe, components, timeout + WORKER_TIMEOUT)
        ):
            status, details = _combine(answers, if_absent=Status.UP if is_liveness else Status.DOWN)
        else:
            status, details = await probe(*components)
        await reply(
            send, 200 if status is Status.UP else 503, {"status": status, "details": details}
        )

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


async def _probe_liveness(*components: Component) -> Summary:  # noqa: ASYNC124
    return _summarize(components, [_check_liveness(component) for component in components])


async def _probe_readiness(timeout: float, *components: Component) -> Summary:
    results: dict[Component, Health] = {}

    async def probe(component: Component) -> None:
        results[component] = await component.health(timeout=timeout)

    async with trio.open_nursery() as nursery:
        for component in components:
            nursery.start_soon(probe, component)
    return _summarize(components, [results[component] for component in components])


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


def _summarize(components: Sequence[Component], results: list[Health]) -> Summary:
    """Return the worst status. In the details, an App is replaced by its members."""
    details: dict[str, Status] = {}
    for component, health in zip(components, results, strict=True):
        listed = health.components or {component.name: health}
        for name, listed_health in listed.items():
            details[name] = listed_health.status
    return Status.worst(health.status for health in results), details


def _combine(answers: list[Answer[Summary]], *, if_absent: Status) -> Summary:
    """Return the worst of the workers' answers. The details name one whose silence counts."""
    status, details = Status.UP, dict[str, Status]()
    for answer in [each for each in answers if not each.is_excused] or answers:
        missing = Status.TIMEOUT if answer.timed_out else if_absent
        named = {} if missing is Status.UP else {f"worker-{answer.slot}": missing}
        own_status, own_details = answer.value or (missing, named)
        status = Status.worst([status, own_status])
        for name, each in own_details.items():
            details[name] = Status.worst([details.get(name, each), each])
    return status, details
