"""The checks on a function that is to run in a worker."""

import inspect
import os
import pickle
import sys
import typing
from collections.abc import Callable
from typing import Any

from .. import ConfigError
from .._messaging.message import Message
from .._messaging.signature import HandlerSignature, is_form_of, without_partials
from ..lowlevel import Validator


def name_of(fn: object) -> str:
    """Return a name for *fn* that holds none of its arguments, since those may be secret."""
    fn = without_partials(fn)
    return getattr(fn, "__qualname__", type(fn).__qualname__)


def require_plain(validator: Validator, option: str, fn: object) -> None:
    """Raise `ConfigError` unless *fn* does its work when it is called."""
    function = without_partials(validator.async_function(option, fn))
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(each) for test in tests for each in (function, type(function).__call__)):
        validator.refuse(option, "a plain function, not an async one or a generator", name_of(fn))


def require_importable(validator: Validator, option: str, fn: object) -> None:
    """Raise `ConfigError` unless *fn* is a plain function that a new interpreter can find."""
    require_plain(validator, option, fn)
    problem = f"{validator.subject}: a worker cannot import {name_of(fn)}"
    try:
        pickle.dumps(fn)
    except Exception as error:
        raise ConfigError(
            f"{problem} ({error}); define it at the top level of a module, leave its name bound to "
            "it, and give a partial only arguments that can be pickled"
        ) from None
    in_main = getattr(without_partials(fn), "__module__", None) == "__main__"
    if in_main and not _workers_import_main():
        raise ConfigError(
            f"{problem} from an interactive session or a package's __main__.py; move it to a module"
        )


def require_body_parameter(validator: Validator, fn: Callable[..., Any]) -> None:
    """Raise `ConfigError` if a consumer would give *fn* a `Message`, which cannot be pickled."""
    try:
        signature = HandlerSignature.of(fn, validator)
    except ConfigError:
        # It is no handler, or has an annotation that only the consumer can judge.
        return
    [name], [annotation] = signature.names, signature.annotations
    holds_messages = any(is_form_of(Message, part) for part in typing.get_args(annotation))
    if signature.wants_message or annotation is list or holds_messages:
        raise ConfigError(
            f"{validator.subject}: a Message cannot go to another process; annotate the parameter "
            f"{name!r} of {name_of(fn)} with the type of the body"
        )


def _workers_import_main() -> bool:
    file = getattr(sys.modules["__main__"], "__file__", "")
    return os.path.isfile(file) and os.path.basename(file) != "__main__.py"
