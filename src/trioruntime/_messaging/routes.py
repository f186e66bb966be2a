"""How a message reaches a user's handler.

When a consumer is made, `route_to` reads the signature of its handler and returns a `Route`. A
`Router` holds one route for each type of message. For each message, the consumer calls `select` on
either to get the route, decodes the body with it, and calls its handler.
"""

import functools
import inspect
import typing
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Protocol

import msgspec

from .. import ConfigError
from ..lowlevel import Validator
from .decoders import DecodeError, Decoder, type_name
from .envelopes import Sns, Unwrapper, open_sns, refuse_bare_pointer, refuse_pointer, unwrapper_for
from .json import json_decoder
from .message import Message
from .scopes import refuse_shared_scope
from .wire import Received

Handler = Callable[[Any], Any]


class CallNext(Protocol):
    """Runs the rest of the middleware and the handler, for the same message unless given one."""

    async def __call__(self, message: Any = ..., /) -> None: ...


Middleware = Callable[[Any, CallNext], Awaitable[object]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """A handler, and how to turn a raw body into its argument.

    Attributes:
        is_async: Whether the handler is awaited. If not, it runs in a thread.
        wants_message: Whether the handler takes a `Message`, and not only the decoded body.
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
        refuse_shared_scope(self._handlers())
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

    def _handlers(self) -> Iterator[Handler]:
        for route in (*self._routes.values(), self._default):
            if isinstance(route, Router):
                yield from route._handlers()
            elif route is not None:
                yield route.handler

    def _type_in(self, body: str, attributes: Mapping[str, str | bytes]) -> str | None:
        """Return the type that a message states, as text, or `None` if it states none."""
        kind: object
        if self._place == "attribute":
            kind = attributes.get(self._key)
        else:
            try:
                [kind] = msgspec.structs.astuple(self._decode_type_field(body))
            except (msgspec.DecodeError, RecursionError):
                return None
        return str(kind) if isinstance(kind, str | int) else None


def route_to(
    handler: Handler, validator: Validator, *, decode: Decoder | None = None, batch: bool = False
) -> Route:
    """Return the route that the signature of *handler* asks for, or raise `ConfigError`.

    Args:
        decode: The user's own decoder, which is used instead of the one for the annotation.
        batch: Whether the handler takes a list of messages.
    """
    function = underlying_function(validator.async_function("handler", handler))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        validator.refuse("handler", "a function that returns, not a generator", handler)
    annotation = argument_annotation(handler, validator)
    if batch:
        annotation = _item_annotation(annotation, validator)
    # A handler without an annotation is given a `Message[str]`.
    wants_message = annotation is None or _is_form_of(Message, annotation)
    body_type = _first_type_argument(annotation, default=str) if wants_message else annotation
    try:
        unwrapper = _as_unwrapper(decode) if decode else unwrapper_for(body_type)
    except (TypeError, NameError) as error:
        raise ConfigError(
            f"{validator.subject}: handler wants a {type_name(body_type)}, which cannot be decoded "
            f"from JSON: {error}"
        ) from None
    return Route(
        handler=handler,
        is_async=inspect.iscoroutinefunction(function),
        wants_message=wants_message,
        decode=unwrapper,
        opens_sns=_is_form_of(Sns, body_type),
    )


def _route_or_router(handler: Handler | Router, subject: str) -> Route | Router:
    if isinstance(handler, Router):
        return handler
    return route_to(handler, Validator(subject))


def _as_unwrapper(decode: Decoder) -> Unwrapper:
    return lambda body, received: decode(body)


def underlying_function(handler: Any) -> Any:
    """Return the function that runs when *handler*, perhaps a partial or an object, is called."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if inspect.isroutine(handler) or inspect.iscoroutinefunction(handler):
        return handler
    return handler.__call__


def argument_annotation(
    handler: Callable[..., Any], validator: Validator, *, position: int = 0, count: int = 1
) -> Any:
    """Return the annotation for one of the *count* arguments, or `None` if there is none."""
    try:
        signature = inspect.signature(handler)
        # Binding the arguments finds their parameters, and fails if the handler needs any other.
        names = list(signature.bind(*[None] * count).arguments)
        name = names[min(position, len(names) - 1)]  # `*args` takes all that remain.
        annotation = signature.parameters[name].annotation
        if annotation is inspect.Parameter.empty:
            return None
        # An annotation that is a string is resolved in the module that defines the handler. A
        # decorator may lie inside a partial or around one, so look through both in either order.
        undecorated = inspect.unwrap(underlying_function(handler))
        namespace = getattr(underlying_function(undecorated), "__globals__", {})
        # Only this annotation is resolved: the others may name what only a type checker imports.
        holder = SimpleNamespace(__annotations__={name: annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)[name]
    except (TypeError, ValueError):
        arguments = "one argument" if count == 1 else f"{count} arguments"
        validator.refuse("handler", f"a function of {arguments}", handler)
    except NameError as error:
        raise ConfigError(
            f"{validator.subject}: handler has an annotation that cannot be resolved ({error}); "
            "define or import that type at the top of the handler's module"
        ) from None


def _item_annotation(annotation: Any, validator: Validator) -> Any:
    """Return the `T` in a batch handler's `list[T]`, or `None` if it does not give one."""
    if annotation not in (None, list) and typing.get_origin(annotation) not in (list, Sequence):
        validator.refuse("handler", "a function of a list[Message[T]] or a list[T]", annotation)
    return _first_type_argument(annotation, default=None)


def _first_type_argument(annotation: Any, *, default: Any) -> Any:
    arguments = typing.get_args(annotation)
    return arguments[0] if arguments else default


def _is_form_of(generic: type, annotation: Any) -> bool:
    """Say whether *annotation* is *generic*, either bare or with type arguments."""
    return generic in (annotation, typing.get_origin(annotation))
