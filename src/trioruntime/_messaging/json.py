"""Writes and reads the JSON of bodies: with msgspec, and with `json` where msgspec refuses.

Whatever `json.dumps` writes is read here, and whatever it accepts is written here, with two
exceptions. NaN and infinity are read but not written, because other languages' parsers refuse
them. A lone surrogate is written as its escape but read as U+FFFD, because UTF-8 cannot encode it.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

import msgspec

from .schemas import Schema

# Some producers begin a body with a byte order mark, which the JSON parsers refuse.
BOM = "\ufeff"

# The characters that JSON leaves unescaped and that SQS takes only as escapes.
NEEDS_ESCAPE = re.compile("[\ud800-\udfff\ufffe\uffff]")

# How NaN and both infinities begin in MessagePack: the marker of a float, then a full exponent.
NON_FINITE_IN_MSGPACK = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")

# The keys that an error may quote. Any other is more likely to be data than a field's name.
FIELD_NAME = re.compile(r"[\w-]{1,64}")

# The group is the escape of a lone surrogate. An escaped backslash and a whole pair are matched
# too, so that the search does not begin in the middle of either.
SURROGATE_ESCAPE = re.compile(
    r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)

# What lies between the keys and the values of an object.
SEPARATORS = re.compile(r"[\s:,]*")


# Writing


def encode_json(value: object, *, allow_nan: bool = False) -> str:
    """Return *value* as JSON in which SQS allows every character.

    Raises:
        TypeError: Something in *value* has no JSON form.
        ValueError: It holds NaN or infinity, and *allow_nan* is false.
    """
    try:
        text = _encode(value).decode()
    except (TypeError, UnicodeEncodeError):
        # msgspec refuses a lone surrogate, and `None` or a `bool` as a key.
        return _encode_with_json(value, allow_nan)
    # msgspec writes NaN and infinity as null, so a text without null had neither.
    if "null" in text and _may_hold_non_finite(value):
        if allow_nan:
            return _encode_with_json(value, allow_nan)
        _refuse_non_finite(_to_builtins(value))
    if text.isascii():
        return text
    return text.replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def _encode_with_json(value: object, allow_nan: bool) -> str:
    builtins = _to_builtins(value)
    if not allow_nan:
        _refuse_non_finite(builtins)
    text = json.dumps(builtins, ensure_ascii=False, separators=(",", ":"))
    return NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _convert_unknown(value: Any) -> Any:
    """Convert a value whose type msgspec doesn't know: a pydantic model, or a subclass."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    # As in `json`, the base class's method is called, because a subclass may override it.
    if isinstance(value, str):
        return str.__str__(value)
    # A `bool` gets here as a key, and must not become "0" or "1".
    if isinstance(value, int) and not isinstance(value, bool):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _convert_for_search(value: Any) -> Any:
    """Like `_convert_unknown`, for a result that is only searched for floats."""
    if hasattr(value, "model_dump"):
        return _convert_unknown(value), value.model_dump(mode="python", by_alias=True)
    return float.__float__(value) if isinstance(value, float) else None


_encode = msgspec.json.Encoder(enc_hook=_convert_unknown).encode
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_convert_for_search).encode


def _may_hold_non_finite(value: object) -> bool:
    """Return `False` only if *value* holds no NaN and no infinity.

    Many bodies hold a null, and visiting their values in Python takes many times as long as
    encoding them. MessagePack keeps the bits of each float, so they can be searched for instead.
    """
    try:
        return NON_FINITE_IN_MSGPACK.search(_encode_msgpack(value)) is not None
    except (TypeError, ValueError, OverflowError):
        # MessagePack has no form for some values, such as an integer of more than 64 bits.
        return True


def for_each_model(value: object, visit: Callable[[Any], None]) -> None:
    """Call *visit* with each outermost pydantic model in *value*, which must have a JSON form."""

    def convert(unknown: Any) -> Any:
        if hasattr(unknown, "model_dump"):
            visit(unknown)
            return None
        return _convert_keeping_non_finite(unknown)

    try:
        msgspec.json.encode(value, enc_hook=convert)
    except (TypeError, UnicodeEncodeError):
        _to_builtins(value, convert)


def _to_builtins(value: object, convert: Callable[[Any], Any] | None = None) -> Any:
    """Return *value* in the types that `json` knows, with each NaN and infinity still there."""
    # msgspec would call the `__str__` of a key that is a subclass of `str`, which `json` does not.
    if isinstance(value, dict):
        return {_to_builtins(key): _to_builtins(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple([_to_builtins(item, convert) for item in value])
    return msgspec.to_builtins(value, enc_hook=convert or _convert_keeping_non_finite)


def _convert_keeping_non_finite(value: Any) -> Any:
    """Like `_convert_unknown`, for `_to_builtins`."""
    if isinstance(value, msgspec.Raw):
        return json.loads(bytes(value))
    converted = _convert_unknown(value)
    if hasattr(value, "model_dump"):
        return _restore_non_finite(converted, value.model_dump(mode="python", by_alias=True))
    return converted


def _restore_non_finite(dumped: Any, original: Any) -> Any:
    """Undo pydantic's change of NaN and infinity to `None`, which it makes in untyped fields."""
    if dumped is None and _is_non_finite(original):
        return original
    # A model's own serializer may give a field another shape in JSON. That is left as it is.
    if isinstance(dumped, dict) and isinstance(original, dict) and len(dumped) == len(original):
        values = map(_restore_non_finite, dumped.values(), original.values())
        return dict(zip(dumped, values, strict=True))
    is_collection = isinstance(original, list | tuple | set | frozenset)
    if isinstance(dumped, list) and is_collection and len(dumped) == len(original):
        return list(map(_restore_non_finite, dumped, original))
    return dumped


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _refuse_non_finite(builtins: Any) -> None:
    """Raise a `ValueError` that says where *builtins* holds NaN or infinity, if it does."""
    unvisited = [("$", builtins)]
    while unvisited:
        path, value = unvisited.pop()
        if _is_non_finite(value):
            raise ValueError(f"`{path}` is {value}, which JSON doesn't have; use None or a string")
        if isinstance(value, dict):
            for key, item in value.items():
                unvisited.append((path + path_step(key), item))
        elif isinstance(value, list | tuple):
            unvisited.extend((f"{path}[{index}]", item) for index, item in enumerate(value))


def path_step(key: object) -> str:
    """Return how an error's path goes on to the member *key* of an object."""
    return f".{key}" if FIELD_NAME.fullmatch(str(key)) else "[...]"


# Reading


def json_decoder(annotation: Any) -> Callable[[str], Any]:
    """Return a function that reads JSON as *annotation*, and gives `None` for any other text."""
    decoder = msgspec.json.Decoder(annotation)

    def decode(text: str) -> Any:
        try:
            try:
                return decoder.decode(text.removeprefix(BOM))
            except msgspec.DecodeError as error:
                return decode_refused(decoder, text, error)
        except (msgspec.DecodeError, RecursionError):
            return None

    return decode


def decode_refused(
    decoder: msgspec.json.Decoder[Any], text: str, error: msgspec.DecodeError
) -> Any:
    """Read a *text* that *decoder* refused with *error*, if `json` would. Raise if it would not."""
    is_out_of_range = str(error).startswith("Number out of range")
    if isinstance(error, msgspec.ValidationError) and not is_out_of_range:
        raise error
    text = text.removeprefix(BOM)
    repaired = replace_lone_surrogates(text)
    if repaired != text:
        try:
            return decoder.decode(repaired)
        except msgspec.DecodeError as next_error:
            return decode_refused(decoder, repaired, next_error)
    if not (is_out_of_range or "NaN" in text or "Infinity" in text):
        raise error
    schema = _schema_of(decoder)
    try:
        builtins = json.loads(schema.quote_decimals(text) if schema.has_decimal else text)
    except ValueError:
        raise error from None
    return msgspec.convert(builtins, decoder.type, str_keys=True)


@functools.lru_cache(256)
def _schema_of(decoder: msgspec.json.Decoder[Any]) -> Schema:
    return Schema(msgspec.json.schema(decoder.type))


def member_text(text: str, name: str) -> str:
    """Return the member *name* as it is written in *text*, which must be a valid JSON object.

    This does the job of `msgspec.Raw` for a text that holds NaN or infinity.
    """
    parser = json.JSONDecoder()
    members: dict[str, str] = {}
    position = _after_separators(text, text.index("{") + 1)
    while text[position] != "}":
        key, end = parser.raw_decode(text, position)
        start = _after_separators(text, end)
        _, end = parser.raw_decode(text, start)
        members[key] = text[start:end]
        position = _after_separators(text, end)
    return members[name]


def _after_separators(text: str, position: int) -> int:
    match = SEPARATORS.match(text, position)
    assert match is not None, "the pattern matches an empty text too"
    return match.end()


def replace_lone_surrogates(text: str) -> str:
    """Return the JSON *text* with the escape of U+FFFD for that of each lone surrogate."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return SURROGATE_ESCAPE.sub(lambda match: "\\ufffd" if match[1] else match[0], text)
