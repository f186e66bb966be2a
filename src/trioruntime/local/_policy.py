"""Reads an IAM policy document, and decides what it allows. No I/O happens here."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from .. import ConfigError
from ..lowlevel import Validator
from ._service import Permission

# IAM reads a document with no version as the older one, in which `${...}` is plain text.
VERSIONS = ("2012-10-17", "2008-10-17")

DOCUMENT_ELEMENTS = ("Version", "Id", "Statement")
STATEMENT_ELEMENTS = ("Sid", "Effect", "Action", "Resource", "Condition")

# The one operator that is evaluated for each condition key. IAM ignores the case of a key.
CONDITIONS = {
    "cloudwatch:namespace": "StringEquals",
    "kms:resourcealiases": "ForAnyValue:StringEquals",
}

ACTION = re.compile(r"\*|[\w*?-]+:[\w*?]+", re.ASCII)
# The partition, the region and the account are skipped. A final `*` stands for any later parts.
RESOURCE = re.compile(
    r"\*|arn:[^:]+:(?P<service>[^:]+):(?:[^:]*:[^:]*:(?P<rest>.+)|(?:[^:]*:)?[^:]*\*)", re.DOTALL
)
# These three stand for their own character. Any other `${...}` is a policy variable.
ESCAPE = re.compile(r"\$\{([*?$])\}")


@dataclass(frozen=True, kw_only=True)
class Statement:
    """*actions* and both parts of each of *resources* are patterns for `fnmatch`."""

    allows: bool
    actions: Sequence[str]
    resources: Sequence[tuple[str, str]]
    conditions: Sequence[tuple[str, Sequence[str]]]

    def covers(self, asked: Permission) -> bool:
        service = asked.action.partition(":")[0]
        return (
            any(fnmatch.fnmatchcase(asked.action.lower(), each) for each in self.actions)
            and any(
                fnmatch.fnmatchcase(service, services) and fnmatch.fnmatchcase(resource, resources)
                for services, resources in self.resources
                for resource in (asked.resource, *asked.also_known_as)
                # An action that has no resource is matched only by a pattern for every resource.
                if resource or (services, resources) == ("*", "*")
            )
            and all(asked.context.get(key) in values for key, values in self.conditions)
        )


class Policy:
    """An identity's policy. Raises `ConfigError` for anything that it would not evaluate."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        validator = Validator("The policy")
        if not isinstance(document, Mapping):
            validator.refuse("it", "a JSON object, which is a dict in Python", type(document))
        _check_elements(validator, document, DOCUMENT_ELEMENTS, required=["Statement"])
        version = document.get("Version", VERSIONS[1])
        if version not in VERSIONS:
            validator.refuse("Version", repr(VERSIONS[0]), version)
        given = document["Statement"]
        self._statements = [
            _read_statement(Validator(f"Statement {number} of the policy"), each, version)
            for number, each in enumerate(given if isinstance(given, list | tuple) else [given], 1)
        ]

    def objection(self, asked: Permission) -> str | None:
        """Return why *asked* is denied, in AWS's words, or `None` if it is allowed."""
        effects = {each.allows for each in self._statements if each.covers(asked)}
        if False in effects:
            return "with an explicit deny in an identity-based policy"
        if not effects:
            return f"because no identity-based policy allows the {asked.action} action"
        return None


def _read_statement(validator: Validator, given: object, version: str) -> Statement:
    if not isinstance(given, Mapping):
        validator.refuse("it", "a JSON object", given)
    _check_elements(validator, given, STATEMENT_ELEMENTS, required=["Effect", "Action", "Resource"])
    if given["Effect"] not in ("Allow", "Deny"):
        validator.refuse("Effect", "'Allow' or 'Deny'", given["Effect"])
    rule = "'*' or such as 'sqs:SendMessage'"
    return Statement(
        allows=given["Effect"] == "Allow",
        actions=[
            validator.matching("Action", each, ACTION, rule).lower()
            for each in _strings(validator, "Action", given["Action"])
        ],
        resources=[
            _read_resource(validator, each, version)
            for each in _strings(validator, "Resource", given["Resource"])
        ],
        conditions=_read_conditions(validator, given.get("Condition", {}), version),
    )


def _read_resource(validator: Validator, text: str, version: str) -> tuple[str, str]:
    _check_variables(validator, text, version)
    if not (match := RESOURCE.fullmatch(text)):
        validator.refuse("Resource", "'*' or an ARN", text)
    service, rest = ((match[part] or "*").replace("[", "[[]") for part in ("service", "rest"))
    return service, ESCAPE.sub(r"[\1]", rest)


def _read_conditions(
    validator: Validator, given: object, version: str
) -> list[tuple[str, Sequence[str]]]:
    if not (isinstance(given, Mapping) and all(isinstance(v, Mapping) for v in given.values())):
        validator.refuse("Condition", "a JSON object of JSON objects", given)
    conditions: list[tuple[str, Sequence[str]]] = []
    for operator, tests in given.items():
        for key, wanted in tests.items():
            if CONDITIONS.get(str(key).lower()) != operator:
                _refuse(validator, f"the Condition {operator!r:.80} on {key!r:.80}")
            values = _strings(validator, key, wanted)
            for value in values:
                _check_variables(validator, value, version)
            conditions.append((key.lower(), [ESCAPE.sub(r"\1", each) for each in values]))
    return conditions


def _check_elements(
    validator: Validator, given: Mapping[str, Any], known: Sequence[str], required: Sequence[str]
) -> None:
    for name in given:
        if name not in known:
            _refuse(validator, f"the element {name!r:.80}")
    for name in required:
        if name not in given:
            raise ConfigError(f"{validator.subject} has no {name}")


def _check_variables(validator: Validator, text: str, version: str) -> None:
    if found := re.search(r"\$\{[^}]*\}?", ESCAPE.sub("-", text)):
        _refuse(validator, f"the policy variable {found[0]!r:.80}")
    if ESCAPE.search(text) and version != VERSIONS[0]:
        validator.refuse("Version", f"{VERSIONS[0]!r}, for '${{...}}' to have a meaning", version)


def _strings(validator: Validator, name: str, given: object) -> list[str]:
    values: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not (values and all(isinstance(each, str) for each in values)):
        validator.refuse(name, "a string, or a list of one or more strings", given)
    return values


def _refuse(validator: Validator, what: str) -> NoReturn:
    raise ConfigError(f"{validator.subject} has {what}, which LocalAws does not evaluate")
