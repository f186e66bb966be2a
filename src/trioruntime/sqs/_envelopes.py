"""What SNS, S3 and EventBridge put around a message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Sns(Generic[T]):
    """A message from an SNS topic. Raw delivery leaves only `message` and `attributes`.

    Its signature is not checked: let the queue's policy say which topics may send.
    """

    message: T = field(repr=False)
    attributes: Mapping[str, str | bytes] = field(default_factory=dict, repr=False)
    id: str | None = None
    topic_arn: str | None = None
    subject: str | None = None
    timestamp: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class S3Record:
    """One change to one object. *key* is decoded, and *bucket* is the bucket's name."""

    bucket: str
    key: str
    event_name: str = ""
    event_time: datetime | None = None
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None


@dataclass(frozen=True, kw_only=True)
class S3Event:
    """An S3 notification. S3's test event is acknowledged, and never reaches the handler."""

    records: Sequence[S3Record]


@dataclass(frozen=True, kw_only=True)
class EventBridge(Generic[T]):
    """An event from an EventBridge rule."""

    detail: T = field(repr=False)
    detail_type: str = ""
    source: str = ""
    id: str = ""
    account: str = ""
    region: str = ""
    time: datetime | None = None
    resources: Sequence[str] = ()
