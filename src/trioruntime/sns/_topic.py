"""Finding a topic, and every call that is made to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from .. import ConfigError
from .._messaging.outgoing import Encoded
from .._messaging.wire import Accepted, Attribute, Entry
from ..aws import AwsClient, AwsError
from ..aws._errors import Code, is_throttle, reworded
from ..sqs._queue import ENTRY_IDS, QUOTABLE_PATTERN, EntryResult

# The bytes in one message with its attributes, unless the topic sets `MaximumMessageSize`.
DEFAULT_MAX_BYTES = 256 * 2**10

# SNS allows 256 characters in a name, and the suffix ".fifo" counts towards them.
NAME_PATTERN = r"(?P<name>[\w-]{1,256}|[\w-]{1,251}\.fifo)"

# The ways to name a topic. Each group is a field of `TopicAddress`.
ADDRESS_PATTERNS = (
    NAME_PATTERN,
    rf"(?P<arn>arn:[\w-]+:sns:(?P<region>[a-z0-9-]+):\d+:{NAME_PATTERN})",
)

# The part of a caller's ARN that gives its partition and its account.
CALLER_ARN = re.compile(r"arn:(?P<partition>[\w-]+):\w+::(?P<account>\d+):", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class TopicAddress:
    """A topic as the user named it. A name alone has no *arn* and no *region*."""

    name: str
    arn: str | None = None
    region: str | None = None

    @classmethod
    def parse(cls, subject: str, topic: str) -> Self:
        """Read a name or an ARN, or raise a `ConfigError` that begins with *subject*."""
        shown = f"a value of type {type(topic).__name__}"
        if isinstance(topic, str):
            for pattern in ADDRESS_PATTERNS:
                if match := re.fullmatch(pattern, topic, re.ASCII):
                    return cls(**match.groupdict())
            quotable = re.fullmatch(QUOTABLE_PATTERN, topic)
            shown = repr(topic) if quotable else "text that is not shown, as it may hold a secret"
        raise ConfigError(
            f"{subject}: topic must be a topic's ARN or name (up to 256 letters, digits, '-' and "
            f"'_', perhaps ending in '.fifo'), got {shown}"
        )

    @property
    def fifo(self) -> bool:
        return self.name.endswith(".fifo")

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
    """A topic's ARN, and the client through which it is reached."""

    arn: str
    aws: AwsClient

    async def attributes_if_allowed(self) -> dict[str, str]:
        """Return the topic's attributes, or none if the role may not read them."""
        try:
            reply = await self.aws.call("sns", "GetTopicAttributes", TopicArn=self.arn)
        except AwsError as error:
            if error.matches("AuthorizationError", "AccessDenied", "AccessDeniedException"):
                return {}
            raise self._explain(error) from None
        return reply.get("Attributes") or {}

    async def send(self, entries: Sequence[Entry]) -> list[EntryResult]:
        """Publish 1 to 10 *entries* in one call, and return a result for each, in order.

        This never raises `AwsError`: if the whole call fails, its error is every entry's result.
        """
        for entry, entry_id in zip(entries, ENTRY_IDS, strict=False):
            entry["Id"] = entry_id
        try:
            reply = await self.aws.call(
                "sns", "PublishBatch", TopicArn=self.arn, PublishBatchRequestEntries=entries
            )
        except AwsError as error:
            return [self._explain(error)] * len(entries)
        results: dict[str, EntryResult] = {
            each.get("Id"): Accepted(each.get("Id"), each.get("MessageId") or "")
            for each in reply.get("Successful") or ()
        }
        for refused in reply.get("Failed") or ():
            code = refused.get("Code") or "NoCode"
            # SNS may blame the sender for a throttled entry, which can still succeed later.
            retryable = not refused.get("SenderFault") or is_throttle(code)
            results[refused.get("Id")] = _entry_error(code, retryable)
        # An entry that the reply does not mention is taken to have failed.
        return [
            results.get(entry["Id"]) or _entry_error("NoAnswer", retryable=True)
            for entry in entries
        ]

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


def _entry_error(code: str, retryable: bool) -> AwsError:
    """Return the error of one entry. Its status is 200, because the call itself succeeded."""
    text = f"sns PublishBatch failed for this entry with {code[:80]!r}"
    return AwsError(text, code=code, status=200, retryable=retryable)
