"""`LocalBucket`, through which a test fills and inspects a bucket, and the bound on storage."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...lowlevel import Validator
from .._account import Clock
from .._http import MAX_OBJECT_BYTES
from .._service import ErrorReply, Json
from .._sqs.content import md5

# S3's limit on a key, in UTF-8.
MAX_KEY_BYTES = 1024

# The most that the objects in all buckets may hold together.
MAX_STORED_BYTES = 2**30

# What an object counts for on top of its body, so that the number of empty objects has a bound too.
OVERHEAD_BYTES = 1024

_validator = Validator("LocalBucket")


@dataclass(frozen=True, kw_only=True)
class StoredObject:
    """*properties* are the parameters of PutObject that GetObject returns, such as ContentType."""

    body: bytes
    etag: str
    modified_at: float
    properties: Mapping[str, object]


class Quota:
    """Counts the bytes in all buckets."""

    def __init__(self) -> None:
        self._used = 0

    def replace(self, old: StoredObject | None, new: StoredObject | None) -> None:
        """Count *new* in place of *old*, or raise `ErrorReply` if there is no room for it."""
        used = self._used - _weight(old) + _weight(new)
        if used > MAX_STORED_BYTES:
            text = f"LocalAws stores {MAX_STORED_BYTES:,} bytes at most. Delete some objects."
            raise ErrorReply("StorageFull", text)
        self._used = used


class LocalBucket:
    """Made by `LocalAws`. Its methods send no request, so latency and faults do not apply."""

    def __init__(self, clock: Clock, quota: Quota, name: str, region: str | None) -> None:
        self.name = name
        self._clock = clock
        self._quota = quota
        # These three, and the private methods, are hidden from users but used by the service.
        self._region = region
        self._created_at = clock.now()
        self._objects: dict[str, StoredObject] = {}

    def __repr__(self) -> str:
        return f"<LocalBucket {self.name!r}>"

    def put(self, key: str, body: bytes | str) -> None:
        """Add or replace an object. A `str` goes as UTF-8.

        Raises `ValueError` where S3 would refuse, or if there is no room.
        """
        _validator.instance("key", key, str)
        if not isinstance(body, bytes | str):
            _validator.refuse("body", "bytes or a str", type(body))
        self._store(key, body.encode() if isinstance(body, str) else body, {})

    def get(self, key: str) -> bytes:
        """Return the body of an object. Raises `ValueError` if there is none."""
        return self._find(key).body

    def delete(self, key: str) -> None:
        """Remove an object, if there is one."""
        self._quota.replace(self._objects.pop(key, None), None)

    def objects(self) -> dict[str, bytes]:
        """Return a snapshot of every object's body, in order of key."""
        return {key: self._objects[key].body for key in sorted(self._objects)}

    def _move_to(self, region: str | None) -> None:
        self._region = region

    def _find(self, key: str) -> StoredObject:
        if key not in self._objects:
            text = f"The bucket {self.name!r} has no object with the key {key[:MAX_KEY_BYTES]!r}."
            raise ErrorReply("NoSuchKey", text, status=404)
        return self._objects[key]

    def _store(self, key: str, body: bytes, properties: Json) -> StoredObject:
        if not key:
            raise ErrorReply("InvalidArgument", "A key must not be empty.")
        if len(key.encode()) > MAX_KEY_BYTES:
            raise ErrorReply("KeyTooLongError", f"A key may have {MAX_KEY_BYTES} bytes at most.")
        if len(body) > MAX_OBJECT_BYTES:
            text = f"An object in LocalAws may have {MAX_OBJECT_BYTES:,} bytes at most."
            raise ErrorReply("EntityTooLarge", text)
        stored = StoredObject(
            body=body, etag=f'"{md5(body)}"', modified_at=self._clock.now(), properties=properties
        )
        self._quota.replace(self._objects.get(key), stored)
        self._objects[key] = stored
        return stored


def _weight(stored: StoredObject | None) -> int:
    return len(stored.body) + OVERHEAD_BYTES if stored else 0
