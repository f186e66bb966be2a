"""A queue's attributes: their limits, their defaults and their parsed values."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from .._service import ErrorReply, invalid
from .content import MAX_BYTES, MAX_DELAY

# SQS's limits, in seconds, on a visibility timeout and on a long poll.
MAX_VISIBILITY = 43_200
MAX_WAIT = 20

# The maxReceiveCount of a redrive policy that gives none, and the highest that SQS allows.
DEFAULT_RECEIVE_COUNT = 10
MAX_RECEIVE_COUNT = 1000

# Makes the error for an attribute, from its name and what is allowed. SNS has one of its own.
Refusal = Callable[[str, str], ErrorReply]


class NumberRule(NamedTuple):
    low: int
    high: int
    default: int


NUMBER_ATTRIBUTES = {
    "DelaySeconds": NumberRule(low=0, high=MAX_DELAY, default=0),
    "MaximumMessageSize": NumberRule(low=1024, high=MAX_BYTES, default=MAX_BYTES),
    "MessageRetentionPeriod": NumberRule(low=60, high=14 * 86_400, default=4 * 86_400),
    "ReceiveMessageWaitTimeSeconds": NumberRule(low=0, high=MAX_WAIT, default=0),
    "VisibilityTimeout": NumberRule(low=0, high=MAX_VISIBILITY, default=30),
}

# The attributes that only a FIFO queue has, with their allowed values. The default comes first.
FIFO_ATTRIBUTES = {
    "FifoQueue": ("true",),
    "ContentBasedDeduplication": ("false", "true"),
    "DeduplicationScope": ("queue", "messageGroup"),
    "FifoThroughputLimit": ("perQueue", "perMessageGroupId"),
}

# The attributes that are stored as they are given. Only RedrivePolicy has an effect here.
TEXT_ATTRIBUTES = (
    "RedrivePolicy",
    "RedriveAllowPolicy",
    "Policy",
    "KmsMasterKeyId",
    "KmsDataKeyReusePeriodSeconds",
    "SqsManagedSseEnabled",
)


@dataclass(frozen=True)
class RedrivePolicy:
    arn: str
    max_receives: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            policy = json.loads(text)
            arn = policy["deadLetterTargetArn"]
            count = policy.get("maxReceiveCount", DEFAULT_RECEIVE_COUNT)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise invalid(
                "RedrivePolicy", "Must be a JSON object with deadLetterTargetArn"
            ) from None
        try:
            return cls(str(arn), parse_number("maxReceiveCount", str(count), 1, MAX_RECEIVE_COUNT))
        except ErrorReply as error:
            raise invalid("RedrivePolicy", str(error).removesuffix(".")) from None


class QueueSettings:
    """Checked *attributes*, with the defaults filled in."""

    def __init__(self, attributes: Mapping[str, str], *, fifo: bool) -> None:
        choices = FIFO_ATTRIBUTES if fifo else {}
        self.attributes = {name: str(rule.default) for name, rule in NUMBER_ATTRIBUTES.items()}
        self.attributes |= {name: allowed[0] for name, allowed in choices.items()}
        for name, value in attributes.items():
            if name in NUMBER_ATTRIBUTES:
                rule = NUMBER_ATTRIBUTES[name]
                self.attributes[name] = str(parse_number(name, value, rule.low, rule.high))
            elif name in choices:
                self.attributes[name] = parse_choice(name, value, choices[name])
            elif name not in TEXT_ATTRIBUTES:
                raise unknown_attribute(name)
            elif value:
                # An empty value is left out, which is how a client removes a policy.
                self.attributes[name] = value

        self.fifo = fifo
        self.delay = int(self.attributes["DelaySeconds"])
        self.max_bytes = int(self.attributes["MaximumMessageSize"])
        self.retention = int(self.attributes["MessageRetentionPeriod"])
        self.wait = int(self.attributes["ReceiveMessageWaitTimeSeconds"])
        self.visibility = int(self.attributes["VisibilityTimeout"])
        self.dedup_by_content = self.attributes.get("ContentBasedDeduplication") == "true"
        self.dedup_by_group = self.attributes.get("DeduplicationScope") == "messageGroup"
        policy = self.attributes.get("RedrivePolicy")
        self.redrive = RedrivePolicy.parse(policy) if policy else None


def unknown_attribute(name: str) -> ErrorReply:
    return ErrorReply("InvalidAttributeName", f"Unknown attribute {name[:80]!r} for this queue.")


def bad_value(name: str, allowed: str) -> ErrorReply:
    return ErrorReply("InvalidAttributeValue", f"The value of {name} must be {allowed}.")


def parse_number(name: str, text: str, low: int, high: int, refusal: Refusal = bad_value) -> int:
    if not (re.fullmatch("[0-9]{1,10}", text) and low <= int(text) <= high):
        raise refusal(name, f"a whole number from {low} to {high}")
    return int(text)


def parse_choice(name: str, text: str, allowed: Sequence[str], refusal: Refusal = bad_value) -> str:
    for choice in allowed:
        if text.lower() == choice.lower():
            return choice
    raise refusal(name, " or ".join(allowed))
