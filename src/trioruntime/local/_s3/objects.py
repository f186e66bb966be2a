"""S3's rules for writing, reading and deleting one object."""

import base64
import hashlib
import re
import zlib
from email.utils import formatdate

from .._service import ErrorReply, Json
from .bucket import LocalBucket
from .codec import CHECKSUM_HEADERS, PROPERTY_HEADERS

# The checksums that the standard library can compute. The others are stored without a check.
CHECKED_ALGORITHMS = {
    "ContentMD5": "md5",
    "ChecksumCRC32": "crc32",
    "ChecksumMD5": "md5",
    "ChecksumSHA1": "sha1",
    "ChecksumSHA256": "sha256",
    "ChecksumSHA512": "sha512",
}

# A signed hash in another form, such as UNSIGNED-PAYLOAD, says nothing about the body.
SHA256_IN_HEX = re.compile("[0-9a-f]{64}")

# S3 ignores a Range header in any other form, and so one with several ranges too.
RANGE = re.compile(r"bytes=(?:(?P<first>\d{1,19})-(?P<last>\d{1,19})?|-(?P<suffix>\d{1,19}))")

# S3's limit on the names and values of an object's metadata together.
MAX_METADATA_BYTES = 2048

ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId")


def put_object(bucket: LocalBucket, params: Json) -> Json:
    _check_digests(params)
    metadata = params.get("Metadata", {})
    if sum(len(name) + len(value) for name, value in metadata.items()) > MAX_METADATA_BYTES:
        raise ErrorReply("MetadataTooLarge", f"Metadata may have {MAX_METADATA_BYTES} bytes.")
    _check_if_match(bucket, params)
    if params.get("IfNoneMatch") == "*" and params["Key"] in bucket._objects:
        raise _precondition_failed("If-None-Match")
    properties = {name: params[name] for name in (*PROPERTY_HEADERS, "Metadata") if name in params}
    stored = bucket._store(params["Key"], params["Body"], properties)
    echoed = {name: params[name] for name in (*CHECKSUM_HEADERS, *ENCRYPTION) if name in params}
    return {"ETag": stored.etag} | echoed


def get_object(bucket: LocalBucket, params: Json) -> Json:
    """Serve GetObject or HeadObject. The gateway leaves the body out of the reply to a HEAD."""
    if any(name in params for name in ENCRYPTION):
        raise ErrorReply("InvalidArgument", "Encryption headers are not valid for a read.")
    stored = bucket._find(params["Key"])
    _check_if_match(bucket, params)
    if _matches(params.get("IfNoneMatch", ""), stored.etag):
        raise ErrorReply("NotModified", "The object has this ETag.", status=304)
    result = {
        "Body": stored.body,
        "ContentType": "binary/octet-stream",
        "ETag": stored.etag,
        "LastModified": formatdate(bucket._clock.to_epoch_time(stored.modified_at), usegmt=True),
        **stored.properties,
    }
    wanted = RANGE.fullmatch(params.get("Range", ""))
    if wanted:
        result |= _part_of(stored.body, wanted)
    # A checksum covers the whole object, so it does not come with a part.
    if wanted or params.get("ChecksumMode") != "ENABLED":
        return {name: value for name, value in result.items() if name not in CHECKSUM_HEADERS}
    return result


def delete_object(bucket: LocalBucket, params: Json) -> Json:
    _check_if_match(bucket, params)
    bucket.delete(params["Key"])
    return {}


def _check_digests(params: Json) -> None:
    body = params["Body"]
    signed = params["SignedHash"]
    if SHA256_IN_HEX.fullmatch(signed) and signed != _digest("sha256", body).hex():
        text = "The x-amz-content-sha256 header does not match the body."
        raise ErrorReply("XAmzContentSHA256Mismatch", text)
    for name, algorithm in CHECKED_ALGORITHMS.items():
        if name in params and params[name] != base64.b64encode(_digest(algorithm, body)).decode():
            raise ErrorReply("BadDigest", f"The {name} does not match the body.")


def _digest(algorithm: str, body: bytes) -> bytes:
    if algorithm == "crc32":
        return zlib.crc32(body).to_bytes(4)
    return hashlib.new(algorithm, body, usedforsecurity=False).digest()


def _check_if_match(bucket: LocalBucket, params: Json) -> None:
    if "IfMatch" in params and not _matches(params["IfMatch"], bucket._find(params["Key"]).etag):
        raise _precondition_failed("If-Match")


def _matches(condition: str, etag: str) -> bool:
    return any(each.strip(' "') in ("*", etag.strip('"')) for each in condition.split(","))


def _precondition_failed(header: str) -> ErrorReply:
    return ErrorReply("PreconditionFailed", f"The {header} condition does not hold.", status=412)


def _part_of(body: bytes, wanted: re.Match[str]) -> Json:
    size = len(body)
    first = max(size - int(wanted["suffix"]), 0) if wanted["suffix"] else int(wanted["first"])
    last = min(int(wanted["last"] or size), size - 1)
    if first > last:
        raise ErrorReply("InvalidRange", "The range is outside the object.", status=416)
    return {"Body": body[first : last + 1], "ContentRange": f"bytes {first}-{last}/{size}"}
