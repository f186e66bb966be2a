"""Reading a handler's signature: what it wants, and how it must be called."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from .._core.errors import ConfigError
from .._core.settings import Settings
from ._bodies import Decoder, type_name
from ._envelopes import Sns
from ._message import Message
from ._unwrap import Unwrapper, open_sns, unwrap
from ._wire import Received

Handler = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """A handler, and the way from a raw body to its argument."""

    handler: Handler
    is_async: bool
    wants_message: bool
    decode: Unwrapper
    opens_sns: bool

    def select(self, received: Received) -> "Route":
        return self

    def inside_sns(self) -> "Route":
        """Return a route that never takes an SNS envelope for the message in it."""
        if self.opens_sns:
            return self

        def decode(body: str, received: Received) -> Any:
            return self.decode(open_sns(body, received).message, received)

        return replace(self, decode=decode, opens_sns=True)

    def argument(self, given: Message[Any] | list[Message[Any]]) -> Any:
        if self.wants_message:
            return given
        return [message.body for message in given] if isinstance(given, list) else given.body


def route_to(
    handler: Handler, settings: Settings, *, decode: Decoder | None = None, batch: bool = False
) -> Route:
    function = _innermost(settings.async_function("handler", handler))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        settings.refuse("handler", "a function that returns, not a generator", handler)
    annotation = _annotation(handler, settings)
    if batch:
        annotation = _item_of(annotation, settings)
    wants_message = annotation is None or Message in (annotation, typing.get_origin(annotation))
    body_type = (*typing.get_args(annotation), str)[0] if wants_message else annotation
    try:
        unwrapper = (lambda body, _: decode(body)) if decode else unwrap(body_type)
    except (TypeError, NameError) as error:
        raise ConfigError(
            f"{settings.subject}: handler wants a {type_name(body_type)}, which cannot be decoded "
            f"from JSON: {error}"
        ) from None
    is_async = inspect.iscoroutinefunction(function)
    return Route(
        handler=handler,
        is_async=is_async,
        wants_message=wants_message,
        decode=unwrapper,
        opens_sns=Sns in (body_type, typing.get_origin(body_type)),
    )


def _item_of(annotation: Any, settings: Settings) -> Any:
    if annotation not in (None, list) and typing.get_origin(annotation) not in (list, Sequence):
        settings.refuse("handler", "a function of a list[Message[T]] or a list[T]", annotation)
    return next(iter(typing.get_args(annotation)), None)


def _innermost(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    plain = inspect.isroutine(handler) or inspect.iscoroutinefunction(handler)
    return handler if plain else handler.__call__


def _annotation(handler: Handler, settings: Settings) -> Any:
    try:
        signature = inspect.signature(handler)
        [name] = signature.bind(None).arguments
        annotation = signature.parameters[name].annotation
        if annotation is inspect.Parameter.empty:
            return None
        # Only this annotation is resolved: the others may name what only a type checker imports.
        namespace = getattr(_innermost(inspect.unwrap(_innermost(handler))), "__globals__", {})
        holder = SimpleNamespace(__annotations__={name: annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)[name]
    except (TypeError, ValueError):
        settings.refuse("handler", "a function of one argument", handler)
    except NameError as error:
        raise ConfigError(
            f"{settings.subject}: handler has an annotation that cannot be resolved ({error}); "
            "define or import that type at the top of the handler's module"
        ) from None
