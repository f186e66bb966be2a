"""The setting that says where payloads are stored, and which may be read."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from ..aws._s3 import UNSUPPORTED_BUCKET_SUFFIXES
from ..lowlevel import Validator
from .pointer import Pointer, is_plain_key

# Old buckets may have capitals and underscores. What `AwsClient` would refuse does not match.
BUCKET_NAME = re.compile(
    r"[A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9]"
    + "".join(f"(?<!{suffix})" for suffix in UNSUPPORTED_BUCKET_SUFFIXES),
    re.ASCII,
)

KMS_KEY = re.compile(r"[!-~]{1,2048}")

# This leaves half of a key's 1,024 bytes for the name that follows the prefix.
MAX_PREFIX_BYTES = 512
PREFIX_RULE = f"up to {MAX_PREFIX_BYTES} bytes of printable text, with no '.' or '..' segment"

# S3's limit on one PutObject.
MAX_OBJECT_BYTES = 5 * 2**30

_validator = Validator("S3Payloads")


@dataclass(frozen=True)
class S3Payloads:
    """Where large bodies are stored. Give it to a publisher or a consumer as `payloads`.

    It is a setting, and uses the AWS client of whoever it is given to. Objects are never deleted,
    so give the bucket a lifecycle rule.

    Attributes:
        bucket: The name of the bucket that publishers write to, and consumers read from.
        prefix: The start of each key that is written. Consumers read only the keys under it.
        also_read: Other places that consumers may read, each `"bucket"` or `"bucket/prefix"`.
            There are no wildcards.
        threshold: A body of more bytes than this goes to S3. With 0, every body does. So does
            the body of any message that, with its attributes, is over the destination's limit.
        max_bytes: The largest payload that is sent or read.
        kms_key: The ID, alias or ARN of the KMS key that encrypts uploads. By default the
            bucket's own encryption applies.
    """

    bucket: str
    _: KW_ONLY
    prefix: str = ""
    also_read: Sequence[str] = ()
    threshold: int | None = None
    max_bytes: int = 64 * 2**20
    kms_key: str | None = None

    def __post_init__(self) -> None:
        _validator.matching("bucket", self.bucket, BUCKET_NAME, "the name of a bucket")
        if not _is_prefix(self.prefix):
            _validator.refuse("prefix", PREFIX_RULE, self.prefix)
        if self.kms_key is not None:
            _validator.matching("kms_key", self.kms_key, KMS_KEY, "a key's ID, alias or ARN")
        max_bytes = _validator.whole("max_bytes", self.max_bytes, 1, MAX_OBJECT_BYTES, "bytes")
        object.__setattr__(self, "max_bytes", max_bytes)
        if self.threshold is not None:
            threshold = _validator.whole("threshold", self.threshold, 0, max_bytes, "bytes")
            object.__setattr__(self, "threshold", threshold)
        object.__setattr__(self, "also_read", _checked_places(self.also_read))


def readable_places(payloads: S3Payloads) -> list[tuple[str, str]]:
    """Return each bucket that a consumer may read, with the prefix of the keys."""
    return [(payloads.bucket, payloads.prefix), *map(_split_place, payloads.also_read)]


def may_read(payloads: S3Payloads, pointer: Pointer) -> bool:
    """Say whether *pointer* leads into one of the places that *payloads* allows."""
    places = readable_places(payloads)
    return is_plain_key(pointer.key) and any(
        pointer.bucket == bucket and pointer.key.startswith(prefix) for bucket, prefix in places
    )


def _split_place(place: str) -> tuple[str, str]:
    bucket, _, prefix = place.partition("/")
    return bucket, prefix


def _is_prefix(prefix: object) -> bool:
    # A name follows the prefix, so its last segment is not yet whole.
    if not (isinstance(prefix, str) and is_plain_key(prefix + "name")):
        return False
    return len(prefix.encode()) <= MAX_PREFIX_BYTES


def _checked_places(also_read: Iterable[str]) -> tuple[str, ...]:
    if isinstance(also_read, str) or not isinstance(also_read, Iterable):
        _validator.refuse("also_read", "a list of 'bucket' or 'bucket/prefix'", also_read)
    places = tuple(also_read)
    for place in places:
        bucket, prefix = _split_place(place) if isinstance(place, str) else ("", "")
        if not (BUCKET_NAME.fullmatch(bucket) and _is_prefix(prefix)):
            _validator.refuse("each of also_read", "'bucket' or 'bucket/prefix'", place)
        # A place that was copied from an IAM policy would match no key, and fail every message.
        if prefix.endswith("*"):
            _validator.refuse("each of also_read", "a plain prefix, with no final '*'", place)
    return places
