"""Calls the functions that users give to `run` and `run_sync`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def call_plain(method: str, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call *fn* for *method*, and raise `TypeError` if the call has not run its code."""
    result = fn(*args, **kwargs)
    # A lambda or a decorator can hide an async function, so the result is what is tested.
    if inspect.iscoroutine(result):
        result.close()
        kind = "a coroutine"
    elif inspect.isasyncgen(result):
        kind = "an async generator"
    elif inspect.isgenerator(result) and inspect.isgeneratorfunction(inspect.unwrap(fn)):
        # Any other function has run, and may return a generator over the rows that it fetched.
        kind = "a generator"
    else:
        return result
    raise TypeError(f"{method} takes a plain function, but this one returned {kind}")
