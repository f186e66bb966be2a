"""Answers questions about a body's type from the JSON Schema that msgspec or pydantic writes.

Only the keywords that those two use for a type's shape are read. There is no I/O.
"""

import json
from collections.abc import Iterator
from typing import Any

# A schema, or one part of it. An empty one allows anything.
Node = dict[str, Any]

# How msgspec describes a `Decimal`. pydantic is told to do the same.
DECIMAL: Node = {"type": "string", "format": "decimal"}


class Number(float):
    """A number with a fraction or an exponent, which remembers how it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


class Schema:
    """The JSON Schema *root*, whose references lead into its own `$defs`."""

    def __init__(self, root: Node) -> None:
        self._root = root
        # This may also be true of a type that has none, which only costs time.
        self.has_decimal = repr(DECIMAL["format"]) in repr(root)

    def objects(self) -> list[Node]:
        """Return each alternative of the type that a JSON object could be read as."""
        return [node for node in self._alternatives(self._root) if _allows(node, "object")]

    def quote_decimals(self, text: str) -> str:
        """Return the JSON *text* with each number that is read as a `Decimal` made a string.

        A parser then cannot round it to a float. Raises `ValueError` if *text* is not JSON.
        """
        return json.dumps(self._quoted(json.loads(text, parse_float=Number), [self._root]))

    def _quoted(self, value: Any, nodes: list[Node]) -> Any:
        if not (nodes and isinstance(value, Number | dict | list)):
            return value
        # Without the dict, the choices of a recursive union would double at each level.
        choices = [
            *{id(each): each for node in nodes for each in self._alternatives(node)}.values()
        ]
        if isinstance(value, Number):
            # If the type takes a number or a string as something else too, the library chooses.
            takers = [each for each in choices if _allows(each, "number", "string")]
            is_decimal = takers and all(each.get("format") == "decimal" for each in takers)
            return value.text if is_decimal else value
        members = value if isinstance(value, dict) else dict(enumerate(value))
        kind = "object" if isinstance(value, dict) else "array"
        choices = [each for each in choices if _allows(each, kind)]
        if len(choices) > 1:
            choices = [each for each in choices if _has_its_tags(each, members)] or choices
        quoted = {
            key: self._quoted(item, [node for each in choices for node in _member(each, key)])
            for key, item in members.items()
        }
        return quoted if isinstance(value, dict) else list(quoted.values())

    def _alternatives(self, node: Node) -> Iterator[Node]:
        """Follow references, and take unions apart."""
        if "$ref" in node:
            name = node["$ref"].removeprefix("#/$defs/")
            yield from self._alternatives(self._root.get("$defs", {}).get(name, {}))
        elif parts := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
            for part in parts:
                yield from self._alternatives(part)
        else:
            yield node


def _allows(node: Node, *kinds: str) -> bool:
    return "type" not in node or node["type"] in kinds


def _member(node: Node, key: str | int) -> list[Node]:
    """Return the schema of the member *key* of an object or an array, if the type reads it."""
    if isinstance(key, int):
        leading = node.get("prefixItems", ())
        found = leading[key] if key < len(leading) else node.get("items", {})
    elif "properties" in node:
        found = node["properties"].get(key, node.get("additionalProperties"))
    elif patterns := node.get("patternProperties"):
        return list(patterns.values())
    else:
        found = node.get("additionalProperties", {})
    return [found] if isinstance(found, dict) else []


def _has_its_tags(node: Node, members: dict[Any, Any]) -> bool:
    """Say whether *members* has an allowed value wherever *node* lists them, as for a tag."""
    for key, value in members.items():
        for member in _member(node, key):
            if value not in member.get("enum", [member.get("const", value)]):
                return False
    return True
