"""How a message reaches a user's handler.

When a consumer is made, `route_to` reads the signature of its handler and returns a `Route`. A
`Router` holds one route for each type of message. For each message, the consumer calls `select` on
either to get the route, decodes the body with it, and calls its handler.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgspec

from .. import ConfigError
from ..lowlevel import Validator
from .decoders import DecodeError, Decoder, type_name
from .envelopes import Sns, Unwrapper, open_sns, refuse_bare_pointer, refuse_pointer, unwrapper_for
from .json import json_decoder
from .message import Message
from .signature import HandlerSignature, is_form_of
from .wire import Received

Handler = Callable[[Any], Any]

# This is an attribute of the handler, so that a decorator with `functools.wraps` keeps it.
SCOPE_MARK = "_keyed_in_queue_scope"


class CallNext(Protocol):
    """Runs the rest of the middleware and the handler, for the same message unless given one."""

    async def __call__(self, message: Any = ..., /) -> None: ...


Middleware = Callable[[Any, CallNext], Awaitable[object]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """A handler, and how to turn a raw body into its argument.

    Attributes:
        is_async, wants_message: As in `HandlerSignature`.
        decode: Turns a raw body into the type that the handler asks for.
        opens_sns: Whether `decode` expects that the body may be an SNS envelope.
    """

    handler: Handler
    is_async: bool
    wants_message: bool
    decode: Unwrapper
    opens_sns: bool

    def select(self, received: Received) -> "Route":
        """Return this route. With this method, a route can be used wherever a `Router` can."""
        return self

    def _leaves(self) -> Iterator["Route"]:
        yield self

    def inside_sns(self) -> "Route":
        """Return the route to the same handler for a message that came in an SNS envelope."""
        if self.opens_sns:
            return self

        def decode(body: str, received: Received) -> Any:
            return self.decode(open_sns(body, received).message, received)

        return replace(self, decode=decode, opens_sns=True)

    def argument(self, given: Message[Any] | list[Message[Any]]) -> Any:
        """Return what to pass to the handler for one message, or for a batch of them."""
        if self.wants_message:
            return given
        if isinstance(given, list):
            return [message.body for message in given]
        return given.body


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
        validator = Validator("Router")
        if (field is None) == (attribute is None):
            raise ConfigError("Router: give either field= or attribute=, to say where the type is")
        if not (isinstance(handlers, Mapping) and handlers):
            validator.refuse("handlers", "a dict with one or more entries", handlers)
        # Where a message states its type: in the field, or in the attribute, named `_key`.
        self._place = "attribute" if field is None else "field"
        self._key = validator.instance(self._place, field or attribute or "", str)
        self._routes: dict[str, Route | Router] = {}
        for kind, handler in handlers.items():
            validator.instance("each type", kind, str)
            self._routes[kind] = _route_or_router(handler, f"Router's {kind!r}")
        self._default = None if default is None else _route_or_router(default, "Router's default")
        _refuse_shared_scope(route.handler for route in self._leaves())
        # A struct with only that one field lets msgspec skip the rest of the body.
        type_field = msgspec.defstruct(
            "TypeField", [("kind", str | int | None, None)], rename={"kind": self._key}
        )
        self._decode_type_field = json_decoder(type_field)

    def select(self, received: Received) -> Route:
        """For the consumer: return the route of one message, or raise `DecodeError`."""
        kind = self._type_in(received.body, received.attribute_values())
        inner = received.body
        if kind not in self._routes:
            sns = open_sns(received.body, received)
            # Only an envelope names a topic. A raw delivery has nothing more to look inside.
            if sns.topic_arn:
                inner = sns.message
                kind = self._type_in(sns.message, sns.attributes)
                if route := self._routes.get(kind or ""):
                    return route.select(received).inside_sns()
        if route := self._routes.get(kind or "", self._default):
            return route.select(received)
        # A pointer to S3 has no type field either, and its own error is the more useful one.
        refuse_pointer(inner)
        refuse_bare_pointer(inner, received)
        known = ", ".join(map(repr, self._routes))
        # The type that was found is part of the message, so the error does not quote it.
        problem = "is missing" if kind is None else f"is none of {known}"
        raise DecodeError(f"the {self._place} {self._key!r} {problem}, and there is no default")

    def _leaves(self) -> Iterator[Route]:
        """Yield every route that `select` can choose."""
        for route in (*self._routes.values(), self._default):
            if route is not None:
                yield from route._leaves()

    def _type_in(self, body: str, attributes: Mapping[str, str | bytes]) -> str | None:
        """Return the type that a message states, as text, or `None` if it states none."""
        if self._place == "attribute":
            kind = attributes.get(self._key)
        else:
            kind = getattr(self._decode_type_field(body), "kind", None)
        return str(kind) if isinstance(kind, str | int) else None


def route_to(
    handler: Handler, validator: Validator, *, decode: Decoder | None = None, batch: bool = False
) -> Route:
    """Return the route that the signature of *handler* asks for, or raise `ConfigError`.

    Args:
        decode: The user's own decoder, which is used instead of the one for the annotation.
        batch: Whether the handler takes a list of messages.
    """
    signature = HandlerSignature.of(handler, validator, batch=batch)
    body_type = signature.body_type
    try:
        unwrapper = (lambda body, received: decode(body)) if decode else unwrapper_for(body_type)
    except (TypeError, NameError) as error:
        raise ConfigError(
            f"{validator.subject}: handler wants a {type_name(body_type)}, which cannot be decoded "
            f"from JSON: {error}"
        ) from None
    return Route(
        handler=handler,
        is_async=signature.is_async,
        wants_message=signature.wants_message,
        decode=unwrapper,
        opens_sns=is_form_of(Sns, body_type),
    )


def _route_or_router(handler: Handler | Router, subject: str) -> Route | Router:
    if isinstance(handler, Router):
        return handler
    return route_to(handler, Validator(subject))


def mark_keyed_in_queue_scope(handler: object, table: Hashable) -> None:
    """Note that *handler* writes keys of the user's own to *table*, in the scope of its queue."""
    setattr(handler, SCOPE_MARK, (table, id(handler)))


def _refuse_shared_scope(handlers: Iterable[object]) -> None:
    """Raise `ConfigError` if two different *handlers* have been marked with the same table.

    An inbox handler with no `name` records its events in the scope of its queue. If two have keys
    of their own, such as an order's ID, "paid" and "shipped" for an order would count as one event.
    """
    marks = {mark for each in handlers if isinstance(mark := getattr(each, SCOPE_MARK, 0), tuple)}
    if any(count > 1 for count in Counter(table for table, _ in marks).values()):
        raise ConfigError(
            "Router: several inbox.once handlers have a key= and no name=, so one would skip "
            "another's event with the same key; give each a name= of its own. If they are meant "
            "to share their records, or their keys always differ, give each the queue's name"
        )
