"""The tag that names a request's route in metrics: a template, and never the request's own path."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ._asgi import ROUTE_KEY, Scope

# A server gives out this many different templates. Any further one is replaced by `OTHER`.
MAX_ROUTES = 200
OTHER = "other"
UNMATCHED = "unmatched"

# How many layers of middleware, or of mounts, are followed. An app may be mounted inside itself.
MAX_DEPTH = 30

DJANGO_REQUEST_KEY = "trioruntime.django_request"
DJANGO_PARAMETER = re.compile(r"(?<!\?P)<(?:\w+:)?(\w+)>")

# A route's pattern, methods and template, and itself if it has an app. A `Host` has no pattern.
Entry = tuple[re.Pattern[str] | None, set[str] | None, str, Any]


class RouteTags:
    """Tags the requests of one server."""

    def __init__(self) -> None:
        self._given = {UNMATCHED}
        # The key is an app's `id`, which no other object can get while the value holds the app.
        self._tables: dict[int, tuple[object, list[Entry]]] = {}

    def of(self, scope: Scope) -> str:
        """Return the tag of a request whose app has returned."""
        template = UNMATCHED
        request = scope.pop(DJANGO_REQUEST_KEY, None)
        if ROUTE_KEY in scope:
            template = str(scope[ROUTE_KEY])
        elif request is not None and request.resolver_match is not None:
            template = "/" + DJANGO_PARAMETER.sub(r"{\1}", request.resolver_match.route).lstrip("^")
        elif router := scope.get("router") or scope.get("app"):
            path, root = scope["path"], scope.get("app_root_path", scope["root_path"])
            path = path[len(root) :] if root and path.startswith(root + "/") else path
            template = getattr(scope.get("route"), "path_format", "")
            # The innermost route lacks the prefix of any mount or router, which holds a slash.
            if "app_root_path" in scope or not 0 < template.count("/") == path.count("/"):
                template = self._match(router, scope, path, ()) or UNMATCHED
        if template not in self._given and len(self._given) > MAX_ROUTES:
            return OTHER
        self._given.add(template)
        return template

    def _match(self, app: object, scope: Scope, path: str, mounts: Sequence[str]) -> str:
        """Route *path* as Starlette does. Return the template, or nothing."""
        if (known := self._tables.get(id(app))) is None:
            if len(self._tables) > MAX_ROUTES:
                self._tables.clear()
            known = self._tables[id(app)] = app, list(_entries(app))
        table = known[1]
        if mounts and (not table or len(mounts) > MAX_DEPTH):
            return "".join(mounts) + "/{path}"
        with_another_method = ""
        for pattern, methods, template, mounted in table:
            if pattern is None:
                if mounted.matches(scope)[1]:
                    return self._match(mounted, scope, path, [*mounts, ""])
            elif found := pattern.match(path):
                if mounted is not None:
                    return self._match(mounted, scope, "/" + found["path"], [*mounts, template])
                if not methods or scope.get("method") in methods:
                    return "".join(mounts) + template
                with_another_method = with_another_method or "".join(mounts) + template
        return with_another_method


def expose_django_requests(app: object) -> None:
    """Have a Django app put each request in its scope, because only the request has the route."""

    def make_request(request_class: Any, scope: Scope, body: object) -> object:
        request = scope[DJANGO_REQUEST_KEY] = request_class(scope, body)
        return request

    handler_class = getattr(sys.modules.get("django.core.handlers.asgi"), "ASGIHandler", ())
    for layer in _layers(app):
        if isinstance(layer, handler_class):
            layer.request_class = partial(make_request, layer.request_class)


def _layers(app: Any) -> Iterator[Any]:
    """Yield *app*, and then the app inside each middleware."""
    for _ in range(MAX_DEPTH):
        yield app
        app = getattr(app, "app", None) or getattr(app, "application", None)


def _entries(app: object) -> Iterator[Entry]:
    found = (getattr(layer, "routes", None) for layer in _layers(app))
    # FastAPI's function replaces an included router by its routes, with their prefixes.
    expand: Any = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in expand(next((routes for routes in found if routes and type(routes) is list), [])):
        if hasattr(route, "host_regex"):
            yield None, None, "", route
        elif hasattr(route, "path_regex") and hasattr(route, "routes"):
            yield route.path_regex, None, route.path_format.removesuffix("/{path}"), route
        elif hasattr(route, "path_regex"):
            yield route.path_regex, getattr(route, "methods", None), route.path_format, None
