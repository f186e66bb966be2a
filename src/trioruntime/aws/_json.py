"""Parameters into AWS's JSON, and replies out of it."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from ._errors import AwsError, Code
from ._http import Reply

T = TypeVar("T")

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

decoder_for: Callable[[Any], msgspec.json.Decoder[Any]] = functools.lru_cache(256)(
    msgspec.json.Decoder
)

_encode = msgspec.json.Encoder().encode

# The quote is unescaped, so a time inside a message body that is itself JSON doesn't match.
_END_OF_DATETIME = re.compile(rb':\d\d:\d\d[-+.:\dZ]{0,16}"')


def encode_params(params: dict[str, object]) -> bytes:
    """Return *params* as JSON, with bytes in base64 and datetimes in epoch seconds."""
    try:
        body = _encode(params)
        # msgspec writes a datetime as text, and has no hook to change that. A search of its
        # output costs far less than a walk through the parameters of every call.
        if _END_OF_DATETIME.search(body):
            body = _encode(_with_epochs(msgspec.to_builtins(params, builtin_types=[datetime])))
    except (TypeError, ValueError, RecursionError) as error:
        raise AwsError(
            f"the parameters can't be written as JSON: {error}", code=Code.BAD_PARAMETERS
        ) from None
    return body


def _with_epochs(value: object) -> object:
    match value:
        case datetime():
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        case dict():
            return {key: _with_epochs(item) for key, item in value.items()}
        case list() | tuple():
            return [_with_epochs(item) for item in value]
    return value


def decode_reply(reply: Reply, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(reply.body or b"{}")
    except UNREADABLE:
        # msgspec's own text can quote the body.
        raise AwsError(
            f"the reply ({len(reply.body):,} bytes) is not JSON of the expected shape; "
            "something other than the service may have answered",
            code=Code.BAD_REPLY,
            status=reply.status,
            retryable=True,
        ) from None
