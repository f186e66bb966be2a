"""Reads from a handler's signature what it is to be called with."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

from .. import ConfigError
from ..lowlevel import Validator
from .message import Message


@dataclass(frozen=True, kw_only=True)
class HandlerSignature:
    """What a handler asks for. Its first argument is the message, or the body alone.

    Attributes:
        names: The parameter that takes each argument.
        annotations: The annotation of each argument, or `None` where there is none.
        is_async: Whether the handler is awaited. If not, it runs in a thread.
        wants_message: Whether it takes a `Message`. Without an annotation, that is `Message[str]`.
        body_type: What the body is decoded as.
    """

    names: list[str]
    annotations: list[Any]
    is_async: bool
    wants_message: bool
    body_type: Any

    @classmethod
    def of(
        cls, fn: Callable[..., Any], validator: Validator, *, count: int = 1, batch: bool = False
    ) -> Self:
        """Read a handler of *count* arguments, or raise `ConfigError`. A *batch* is a list."""
        function = underlying_function(validator.async_function("handler", fn))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            validator.refuse("handler", "a function that returns, not a generator", fn)
        try:
            signature = inspect.signature(fn)
            # Binding the arguments finds their parameters, and fails if it needs any other.
            names = list(signature.bind(*[None] * count).arguments)
            names += names[-1:] * (count - len(names))  # `*args` takes all that remain.
            annotations = [_resolve(signature.parameters[name], function) for name in names]
        except (TypeError, ValueError):
            arguments = "one argument" if count == 1 else f"{count} arguments"
            validator.refuse("handler", f"a function of {arguments}", fn)
        except NameError as error:
            raise ConfigError(
                f"{validator.subject}: handler has an annotation that cannot be resolved "
                f"({error}); define or import that type at the top of the handler's module"
            ) from None
        first = annotations[0]
        if batch:
            if first not in (None, list) and typing.get_origin(first) not in (list, Sequence):
                validator.refuse("handler", "a function of a list[Message[T]] or a list[T]", first)
            first = first_type_argument(first, default=None)
        wants_message = first is None or is_form_of(Message, first)
        return cls(
            names=names,
            annotations=annotations,
            is_async=inspect.iscoroutinefunction(function),
            wants_message=wants_message,
            body_type=first_type_argument(first, default=str) if wants_message else first,
        )


def _resolve(parameter: inspect.Parameter, function: Any) -> Any:
    if parameter.annotation is inspect.Parameter.empty:
        return None
    # An annotation that is a string is resolved in the module that defines the handler. A
    # decorator may lie inside a partial or around one, so look through both in either order.
    namespace = getattr(underlying_function(inspect.unwrap(function)), "__globals__", {})
    # Only this annotation is resolved: the others may name what only a type checker imports.
    holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    return typing.get_type_hints(holder, namespace, include_extras=True)[parameter.name]


def without_partials(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def underlying_function(fn: Any) -> Any:
    """Return the function that runs when *fn*, perhaps a partial or an object, is called."""
    fn = without_partials(fn)
    return fn if inspect.isroutine(fn) or inspect.iscoroutinefunction(fn) else fn.__call__


def first_type_argument(annotation: Any, *, default: Any) -> Any:
    arguments = typing.get_args(annotation)
    return arguments[0] if arguments else default


def is_form_of(generic: type, annotation: Any) -> bool:
    """Say whether *annotation* is *generic*, either bare or with type arguments."""
    return generic in (annotation, typing.get_origin(annotation))
