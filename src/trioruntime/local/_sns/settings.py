"""The attributes of topics and of subscriptions: their limits, defaults and parsed values."""

import json
import re
from collections.abc import Mapping

from .._service import ErrorReply
from .._sqs.settings import parse_choice, parse_number
from .errors import invalid
from .filtering import FilterPolicy

# The range and the default of a topic's MaximumMessageSize.
SIZE_LIMITS = (1024, 2**20)
DEFAULT_SIZE_LIMIT = 2**18

# The attributes that only a FIFO topic has, with their allowed values. The default comes first.
FIFO_ATTRIBUTES = {
    "FifoTopic": ("true",),
    "ContentBasedDeduplication": ("false", "true"),
    "FifoThroughputScope": ("Topic", "MessageGroup"),
}

# The attributes of a topic that are stored as they are given, and have no effect here.
TEXT_ATTRIBUTE = re.compile(
    "DeliveryPolicy|DisplayName|KmsMasterKeyId|Policy|SignatureVersion|TracingConfig"
    "|[A-Za-z]+Feedback(RoleArn|SampleRate)"
)

# The default comes first.
FILTER_SCOPES = ("MessageAttributes", "MessageBody")


class TopicSettings:
    """Checked *attributes*, with the defaults filled in."""

    def __init__(self, attributes: Mapping[str, str], *, fifo: bool) -> None:
        choices = FIFO_ATTRIBUTES if fifo else {}
        self.attributes = {"MaximumMessageSize": str(DEFAULT_SIZE_LIMIT)}
        self.attributes |= {name: allowed[0] for name, allowed in choices.items()}
        for name, value in attributes.items():
            if name == "MaximumMessageSize":
                self.attributes[name] = str(parse_number(name, value, *SIZE_LIMITS, _bad_value))
            elif name in choices:
                self.attributes[name] = parse_choice(name, value, choices[name], _bad_value)
            elif TEXT_ATTRIBUTE.fullmatch(name):
                self.attributes[name] = value
            elif (name, value.lower()) != ("FifoTopic", "false"):
                raise _unknown_attribute(name, "topic")

        self.fifo = fifo
        self.max_bytes = int(self.attributes["MaximumMessageSize"])
        self.dedup_by_content = self.attributes.get("ContentBasedDeduplication") == "true"
        self.dedup_by_group = self.attributes.get("FifoThroughputScope") == "MessageGroup"


class SubscriptionSettings:
    """Checked *attributes*, with the defaults filled in."""

    def __init__(self, attributes: Mapping[str, str]) -> None:
        self.attributes = {"RawMessageDelivery": "false"}
        for name, value in attributes.items():
            if name == "RawMessageDelivery":
                self.attributes[name] = parse_choice(name, value, ("false", "true"), _bad_value)
            elif name == "FilterPolicyScope":
                self.attributes[name] = parse_choice(name, value, FILTER_SCOPES, _bad_value)
            elif name not in ("DeliveryPolicy", "FilterPolicy", "RedrivePolicy"):
                raise _unknown_attribute(name, "subscription")
            elif value:
                # An empty value is left out, which is how a client removes a policy.
                self.attributes[name] = value

        self.raw = self.attributes["RawMessageDelivery"] == "true"
        on_body = self.value_of("FilterPolicyScope") == "MessageBody"
        self.filter = FilterPolicy(self.attributes.get("FilterPolicy", "{}"), on_body=on_body)
        policy = self.attributes.get("RedrivePolicy")
        self.dead_letter_arn = _parse_redrive_policy(policy) if policy else None

    def value_of(self, name: str) -> str | None:
        """Return an attribute's value, or the default that SNS applies without reporting it."""
        default = FILTER_SCOPES[0] if name == "FilterPolicyScope" else None
        return self.attributes.get(name, default)


def _unknown_attribute(name: str, owner: str) -> ErrorReply:
    return invalid("Attributes", f"LocalAws has no attribute {name[:80]!r} for this {owner}")


def _bad_value(name: str, allowed: str) -> ErrorReply:
    return invalid(name, f"Must be {allowed}")


def _parse_redrive_policy(text: str) -> str:
    try:
        return str(json.loads(text)["deadLetterTargetArn"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise invalid("RedrivePolicy", "Must be a JSON object with deadLetterTargetArn") from None
