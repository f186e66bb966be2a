"""The pointer that is sent in place of a body, as AWS's extended clients write it.

A pointer is the JSON text `["CLASS", {"s3BucketName": "...", "s3Key": "..."}]`. Its message also
has a Number attribute, which gives the size of the object in bytes. Some other extended clients
write a bare pointer, which is the JSON object alone.
"""

from collections.abc import Container, Mapping
from typing import Literal, TypeVar

import msgspec

T = TypeVar("T")

# The Java class that is written. The other one in `_decoder` is from Java's client 1.0.
POINTER_CLASS = "software.amazon.payloadoffloading.PayloadS3Pointer"

# The attribute that is written, and both that are read. Java's client for SQS writes the second.
SIZE_ATTRIBUTE = "ExtendedPayloadSize"
SIZE_ATTRIBUTES = (SIZE_ATTRIBUTE, "SQSLargePayloadSize")

# Every pointer holds this text, so a body without it need not be parsed.
BUCKET_FIELD = "s3BucketName"

# S3's limit on a key, in bytes of UTF-8.
MAX_KEY_BYTES = 1024

# No pointer is longer, even if every byte of its key is written as an escape of six characters.
MAX_POINTER_LENGTH = 8192


class Pointer(msgspec.Struct, frozen=True, gc=False):
    """Where a payload is stored."""

    bucket: str = msgspec.field(name=BUCKET_FIELD)
    key: str = msgspec.field(name="s3Key")

    def __str__(self) -> str:
        """Name the object for an error. The sender chose the text, so it is quoted and cut."""
        return f"{f's3://{self.bucket}/{self.key}'!r:.300}"


_decoder = msgspec.json.Decoder(
    tuple[
        Literal[
            "software.amazon.payloadoffloading.PayloadS3Pointer",
            "com.amazon.sqs.javamessaging.MessageS3Pointer",
        ],
        Pointer,
    ]
)
_bare_decoder = msgspec.json.Decoder(Pointer)


def encode_pointer(pointer: Pointer) -> str:
    """Return the body of the message that stands in for the object at *pointer*."""
    return msgspec.json.encode((POINTER_CLASS, pointer)).decode()


def parse_pointer(body: str) -> Pointer | None:
    """Return the pointer that *body* is, or `None` if it is anything else."""
    if len(body) > MAX_POINTER_LENGTH or "S3Pointer" not in body:
        return None
    try:
        return _decoder.decode(body)[1]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def parse_bare_pointer(body: str, attribute_names: Container[str]) -> Pointer | None:
    """Return the bare pointer that *body* is, or `None` if it is anything else.

    An ordinary body may have the same two fields, so only the size attribute makes it a pointer.
    """
    has_size = any(name in attribute_names for name in SIZE_ATTRIBUTES)
    if len(body) > MAX_POINTER_LENGTH or not has_size:
        return None
    try:
        return _bare_decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def without_size(attributes: Mapping[str, T]) -> dict[str, T]:
    """Return *attributes* without those that mark a pointer."""
    return {name: value for name, value in attributes.items() if name not in SIZE_ATTRIBUTES}


def is_plain_key(key: str) -> bool:
    """Say whether S3 takes *key*, and every HTTP client and proxy leaves it as it is.

    Some of them resolve the segments `.` and `..`, which could lead out of an allowed prefix.
    """
    if not (key.isprintable() and 0 < len(key.encode()) <= MAX_KEY_BYTES):
        return False
    return {".", ".."}.isdisjoint(key.split("/"))
