"""ListObjectsV2."""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from .._service import ErrorReply, Json
from .bucket import LocalBucket

# The most keys and common prefixes that one page can have.
MAX_KEYS = 1000


def list_objects(bucket: LocalBucket, params: Json) -> Json:
    """Return one page. A token is the last key or common prefix of the page before, encoded."""

    def encoded(text: str | None) -> str | None:
        return quote(text) if text and params.get("EncodingType") == "url" else text

    limit = _parse_limit(params.get("MaxKeys", str(MAX_KEYS)))
    prefix = params.get("Prefix", "")
    start_after = params.get("StartAfter", "")
    keys = (key for key in bucket._objects if key.startswith(prefix) and key > start_after)
    is_common = _roll_up(keys, prefix, params.get("Delimiter", ""))
    last_listed = unquote(params.get("ContinuationToken", ""))
    rest = sorted(name for name in is_common if name > last_listed)
    page = rest[:limit]
    is_truncated = 0 < limit < len(rest)
    return {
        "Name": bucket.name,
        "Prefix": encoded(prefix),
        "Delimiter": encoded(params.get("Delimiter")),
        "StartAfter": encoded(params.get("StartAfter")),
        "EncodingType": params.get("EncodingType"),
        "MaxKeys": limit,
        "KeyCount": len(page),
        "IsTruncated": is_truncated,
        "ContinuationToken": params.get("ContinuationToken"),
        "NextContinuationToken": quote(page[-1]) if is_truncated else None,
        "Contents": [
            {"Key": encoded(key)} | _describe(bucket, key) for key in page if not is_common[key]
        ],
        "CommonPrefixes": [{"Prefix": encoded(name)} for name in page if is_common[name]],
    }


def _parse_limit(text: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", text):
        raise ErrorReply("InvalidArgument", "MaxKeys must be a whole number that is not negative.")
    return min(int(text), MAX_KEYS)


def _roll_up(keys: Iterable[str], prefix: str, delimiter: str) -> dict[str, bool]:
    """Return each name to list, and whether it is a common prefix that stands for its keys."""
    is_common = {}
    for key in keys:
        position = key.find(delimiter, len(prefix)) if delimiter else -1
        if position < 0:
            is_common[key] = False
        else:
            is_common[key[: position + len(delimiter)]] = True
    return is_common


def _describe(bucket: LocalBucket, key: str) -> Json:
    stored = bucket._objects[key]
    return {
        "LastModified": bucket._clock.to_iso_time(stored.modified_at),
        "ETag": stored.etag,
        "Size": len(stored.body),
        "StorageClass": "STANDARD",
    }
