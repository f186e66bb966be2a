"""Makes the decoder for a handler's annotation, with msgspec or with pydantic.

A decoder's errors say what is wrong and where, but never quote the body. The libraries' own errors
may quote it. So each `DecodeError` is raised after the `except` block has ended, which keeps the
library's error out of its `__context__` and so out of the logs.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from .json import BOM, decode_refused, replace_lone_surrogates
from .schemas import DECIMAL, Node, Schema

Decoder = Callable[[str], Any]

# pydantic reports every problem in a body. An error names only this many, to stay readable.
MAX_PROBLEMS = 5

# The messages of msgspec that hold only what the type itself says. The others may quote the body.
SAFE_MSGSPEC_MESSAGE = re.compile(
    r"Expected `[^`]*`.*|Object missing required field `.*|Invalid [\w ]*encoded [\w ]*"
    r"|Invalid (UUID|decimal string)|JSON is malformed: .*|Input data was truncated"
)

# The end of a message of msgspec that says where the problem is, such as " - at `$.items[0]`".
MSGSPEC_LOCATION = re.compile(r" - at (`key` in )?`\$[\w.\[\]-]*`$")

# Finds every number that a float may round: one of over 15 digits, or with a large exponent. The
# lookahead passes over what resembles an exponent in a UUID or a hash.
LONG_NUMBER = re.compile(r'[0-9](?:[0-9.]{15}|[eE][-+]?[0-9]{3,}(?![\w"-]))')


class DecodeError(ValueError):
    """A body is not what its handler asked for. The text names the field, not the content."""


def decoder_for(annotation: Any) -> Decoder:
    """Return the decoder for *annotation*, or raise `TypeError` if there can be none."""
    return decoder_and_schema_for(annotation)[0]


def decoder_and_schema_for(annotation: Any) -> tuple[Decoder, Schema]:
    """Like `decoder_for`, but also return the schema of what the decoder takes."""
    if annotation is str:
        return str, Schema({})
    if annotation is bytes:
        return str.encode, Schema({})
    unknown_types: list[type] = []

    def record(kind: type) -> Node:
        unknown_types.append(kind)
        return {"type": "object"}

    # Making the schema visits every type, and calls the hook for those that msgspec cannot decode.
    root = msgspec.json.schema(annotation, schema_hook=record)
    if not unknown_types:
        return _msgspec_decoder(annotation), Schema(root)
    # pydantic is optional. If the program has not imported it, no type can be one of its models.
    pydantic = sys.modules.get("pydantic")
    if pydantic and all(issubclass(kind, pydantic.BaseModel) for kind in unknown_types):
        adapter = pydantic.TypeAdapter(annotation)
        schema = _pydantic_schema(pydantic, adapter)
        return _pydantic_decoder(pydantic, adapter, type_name(annotation), schema), schema
    raise TypeError(f"{type_name(unknown_types[0])} is not a dataclass, TypedDict, Struct or model")


def type_name(annotation: Any) -> str:
    """Return *annotation* as a user would write it: `list[Order]`, not `list[shop.Order]`."""
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return re.sub(r"[\w.<>]+\.", "", text)


def _msgspec_decoder(annotation: Any) -> Decoder:
    decoder = msgspec.json.Decoder(annotation)
    decode_json = decoder.decode
    name = type_name(annotation)

    def decode(body: str) -> Any:
        try:
            try:
                return decode_json(body.removeprefix(BOM))
            except msgspec.DecodeError as error:
                return decode_refused(decoder, body, error)
        except msgspec.DecodeError as error:
            problem = _describe_msgspec_error(error)
        except RecursionError:
            problem = "it is nested too deeply"
        raise DecodeError(f"the body is not a valid {name}: {problem}")

    return decode


def _describe_msgspec_error(error: msgspec.DecodeError) -> str:
    """Say what *error* says, without anything that came from the body."""
    text = str(error)
    match = MSGSPEC_LOCATION.search(text)
    location = match[0] if match else ""
    if error.__cause__ is not None:
        # The user's `__post_init__` raised, and msgspec has copied its text, whatever that holds.
        return f"its own check raised {type(error.__cause__).__name__}{location}"
    if SAFE_MSGSPEC_MESSAGE.fullmatch(text):
        return text
    if text.startswith("Object contains unknown field"):
        return f"An unknown field{location}"
    return f"Not one of the allowed values{location}"


def _pydantic_schema(pydantic: Any, adapter: Any) -> Schema:
    """Return a schema that has each field under its alias, and also under its name."""

    class Generator(pydantic.json_schema.GenerateJsonSchema):  # type: ignore[misc]
        def decimal_schema(self, schema: object) -> Node:
            return dict(DECIMAL)

        def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> Node:
            return {}

        def emit_warning(self, kind: str, detail: str) -> None:
            pass

    root: Node = {"anyOf": [], "$defs": {}}
    for prefix, by_alias in (("alias.", True), ("name.", False)):
        template = f"#/$defs/{prefix}{{model}}"
        try:
            node = adapter.json_schema(
                by_alias=by_alias, ref_template=template, schema_generator=Generator
            )
        except Exception:
            # A model's own hooks write parts of its schema. It can be decoded even if they fail.
            return Schema({})
        root["$defs"] |= {prefix + name: each for name, each in node.pop("$defs", {}).items()}
        root["anyOf"].append(node)
    return Schema(root)


def _pydantic_decoder(pydantic: Any, adapter: Any, name: str, schema: Schema) -> Decoder:
    schema_text = repr(adapter.core_schema)

    def decode(body: str) -> Any:
        text = body.removeprefix(BOM)
        # pydantic reads every number with a fraction as a float, also for a `Decimal`.
        if schema.has_decimal and LONG_NUMBER.search(text):
            # If the text is not JSON, pydantic says so.
            with suppress(ValueError, RecursionError):
                text = schema.quote_decimals(text)
        try:
            return adapter.validate_json(text)
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:MAX_PROBLEMS]
        if problems[0]["type"] == "json_invalid":
            repaired = replace_lone_surrogates(body)
            if repaired != body:
                return decode(repaired)
        descriptions = [_describe_pydantic_problem(problem, schema_text) for problem in problems]
        raise DecodeError(f"the body is not a valid {name}: {'; '.join(descriptions)}")

    return decode


def _describe_pydantic_problem(problem: dict[str, Any], schema_text: str) -> str:
    """Say what *problem* is and where, without anything that came from the body."""
    path = ["$"]
    for step in problem["loc"]:
        if isinstance(step, int) or repr(step) in schema_text:
            path.append(str(step))
        else:
            # A step that the schema doesn't mention is a key from the body.
            path.append("...")
    # A message with a context is filled in from it, and the context may hold part of the body.
    what = problem["type"] if "ctx" in problem else problem["msg"]
    return f"{what} - at `{'.'.join(path)}`"
