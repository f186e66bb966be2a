"""A queue's attributes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from .._service import Refusal
from .content import MAX_BYTES, MAX_DELAY

MAX_VISIBILITY = 43_200
MAX_WAIT = 20

NUMBERS = {  # The lowest value, the highest and the default.
    "DelaySeconds": (0, MAX_DELAY, 0),
    "MaximumMessageSize": (1024, MAX_BYTES, MAX_BYTES),
    "MessageRetentionPeriod": (60, 14 * 86_400, 4 * 86_400),
    "ReceiveMessageWaitTimeSeconds": (0, MAX_WAIT, 0),
    "VisibilityTimeout": (0, MAX_VISIBILITY, 30),
}
FIFO_CHOICES = {  # The default comes first.
    "FifoQueue": ("true",),
    "ContentBasedDeduplication": ("false", "true"),
    "DeduplicationScope": ("queue", "messageGroup"),
    "FifoThroughputLimit": ("perQueue", "perMessageGroupId"),
}
TEXTS = (  # Only the first has an effect here.
    "RedrivePolicy",
    "RedriveAllowPolicy",
    "Policy",
    "KmsMasterKeyId",
    "KmsDataKeyReusePeriodSeconds",
    "SqsManagedSseEnabled",
)


@dataclass(frozen=True)
class Redrive:
    arn: str
    max_receives: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            policy = json.loads(text)
            arn, count = policy["deadLetterTargetArn"], policy.get("maxReceiveCount", 10)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise bad_value("RedrivePolicy", "a JSON object with deadLetterTargetArn") from None
        return cls(str(arn), _number("maxReceiveCount", str(count), 1, 1000))


class QueueSettings:
    """Checked *attributes*, with the defaults filled in."""

    def __init__(self, attributes: Mapping[str, str], *, fifo: bool) -> None:
        choices = FIFO_CHOICES if fifo else {}
        self.attributes = {name: str(default) for name, (_, _, default) in NUMBERS.items()}
        self.attributes |= {name: allowed[0] for name, allowed in choices.items()}
        for name, value in attributes.items():
            if name in NUMBERS:
                self.attributes[name] = str(_number(name, value, *NUMBERS[name][:2]))
            elif name in choices:
                self.attributes[name] = _choice(name, value, choices[name])
            elif name not in TEXTS:
                raise unknown_attribute(name)
            elif value:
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
        self.redrive = Redrive.parse(policy) if policy else None


def unknown_attribute(name: str) -> Refusal:
    return Refusal("InvalidAttributeName", f"Unknown attribute {name[:80]!r} for this queue.")


def bad_value(name: str, allowed: str) -> Refusal:
    return Refusal("InvalidAttributeValue", f"The value of {name} must be {allowed}.")


def _number(name: str, text: str, low: int, high: int) -> int:
    if not (re.fullmatch("[0-9]{1,10}", text) and low <= int(text) <= high):
        raise bad_value(name, f"a whole number from {low} to {high}")
    return int(text)


def _choice(name: str, text: str, allowed: tuple[str, ...]) -> str:
    for choice in allowed:
        if text.lower() == choice.lower():
            return choice
    raise bad_value(name, " or ".join(allowed))
