"""What the calls to a queue and to a topic have in common."""

import abc
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..aws import AwsClient, AwsError
from ..aws._errors import is_throttle
from .wire import MAX_BATCH, Accepted, BatchReply, Entry

# An error quotes a bad address only if it looks like a name or an ARN. Other text may be a URL
# that holds a password or a token.
QUOTABLE_PATTERN = r"[\w .-]{0,200}|arn:[\w .:-]{0,200}"

# Each entry of a batch call needs an ID, by which the reply refers to it. We use its position.
ENTRY_IDS = tuple(str(position) for position in range(MAX_BATCH))

# What became of one entry of a batch call.
EntryResult = Accepted | AwsError


class ResolvedTarget(Protocol):
    """A queue or topic that has been found."""

    @property
    def account(self) -> str | None:
        """The ID of the account that owns it, if that is known."""

    async def attributes_if_allowed(self) -> dict[str, str]:
        """Return its attributes, or none if the role may not read them."""

    async def send(self, entries: Sequence[Entry]) -> list[EntryResult]:
        """Send 1 to 10 *entries* in one call, and return a result for each, in order.

        This never raises `AwsError`: if the whole call fails, its error is every entry's result.
        An entry's own error has the status 200, because the call itself succeeded.
        """


@dataclass(frozen=True, kw_only=True)
class TargetAddress(abc.ABC):
    """A queue or topic as the user named it. What the name, ARN or URL does not say is `None`."""

    name: str
    region: str | None = None
    account: str | None = None

    @property
    def fifo(self) -> bool:
        return self.name.endswith(".fifo")

    @property
    @abc.abstractmethod
    def sending_actions(self) -> Sequence[str]:
        """The IAM actions with which it is found, asked for its limits and sent to."""

    @abc.abstractmethod
    async def resolve(self, aws: AwsClient) -> ResolvedTarget:
        """Find it, or raise an `AwsError` that says what to check."""


def match_address(patterns: Iterable[str], address: object) -> dict[str, Any] | None:
    """Return the groups of the first of *patterns* that *address* matches."""
    for pattern in patterns:
        if isinstance(address, str) and (match := re.fullmatch(pattern, address, re.ASCII)):
            return match.groupdict()
    return None


def describe_bad_address(address: object, advice: str = "") -> str:
    """Return how an error shows *address*. The *advice* follows if it cannot be shown."""
    if not isinstance(address, str):
        return f"a value of type {type(address).__name__}"
    if re.fullmatch(QUOTABLE_PATTERN, address):
        return repr(address)
    return f"text that is not shown, as it may hold a secret{advice}"


def number_entries(entries: Sequence[Entry]) -> None:
    for entry, entry_id in zip(entries, ENTRY_IDS, strict=False):
        entry["Id"] = entry_id


def entry_results(call: str, entries: Sequence[Entry], reply: BatchReply) -> list[EntryResult]:
    """Return what became of each of the numbered *entries* of *call*."""
    results: dict[str, EntryResult] = {each.id: each for each in reply.successful or ()}
    for refused in reply.failed or ():
        # AWS may blame the sender for a throttled entry, which can still succeed later.
        retryable = not refused.sender_fault or is_throttle(refused.code)
        results[refused.id] = _entry_error(call, refused.code, retryable)
    # An entry that the reply does not mention is taken to have failed.
    return [results.get(entry["Id"]) or _entry_error(call, "NoAnswer", True) for entry in entries]


def _entry_error(call: str, code: str, retryable: bool) -> AwsError:
    text = f"{call} failed for this entry with {code[:80]!r}"
    return AwsError(text, code=code, status=200, retryable=retryable)
