"""From an annotation to a decoder, whose errors say what is wrong but never quote the body."""

import re
import sys
from collections.abc import Callable
from typing import Any

import msgspec

Decoder = Callable[[str], Any]

BOM = "\ufeff"
MOST_PROBLEMS = 5
# The wordings of msgspec that hold only what the type itself says. The others quote the input.
HARMLESS = re.compile(
    r"Expected `[^`]*`.*|Object missing required field `.*|Invalid [\w ]*encoded [\w ]*"
    r"|Invalid (UUID|decimal string)|JSON is malformed: .*|Input data was truncated"
)
PATH = re.compile(r" - at (`key` in )?`\$[\w.\[\]-]*`$")


class DecodeError(ValueError):
    """A body is not what its handler asked for. The text names the field, not the content."""


def decoder_for(annotation: Any) -> Decoder:
    """Return the decoder for *annotation*, or raise `TypeError` if there can be none."""
    if annotation is str:
        return str
    if annotation is bytes:
        return str.encode
    foreign = _foreign_types(annotation)
    if not foreign:
        return _msgspec_decoder(annotation)
    pydantic = sys.modules.get("pydantic")
    if pydantic and all(issubclass(kind, pydantic.BaseModel) for kind in foreign):
        return _pydantic_decoder(pydantic, annotation)
    raise TypeError(f"{type_name(foreign[0])} is not a dataclass, TypedDict, Struct or model")


def type_name(annotation: Any) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return re.sub(r"[\w.<>]+\.", "", text)


def _foreign_types(annotation: Any) -> list[type]:
    """Return the classes in *annotation* that msgspec knows nothing of."""
    found: list[type] = []

    def note(kind: type) -> dict[str, Any]:
        found.append(kind)
        return {"type": "object"}

    msgspec.json.schema(annotation, schema_hook=note)
    return found


def _msgspec_decoder(annotation: Any) -> Decoder:
    decode_json, name = msgspec.json.Decoder(annotation).decode, type_name(annotation)

    def decode(body: str) -> Any:
        try:
            return decode_json(body.removeprefix(BOM))
        except msgspec.DecodeError as error:
            problem = _without_content(error)
        except RecursionError:
            problem = "it is nested too deeply"
        raise DecodeError(f"the body is not a valid {name}: {problem}")

    return decode


def _without_content(error: msgspec.DecodeError) -> str:
    text = str(error)
    if error.__cause__ is None and HARMLESS.fullmatch(text):
        return text
    place = match[0] if (match := PATH.search(text)) else ""
    if error.__cause__ is not None:
        return f"its own check raised {type(error.__cause__).__name__}{place}"
    unknown = text.startswith("Object contains unknown field")
    return f"{'An unknown field' if unknown else 'Not one of the allowed values'}{place}"


def _pydantic_decoder(pydantic: Any, annotation: Any) -> Decoder:
    adapter, name = pydantic.TypeAdapter(annotation), type_name(annotation)
    schema = repr(adapter.core_schema)

    def explain(problem: dict[str, Any]) -> str:
        # A step that the schema doesn't mention is a key from the body.
        steps = (
            each if isinstance(each, int) or repr(each) in schema else "..."
            for each in problem["loc"]
        )
        what = problem["type"] if "ctx" in problem else problem["msg"]
        return f"{what} - at `{'.'.join(map(str, ['$', *steps]))}`"

    def decode(body: str) -> Any:
        try:
            return adapter.validate_json(body.removeprefix(BOM))
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:MOST_PROBLEMS]
        raise DecodeError(f"the body is not a valid {name}: {'; '.join(map(explain, problems))}")

    return decode
