"""Finding a queue, and every call that is made to it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from .. import ConfigError
from .._messaging.calls import (
    EntryResult,
    TargetAddress,
    describe_bad_address,
    entry_results,
    match_address,
    number_entries,
)
from .._messaging.content import attributes_size
from .._messaging.wire import (
    MAX_BYTES,
    BatchReply,
    Entry,
    QueueAttributesReply,
    QueueUrlReply,
    Received,
    ReceiveReply,
)
from ..aws import AwsClient, AwsError
from ..aws._errors import NO_QUEUE, reworded

# SQS allows 80 characters in a name, and the suffix ".fifo" counts towards them.
NAME_PATTERN = r"(?P<name>[\w-]{1,80}|[\w-]{1,75}\.fifo)"

# The name of a region also decides its partition, such as China or GovCloud.
REGION_PATTERN = r"(?P<region>[a-z]+(-[a-z]+)+-\d+)"

# The ways to name a queue, which are tried in order. Each group is a field of `Address`. A URL may
# have no user, password or query, because it is logged and is stored in dead letters.
ADDRESS_PATTERNS = (
    NAME_PATTERN,
    rf"arn:[\w-]+:sqs:(?P<region>[a-z0-9-]+):(?P<account>\d+):{NAME_PATTERN}",
    rf"(?P<url>https?://[^\s@?#]+?(/(?P<account>\d+))?/{NAME_PATTERN})",
)

# The beginnings of the URLs that give a region, in lower case and without the scheme. The domain
# is left open, because each partition has its own, and another one for dual-stack.
URL_REGION_PATTERNS = (
    # The standard, FIPS and dual-stack hosts, and those of a VPC endpoint.
    rf"(vpce-[\w-]+\.)?sqs(-fips)?\.{REGION_PATTERN}\.",
    # The legacy hosts.
    rf"{REGION_PATTERN}\.queue\.",
    # LocalStack can put the region in the path.
    rf"[^/]+/queue/{REGION_PATTERN}/",
)

# The legacy host of us-east-1 is the only one at AWS that does not name its region.
US_EAST_1_PATTERN = r"queue\.amazonaws\.com[:/]"

# The system attributes that a consumer reads. Asking for all would make every reply longer.
SYSTEM_ATTRIBUTES = ("ApproximateReceiveCount", "SentTimestamp", "MessageGroupId", "AWSTraceHeader")
FIFO_SYSTEM_ATTRIBUTES = (*SYSTEM_ATTRIBUTES, "SequenceNumber")


@dataclass(frozen=True, kw_only=True)
class Address(TargetAddress):
    """A queue as the user named it."""

    url: str | None = None

    @classmethod
    def parse(cls, subject: str, queue: str) -> Self:
        """Read a name, ARN or URL, or raise a `ConfigError` that begins with *subject*."""
        if parts := match_address(ADDRESS_PATTERNS, queue):
            if "url" in parts:
                parts["region"] = _region_of(queue)
            return cls(**parts)
        advice = "; a URL must end in the queue's name, and have no user, password or query"
        raise ConfigError(
            f"{subject}: queue must be a queue's URL, ARN or name (up to 80 letters, digits, '-' "
            f"and '_', perhaps ending in '.fifo'), got {describe_bad_address(queue, advice)}"
        )

    @property
    def finding_actions(self) -> Sequence[str]:
        """The IAM actions that `resolve` needs."""
        return () if self.url else ("sqs:GetQueueUrl",)

    @property
    def sending_actions(self) -> Sequence[str]:
        return (*self.finding_actions, "sqs:GetQueueAttributes", "sqs:SendMessage")

    def could_be(self, other: "Address") -> bool:
        """Say whether the name, the account and the region agree, as far as both give them.

        URLs are not compared, because one queue has several.
        """
        if self.name != other.name:
            return False
        parts = [(self.account, other.account), (self.region, other.region)]
        return all(ours == theirs for ours, theirs in parts if ours and theirs)

    async def resolve(self, aws: AwsClient) -> "Queue":
        """Return the queue at this address. SQS is asked for its URL unless that was given.

        Every call goes to the address's region, or to that of *aws* if the address gives none.
        The host of a URL is never called: a dead letter's sender can choose that URL.
        """
        if self.region:
            aws = aws.with_options(region=self.region)
        if self.url:
            return Queue(self, self.url, aws)
        owner = {"QueueOwnerAWSAccountId": self.account} if self.account else {}
        try:
            reply = await aws.call_as(
                QueueUrlReply, "sqs", "GetQueueUrl", QueueName=self.name, **owner
            )
        except AwsError as error:
            raise self.explain(error) from None
        return Queue(self, reply.queue_url, aws)

    def explain(self, error: AwsError) -> AwsError:
        """Return *error*, reworded with the next step if it says that there is no such queue."""
        if not error.matches(*NO_QUEUE):
            return error
        where = f" in {self.region}" if self.region else ""
        settings = "the address" if self.region else "AWS_REGION, the account"
        text = (
            f"the queue {self.name!r} does not exist{where}, or these credentials may not see it; "
            f"create it, or check {settings} and the permission sqs:GetQueueUrl"
        )
        return reworded(error, text, retryable=False)


@dataclass(frozen=True)
class Queue:
    """A queue that has been found, and the client through which it is reached.

    `send`, `delete` and `change_visibility` each make one batch call of 1 to 10 entries. They
    return one result for each entry, in order, and never raise `AwsError`: if the whole call
    fails, its error is the result of every entry.
    """

    address: Address
    url: str
    aws: AwsClient
    # What aborts each batch call in flight. The queues that `trying_once` and `sibling` return
    # share this set, so that one `abort_batches` reaches their calls too.
    _aborts: set[Callable[[], None]] = field(default_factory=set)

    @property
    def account(self) -> str | None:
        return (match_address(ADDRESS_PATTERNS, self.url) or {}).get("account")

    def trying_once(self, timeout: float) -> "Queue":
        """Return a view whose calls make one attempt, for a stage that does its own retrying."""
        return replace(self, aws=self.aws.with_options(timeout=timeout, attempts=1))

    async def sibling(self, address: Address) -> "Queue":
        """Find another queue through the same client. `abort_batches` applies to both.

        An *address* that gives no region is looked up in this queue's region.
        """
        found = await address.resolve(self.aws)
        return replace(found, _aborts=self._aborts)

    def full_address(self, attributes: Mapping[str, str]) -> Address:
        """Return the address with all that is known of the queue's region and account.

        *attributes* are the queue's own, and may be empty if the role may not read them.
        """
        found = Address.parse("the reply of SQS", attributes.get("QueueArn") or self.url)
        return replace(found, region=found.region or self.address.region)

    def abort_batches(self) -> None:
        """Make the batch calls in flight time out now, with those of every view and sibling."""
        for abort in self._aborts:
            abort()

    async def attributes(self) -> dict[str, str]:
        """Return all of the queue's attributes, such as `VisibilityTimeout`."""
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

    async def receive(
        self,
        max_messages: int,
        wait: int,
        visibility: int,
        *,
        system_attributes: Sequence[str] | None = None,
        attempt_id: str | None = None,
    ) -> list[Received]:
        """Wait up to *wait* seconds for messages, which SQS hides for *visibility* seconds.

        Pass `system_attributes=["All"]` to get `dead_letter_queue_source_arn` as well.

        *attempt_id* is for a FIFO queue. If a receive is repeated with the same one within five
        minutes, SQS returns the same messages, so a lost reply does not block their groups.
        """
        if system_attributes is None:
            system_attributes = FIFO_SYSTEM_ATTRIBUTES if self.address.fifo else SYSTEM_ATTRIBUTES
        params: dict[str, object] = {
            "QueueUrl": self.url,
            "MaxNumberOfMessages": max_messages,
            "WaitTimeSeconds": wait,
            "VisibilityTimeout": visibility,
            "MessageSystemAttributeNames": system_attributes,
            "MessageAttributeNames": ("All",),
        }
        if attempt_id:
            params["ReceiveRequestAttemptId"] = attempt_id
        reply = await self.aws._call(ReceiveReply, "sqs", "ReceiveMessage", params)
        # The caller has room for only as many as it asked for, even if a faulty server sends more.
        return (reply.messages or [])[:max_messages]

    async def send(self, entries: Sequence[Entry]) -> list[EntryResult]:
        """Send the messages in *entries*, which come from `queue_entry` or `copy_of`."""
        return await self._batch("SendMessageBatch", entries)

    async def send_all(self, entries: list[Entry]) -> list[EntryResult]:
        """Like `send`, in as many calls as the size of *entries* needs."""
        return [result for call in _within_size_limit(entries) for result in await self.send(call)]

    async def delete(self, receipt_handles: Iterable[str]) -> list[EntryResult]:
        """Delete the messages that were received with *receipt_handles*."""
        entries = [{"ReceiptHandle": handle} for handle in receipt_handles]
        return await self._batch("DeleteMessageBatch", entries)

    async def change_visibility(self, changes: Iterable[tuple[str, int]]) -> list[EntryResult]:
        """For each `(receipt_handle, seconds)`, hide that message for that long from now."""
        entries = [
            {"ReceiptHandle": handle, "VisibilityTimeout": seconds} for handle, seconds in changes
        ]
        return await self._batch("ChangeMessageVisibilityBatch", entries)

    async def _batch(self, operation: str, entries: Sequence[Entry]) -> list[EntryResult]:
        """Make one batch call, and return what became of each entry, also if the call failed."""
        number_entries(entries)
        params: dict[str, object] = {"QueueUrl": self.url, "Entries": entries}
        try:
            reply = await self.aws._call(BatchReply, "sqs", operation, params, self._aborts)
        except AwsError as error:
            return [error] * len(entries)
        return entry_results(f"sqs {operation}", entries, reply)


def _within_size_limit(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Split *entries* into runs that each fit in one call."""
    call: list[Entry] = []
    total = 0
    for entry in entries:
        size = len(entry["MessageBody"].encode())
        size += attributes_size(entry.get("MessageAttributes", {}))
        if call and total + size > MAX_BYTES:
            yield call
            call, total = [], 0
        call.append(entry)
        total += size
    yield call


def _region_of(url: str) -> str | None:
    """Return the region that a queue's URL gives. An emulator's or a proxy's may give none."""
    location = url.lower().partition("://")[2]
    if re.match(US_EAST_1_PATTERN, location):
        return "us-east-1"
    for pattern in URL_REGION_PATTERNS:
        if match := re.match(pattern, location, re.ASCII):
            return match["region"]
    return None
