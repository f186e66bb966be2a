"""Finding a topic, and every call that is made to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from .. import ConfigError
from .._messaging.calls import (
    EntryResult,
    TargetAddress,
    describe_bad_address,
    entry_results,
    match_address,
    number_entries,
)
from .._messaging.outgoing import Encoded
from .._messaging.wire import Attribute, BatchReply, Entry
from ..aws import AwsClient, AwsError
from ..aws._errors import Code, reworded

# The bytes in one message with its attributes, unless the topic sets `MaximumMessageSize`.
DEFAULT_MAX_BYTES = 256 * 2**10

# SNS allows 256 characters in a name, and the suffix ".fifo" counts towards them.
NAME_PATTERN = r"(?P<name>[\w-]{1,256}|[\w-]{1,251}\.fifo)"

# The ways to name a topic. Each group is a field of `TopicAddress`.
ADDRESS_PATTERNS = (
    NAME_PATTERN,
    rf"(?P<arn>arn:[\w-]+:sns:(?P<region>[a-z0-9-]+):(?P<account>\d+):{NAME_PATTERN})",
)

# The part of a caller's ARN that gives its partition and its account.
CALLER_ARN = re.compile(r"arn:(?P<partition>[\w-]+):\w+::(?P<account>\d+):", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class TopicAddress(TargetAddress):
    """A topic as the user named it. A name alone has no *arn*, *region* or *account*."""

    arn: str | None = None

    @classmethod
    def parse(cls, subject: str, topic: str) -> Self:
        """Read a name or an ARN, or raise a `ConfigError` that begins with *subject*."""
        if parts := match_address(ADDRESS_PATTERNS, topic):
            return cls(**parts)
        raise ConfigError(
            f"{subject}: topic must be a topic's ARN or name (up to 256 letters, digits, '-' and "
            f"'_', perhaps ending in '.fifo'), got {describe_bad_address(topic)}"
        )

    @property
    def sending_actions(self) -> Sequence[str]:
        return ("sns:GetTopicAttributes", "sns:Publish")

    async def resolve(self, aws: AwsClient) -> "Topic":
        """Return the topic at this address. Every call goes to the region of its ARN."""
        if self.arn:
            return Topic(self.arn, aws.with_options(region=self.region))
        # No call of SNS turns a name into an ARN, except the one that would create a misspelt
        # topic. STS says whose credentials these are, and needs no permission for that.
        identity = await aws.call("sts", "GetCallerIdentity")
        caller = CALLER_ARN.match(identity.get("Arn") or "")
        if caller is None:
            text = "sts GetCallerIdentity named no account; give the topic's ARN instead"
            raise AwsError(text, code=Code.BAD_REPLY)
        region = await aws._region_for("sns")
        return Topic(f"arn:{caller['partition']}:sns:{region}:{caller['account']}:{self.name}", aws)


@dataclass(frozen=True)
class Topic:
    """The `ResolvedTarget` of a topic: its ARN, and the client through which it is reached."""

    arn: str
    aws: AwsClient

    @property
    def account(self) -> str:
        return self.arn.split(":")[4]

    async def attributes_if_allowed(self) -> dict[str, str]:
        try:
            reply = await self.aws.call("sns", "GetTopicAttributes", TopicArn=self.arn)
        except AwsError as error:
            if error.matches("AuthorizationError", "AccessDenied", "AccessDeniedException"):
                return {}
            raise self._explain(error) from None
        return reply.get("Attributes") or {}

    async def send(self, entries: Sequence[Entry]) -> list[EntryResult]:
        number_entries(entries)
        try:
            reply = await self.aws.call_as(
                BatchReply,
                "sns",
                "PublishBatch",
                TopicArn=self.arn,
                PublishBatchRequestEntries=entries,
            )
        except AwsError as error:
            return [self._explain(error)] * len(entries)
        return entry_results("sns PublishBatch", entries, reply)

    def _explain(self, error: AwsError) -> AwsError:
        """Return *error*, reworded with the next step if it says that there is no such topic."""
        if not error.matches("NotFound", "NotFoundException"):
            return error
        text = f"the topic {self.arn} does not exist; create it, or check its region and account"
        return reworded(error, text, retryable=False)


def topic_entry(message: Encoded) -> Entry:
    """Return *message* as an entry of `PublishBatch`."""
    entry: Entry = {"Message": message.body}
    if message.attributes:
        entry["MessageAttributes"] = {
            name: _attribute_value(attribute) for name, attribute in message.attributes.items()
        }
    if message.subject is not None:
        entry["Subject"] = message.subject
    if message.group is not None:
        entry["MessageGroupId"] = message.group
    if message.dedup_id is not None:
        entry["MessageDeduplicationId"] = message.dedup_id
    return entry


def _attribute_value(attribute: Attribute) -> dict[str, Any]:
    key = "StringValue" if attribute.binary_value is None else "BinaryValue"
    return {"DataType": attribute.data_type, key: attribute.value}
