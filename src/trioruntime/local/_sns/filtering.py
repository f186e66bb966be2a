"""A subscription's filter policy. An operator that is not implemented here is refused."""

import json
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ..._core.validation import is_number
from .._service import ErrorReply, Json
from .._sqs.content import Attribute
from .errors import invalid

# SNS's limits on the keys of a policy, and on the product of the lengths of their lists.
MAX_KEYS = 5
MAX_COMBINATIONS = 150

COMPARISONS: dict[str, Callable[[Any, float], bool]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
TEXT_OPERATORS: dict[str, Callable[[str, str], bool]] = {
    "prefix": str.startswith,
    "suffix": str.endswith,
    "equals-ignore-case": lambda value, operand: value.lower() == operand.lower(),
}

# The names that lead from the top of a message's body or attributes to a value.
Path = tuple[str, ...]
# A condition is given each value that a message has at a path, or `ABSENT` if it has none.
Condition = Callable[[object], bool]
ABSENT = object()


class FilterPolicy:
    """A message passes if every key of the policy has a condition that one of its values meets."""

    def __init__(self, text: str, *, on_body: bool) -> None:
        self._on_body = on_body
        try:
            rules = dict(_rules(json.loads(text), ()))
        except (json.JSONDecodeError, RecursionError):
            raise _refusal("Must be a JSON object") from None
        if len(rules) > MAX_KEYS or math.prod(map(len, rules.values())) > MAX_COMBINATIONS:
            raise _refusal(f"May have {MAX_KEYS} keys and {MAX_COMBINATIONS} combinations at most")
        if not on_body and any(len(path) > 1 for path in rules):
            raise _refusal("May be nested only if FilterPolicyScope is MessageBody")
        self._conditions = [
            (".".join(path), list(map(_condition, items))) for path, items in rules.items()
        ]

    def passes(self, body: str, attributes: dict[str, Attribute]) -> bool:
        if not self._conditions:
            return True
        fields = _parse_json(body) if self._on_body else _comparable(attributes)
        # A message with no fields passes no policy, not even one that asks for a key to be absent.
        if not (isinstance(fields, dict) and fields):
            return False
        for key, conditions in self._conditions:
            values = _values_at(fields, key) or [ABSENT]
            if not any(condition(value) for condition in conditions for value in values):
                return False
        return True


def _refusal(reason: str) -> ErrorReply:
    return invalid("FilterPolicy", reason)


def _rules(policy: object, path: Path) -> Iterator[tuple[Path, list[Any]]]:
    if not isinstance(policy, dict) or (path and not policy):
        raise _refusal("Must be a JSON object whose values are lists or objects, and not empty")
    for name, value in policy.items():
        if name == "$or":
            raise _refusal("LocalAws does not support $or")
        if isinstance(value, list) and value:
            yield (*path, name), value
        else:
            yield from _rules(value, (*path, name))


def _condition(rule: object) -> Condition:
    if not isinstance(rule, dict | list):
        # In Python, True equals 1.
        return lambda value: value == rule and isinstance(value, bool) == isinstance(rule, bool)
    if not (isinstance(rule, dict) and len(rule) == 1):
        raise _refusal("Each item of a list must be a value, or an object with one operator")
    [(name, operand)] = rule.items()
    if name in TEXT_OPERATORS and isinstance(operand, str):
        return lambda value: isinstance(value, str) and TEXT_OPERATORS[name](value, operand)
    if name == "exists" and isinstance(operand, bool):
        return lambda value: value not in (ABSENT, None, "") if operand else value is ABSENT
    if name == "numeric" and isinstance(operand, list):
        return _numeric(operand)
    if name == "anything-but":
        return _anything_but(operand)
    raise _refusal(f"LocalAws does not support the operator {name[:80]!r} with this operand")


def _numeric(operand: list[Any]) -> Condition:
    bounds = list(zip(operand[::2], operand[1::2], strict=False))
    is_valid = all(str(sign) in COMPARISONS and is_number(bound) for sign, bound in bounds)
    if not (is_valid and len(operand) in (2, 4)):
        raise _refusal("numeric takes one or two comparisons, each followed by a number")
    return lambda value: (
        is_number(value) and all(COMPARISONS[sign](value, bound) for sign, bound in bounds)
    )


def _anything_but(operand: object) -> Condition:
    items = operand if isinstance(operand, list) else [operand]
    are_values = items and all(isinstance(item, str) or is_number(item) for item in items)
    if not (are_values or (isinstance(operand, dict) and operand.keys() <= TEXT_OPERATORS.keys())):
        raise _refusal("In LocalAws, anything-but takes strings, numbers or an operator on text")
    excluded = [_condition(item) for item in items]
    return lambda value: value is not ABSENT and not any(each(value) for each in excluded)


def _parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _comparable(attributes: dict[str, Attribute]) -> Json:
    """Return the values that a policy compares. SNS ignores Binary attributes."""
    fields: Json = {}
    for name, attribute in attributes.items():
        if attribute.data_type == "String.Array":
            fields[name] = _parse_json(attribute.string_value)
        elif attribute.data_type.startswith("Number"):
            fields[name] = float(attribute.string_value)
        elif attribute.data_type.startswith("String"):
            fields[name] = attribute.string_value
    return fields


def _values_at(fields: Json, key: str) -> list[object]:
    """Return the leaves whose names, joined with dots, spell *key*.

    So `{"a": {"b": 1}}` and `{"a.b": 1}` are alike. A list on the way stands for each of its items.
    """
    leaves: list[object] = []
    pending = [(fields, key)]
    while pending:
        node, rest = pending.pop()
        for name, child in node.items():
            items = child if isinstance(child, list) else [child]
            if name == rest:
                leaves += [item for item in items if not isinstance(item, dict)]
            elif rest.startswith(f"{name}."):
                below = rest.removeprefix(f"{name}.")
                pending += [(item, below) for item in items if isinstance(item, dict)]
    return leaves
