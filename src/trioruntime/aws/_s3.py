"""The rules of S3 that botocore's serializer and parser leave to their caller."""

import base64
import re
import zlib

from ._errors import AwsError, Code
from ._transport.common import Reply
from ._wire_format import bad_reply

# The codes of a 400 with which S3 says that a bucket is elsewhere. A reply to HEAD has only "400".
WRONG_REGION_CODES = ("400", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")

# The endings of the names of directory buckets, their access points, and aliases on Outposts.
UNSUPPORTED_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3", "--op-s3")

# A region's name goes into a host name, so one that a reply gives must look like one.
_REGION = re.compile(r"[a-z]{2,8}(-[a-z]{1,16}){1,3}-\d{1,2}", re.ASCII)


def check_bucket(bucket: object) -> None:
    """Refuse the kinds of bucket that need another way of signing."""
    if isinstance(bucket, str) and (
        bucket.startswith("arn:") or bucket.endswith(UNSUPPORTED_BUCKET_SUFFIXES)
    ):
        raise AwsError(
            "Bucket must be the name of a general purpose bucket; for an ARN, a directory bucket "
            "or Outposts, use aiobotocore or boto3",
            code=Code.BAD_PARAMETERS,
        )


def redirect_region(reply: Reply, error: AwsError, region_in_body: object) -> str | None:
    """Return the region to which *reply* redirects, if it does. `Location` is never used."""
    if reply.status not in (301, 302, 307) and not error.matches(*WRONG_REGION_CODES):
        return None
    region = reply.header(b"x-amz-bucket-region") or region_in_body
    return region if isinstance(region, str) and _REGION.fullmatch(region) else None


def check_object(reply: Reply) -> None:
    """Raise `AwsError` unless the object in *reply* has the stated length and CRC32."""
    if length := reply.header(b"content-length").strip():
        if length != str(len(reply.body)):
            raise bad_reply(reply, "does not have the length that it states")
    elif reply.body and b"transfer-encoding" not in reply.headers:
        raise bad_reply(reply, "states no length, so it may have been cut short")

    stated = reply.header(b"x-amz-checksum-crc32")
    # The checksum of a multipart upload may be one of its parts' checksums, which ends in "-" and
    # their number. Neither that nor the whole object's checksum applies to a range.
    if stated and "-" not in stated and reply.status == 200:
        actual = base64.b64encode(zlib.crc32(reply.body).to_bytes(4, "big")).decode()
        if actual != stated:
            raise bad_reply(reply, "does not match its CRC32")
