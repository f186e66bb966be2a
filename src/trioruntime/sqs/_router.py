"""Choosing a handler by the message's type."""

from collections.abc import Mapping
from typing import Any

import msgspec

from .._core.errors import ConfigError
from .._core.settings import Settings
from ._bodies import BOM, DecodeError
from ._handlers import Handler, Route, route_to
from ._unwrap import open_sns, refuse_pointer
from ._wire import Received


class Router:
    """A handler for a `Consumer` that picks one of *handlers* by a body *field* or an *attribute*.

    Each handler has its own annotation, and may be async, a `def` or another `Router`. If the
    message came in an SNS envelope, the type is also looked for inside that. A message of no known
    type goes to *default*, and without one it fails.
    """

    def __init__(
        self,
        handlers: "Mapping[str, Handler | Router]",
        *,
        field: str | None = None,
        attribute: str | None = None,
        default: "Handler | Router | None" = None,
    ) -> None:
        settings = Settings("Router")
        if (field is None) == (attribute is None):
            raise ConfigError("Router: give either field= or attribute=, to say where the type is")
        if not (isinstance(handlers, Mapping) and handlers):
            settings.refuse("handlers", "a dict with one or more entries", handlers)
        self._place = "attribute" if field is None else "field"
        self._name = settings.instance(self._place, field or attribute or "", str)
        self._routes = {
            settings.instance("each type", kind, str): _route(handler, f"Router's {kind!r}")
            for kind, handler in handlers.items()
        }
        self._default = None if default is None else _route(default, "Router's default")
        typed = msgspec.defstruct(
            "Typed", [("kind", str | int | None, None)], rename={"kind": self._name}
        )
        self._decode_typed = msgspec.json.Decoder(typed).decode

    def select(self, received: Received) -> Route:
        """For the consumer: the route of one message."""
        kind = self._type_in(received.body, received.attribute_values())
        if kind not in self._routes and (sns := open_sns(received.body, received)).topic_arn:
            kind = self._type_in(sns.message, sns.attributes)
            if inner := self._routes.get(kind or ""):
                return inner.select(received).inside_sns()
        if route := self._routes.get(kind or "", self._default):
            return route.select(received)
        refuse_pointer(received.body)
        known = ", ".join(map(repr, self._routes))
        problem = "is missing" if kind is None else f"is none of {known}"
        raise DecodeError(f"the {self._place} {self._name!r} {problem}, and there is no default")

    def _type_in(self, body: str, attributes: Mapping[str, str | bytes]) -> str | None:
        found: Any = attributes.get(self._name)
        if self._place == "field":
            try:
                [found] = msgspec.structs.astuple(self._decode_typed(body.removeprefix(BOM)))
            except (msgspec.DecodeError, RecursionError):
                found = None
        return str(found) if isinstance(found, str | int) else None


def _route(handler: "Handler | Router", subject: str) -> Route | Router:
    return handler if isinstance(handler, Router) else route_to(handler, Settings(subject))
