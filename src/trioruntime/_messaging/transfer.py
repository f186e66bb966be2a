"""Uploads a payload to S3, and fetches one."""

import uuid

from ..aws import AwsClient, AwsError
from ..aws._errors import Code, reworded
from .payloads import S3Payloads, may_read
from .pointer import Pointer, encode_pointer, is_plain_key

# A transfer has the client's timeout, and one more second for each this many bytes.
MIN_BYTES_PER_SECOND = 2**20

LIKELY_CAUSES = (
    "either the object is gone (a lifecycle rule expired it, or another consumer deleted it), "
    "or this role may not read it (it needs s3:GetObject, and kms:Decrypt for a KMS key)"
)


class PayloadRefused(Exception):
    """The setting does not allow this payload, so fetching it again would not help."""


async def upload(
    aws: AwsClient, payloads: S3Payloads, data: bytes, *, key: str | None = None
) -> str:
    """Store *data*, which is a body's UTF-8, and return the pointer to send in its place.

    The object's key is the prefix and then *key*, or a new UUID. It is chosen before the first
    attempt, so a retry overwrites. The caller has checked *data* against `max_bytes`.

    Raises:
        ValueError: *key* cannot be part of an object's key.
        AwsError: S3 did not confirm the upload.
    """
    pointer = Pointer(payloads.bucket, payloads.prefix + (key or str(uuid.uuid4())))
    if not is_plain_key(pointer.key):
        raise ValueError(f"{pointer} is too long or unprintable, or has a '.' or '..' segment")
    encryption = {}
    if payloads.kms_key is not None:
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": payloads.kms_key}
    try:
        await _with_time_for(aws, len(data)).call(
            "s3", "PutObject", Bucket=pointer.bucket, Key=pointer.key, Body=data, **encryption
        )
    except AwsError as error:
        text = f"the payload could not be stored at {pointer}: {error}"
        raise reworded(error, text) from None
    return encode_pointer(pointer)


async def fetch(aws: AwsClient, payloads: S3Payloads, pointer: Pointer) -> bytes:
    """Return the object at *pointer*.

    Raises:
        PayloadRefused: *payloads* does not allow the place, or the object is over `max_bytes`.
        AwsError: S3 did not give the object.
    """
    # The sender chose the pointer, and this role may be able to read what the sender cannot.
    if not may_read(payloads, pointer):
        advice = "if its sender is trusted, add the place to also_read"
        if not is_plain_key(pointer.key):
            advice = "its key is empty, too long or unprintable, or has a '.' or '..' segment"
        raise PayloadRefused(
            f"the body points to {pointer}, which is outside the places that S3Payloads may "
            f"read; {advice}"
        )
    # The size in the message's attribute is only a claim, so the client counts what arrives,
    # and allows the time for the largest object that it would accept.
    max_bytes = payloads.max_bytes
    limited = _with_time_for(aws, max_bytes).with_options(max_reply_bytes=max_bytes)
    try:
        reply = await limited.call("s3", "GetObject", Bucket=pointer.bucket, Key=pointer.key)
    except AwsError as error:
        if error.code == Code.REPLY_TOO_LARGE:
            raise PayloadRefused(
                f"the payload at {pointer} is over max_bytes, which is {max_bytes:,}"
            ) from None
        text = f"the payload at {pointer} could not be fetched: {error}"
        # S3 answers 403 for a missing object, unless the role has s3:ListBucket.
        if error.matches("NoSuchKey", "AccessDenied", "403", "404"):
            text += f"; {LIKELY_CAUSES}"
        raise reworded(error, text) from None
    data: bytes = reply["Body"]
    return data


def _with_time_for(aws: AwsClient, size: int) -> AwsClient:
    """Return a view of *aws* whose calls have the time to carry *size* bytes."""
    return aws._with_extra_time(size // MIN_BYTES_PER_SECOND)
