"""Finding a queue, and the calls to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import trio

from .._core.errors import ConfigError
from ..aws import AwsClient, AwsError
from ..aws._errors import NO_QUEUE, Code, is_throttle, reworded
from ._wire import (
    Accepted,
    BatchReply,
    Entry,
    QueueAttributesReply,
    QueueUrlReply,
    Received,
    ReceiveReply,
)

NAME = r"(?P<name>[\w-]{1,80}|[\w-]{1,75}\.fifo)"
FORMS = (
    NAME,
    rf"arn:[\w-]+:sqs:(?P<region>[a-z0-9-]+):(?P<account>\d+):{NAME}",
    rf"(?P<url>https?://sqs(-fips)?\.(?P<region>[a-z]+(-[a-z]+)+-\d+)\.[^\s@]+/{NAME})",
    rf"(?P<url>https?://[^\s@]+/{NAME})",
)
SYSTEM_ATTRIBUTES = ("ApproximateReceiveCount", "SentTimestamp", "MessageGroupId")
BATCH_IDS = tuple("0123456789")


@dataclass(frozen=True, kw_only=True)
class Address:
    """A queue as the user named it."""

    name: str
    url: str | None = None
    region: str | None = None
    account: str | None = None

    @classmethod
    def parse(cls, subject: str, queue: str) -> Self:
        for form in FORMS if isinstance(queue, str) else ():
            if match := re.fullmatch(form, queue, re.ASCII):
                return cls(**match.groupdict())
        raise ConfigError(
            f"{subject}: queue must be a queue's URL, ARN or name (up to 80 letters, digits, '-' "
            f"and '_', perhaps ending in '.fifo'), got {queue!r}"
        )

    @property
    def fifo(self) -> bool:
        return self.name.endswith(".fifo")

    def could_be(self, other: "Address") -> bool:
        """Say whether nothing tells the two apart."""
        pairs = (self.url, other.url), (self.account, other.account), (self.region, other.region)
        return self.name == other.name and all(a == b for a, b in pairs if a and b)

    async def resolve(self, aws: AwsClient) -> "Queue":
        if self.url:
            return Queue(self, self.url, aws)
        owner = {"QueueOwnerAWSAccountId": self.account} if self.account else {}
        try:
            found = await aws.call_as(
                QueueUrlReply, "sqs", "GetQueueUrl", QueueName=self.name, **owner
            )
        except AwsError as error:
            raise self.explain(error) from None
        return Queue(self, found.queue_url, aws)

    def explain(self, error: AwsError) -> AwsError:
        if not error.matches(*NO_QUEUE):
            return error
        text = (
            f"the queue {self.name!r} does not exist, or these credentials may not see it; create "
            "it, or check AWS_REGION, the account and the permission sqs:GetQueueUrl"
        )
        return reworded(error, text, retryable=False)


@dataclass(frozen=True)
class Queue:
    """A queue that has been found, and the client through which it is reached."""

    address: Address
    url: str
    aws: AwsClient
    batches_out: set[trio.CancelScope] = field(default_factory=set)

    def trying_once(self, timeout: float) -> "Queue":
        """Return a view whose calls make one attempt, for a stage that does its own retrying."""
        return replace(self, aws=self.aws.with_options(timeout=timeout, attempts=1))

    def abort_batches(self) -> None:
        """Make the batch calls on the wire, of this and every view, time out now."""
        for call in self.batches_out:
            call.cancel()

    async def attributes(self) -> dict[str, str]:
        try:
            reply = await self.aws.call_as(
                QueueAttributesReply,
                "sqs",
                "GetQueueAttributes",
                QueueUrl=self.url,
                AttributeNames=["All"],
            )
        except AwsError as error:
            raise self.address.explain(error) from None
        return reply.attributes

    async def attributes_if_allowed(self) -> dict[str, str]:
        """Like `attributes`, but empty if the role may not read them."""
        try:
            return await self.attributes()
        except AwsError as error:
            if error.matches("AccessDenied", "AccessDeniedException"):
                return {}
            raise

    async def receive(self, most: int, wait: int, visibility: int) -> list[Received]:
        reply = await self.aws.call_as(
            ReceiveReply,
            "sqs",
            "ReceiveMessage",
            QueueUrl=self.url,
            MaxNumberOfMessages=most,
            WaitTimeSeconds=wait,
            VisibilityTimeout=visibility,
            MessageSystemAttributeNames=SYSTEM_ATTRIBUTES,
            MessageAttributeNames=("All",),
        )
        return (reply.messages or [])[:most]

    async def batch(self, operation: str, entries: Sequence[Entry]) -> list[Accepted | AwsError]:
        """Make one batch call, and return what became of each entry, also if the call failed."""
        for entry, entry_id in zip(entries, BATCH_IDS, strict=False):
            entry["Id"] = entry_id
        try:
            reply = await self._call_batch(operation, entries)
        except AwsError as error:
            return [error] * len(entries)
        results: dict[str, Accepted | AwsError] = {each.id: each for each in reply.successful or ()}
        for each in reply.failed or ():
            retryable = not each.sender_fault or is_throttle(each.code)
            results[each.id] = _entry_error(operation, each.code, retryable)
        return [
            results.get(entry["Id"]) or _entry_error(operation, "NoAnswer", retryable=True)
            for entry in entries
        ]

    async def _call_batch(self, operation: str, entries: Sequence[Entry]) -> BatchReply:
        with trio.CancelScope() as call:
            self.batches_out.add(call)
            try:
                return await self.aws.call_as(
                    BatchReply, "sqs", operation, QueueUrl=self.url, Entries=entries
                )
            finally:
                self.batches_out.remove(call)
        raise AwsError(f"sqs {operation} gave no answer in time", code=Code.TIMEOUT, retryable=True)


def _entry_error(operation: str, code: str, retryable: bool) -> AwsError:
    text = f"sqs {operation} failed for this entry with {code[:80]!r}"
    return AwsError(text, code=code, status=200, retryable=retryable)
