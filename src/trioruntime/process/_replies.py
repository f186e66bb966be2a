"""How the result or the error of a call travels from a worker to its parent.

A reply holds only bytes and text. So a value that cannot be pickled, or unpickled, fails its own
call with a clear error, and does not break the worker.
"""

import contextlib
import io
import pickle
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from tblib import pickling_support

from .._core.unawaited import raise_if_unfinished
from ..lowlevel import describe_error
from ._wire import Chunks, encode


class WorkerError(Exception):
    """A worker process died, or the outcome of a call could not be brought back from it."""


@dataclass(frozen=True, slots=True)
class Returned:
    pickled: bytearray

    def unwrap(self, function_name: str) -> Any:
        try:
            return pickle.loads(self.pickled)
        except Exception as error:
            raise WorkerError(f"the result of {function_name} cannot be unpickled") from error


@dataclass(frozen=True, slots=True)
class Raised:
    """An error, with the text that stands in for it if *pickled* is empty or does not load."""

    pickled: bytes
    summary: str
    traceback_text: str

    def unwrap(self, function_name: str) -> Any:
        error = None
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled)
        # A `SystemExit` or the like is meant for the worker, and must not end the parent.
        if not isinstance(error, Exception):
            error = WorkerError(f"{function_name} raised {self.summary}")
            error.add_note(f"In the worker:\n{self.traceback_text}")
        raise error


Reply = Returned | Raised


def decode_reply(pickled: bytearray, *, is_error: bool) -> Reply:
    """Read what `returned` or `raised` has made. This runs none of the user's code."""
    return Raised(*pickle.loads(pickled)) if is_error else Returned(pickled)


def returned(result: object) -> Chunks:
    # An exception is a value to the caller of `run`. It fails a message once it reaches a consumer.
    if not isinstance(result, BaseException):
        try:
            raise_if_unfinished(result, "the function")
        except TypeError as error:
            raise WorkerError(str(error)) from None
    try:
        return encode(result)
    except Exception as error:
        kind = type(result).__name__
        raise WorkerError(f"the function's result, of type {kind}, cannot be pickled") from error


def raised(error: BaseException) -> Chunks:
    pickled = b""
    with contextlib.suppress(Exception):
        # With tblib, an error keeps its traceback and its causes, whatever its constructor takes.
        pickling_support.install(error)
        buffer = io.BytesIO()
        _ErrorPickler(buffer).dump(error)
        pickled = buffer.getvalue()
    text = "".join(traceback.format_exception(error)).rstrip()
    return encode((pickled, _summarize(error), text), is_error=True)


def _summarize(error: BaseException) -> str:
    try:
        return describe_error(error)
    except Exception:
        # The error's own `__str__` has failed.
        return type(error).__name__


class _ErrorPickler(pickle.Pickler):
    """Replaces what an error holds and pickle refuses, such as a socket, by the name of its type.

    The error then keeps its class, on which a consumer's `retry` function may depend.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, BaseException | TracebackType | type):
            try:
                pickle.dumps(value)
            except Exception:
                return str, (f"<{type(value).__name__}>",)
        return NotImplemented
