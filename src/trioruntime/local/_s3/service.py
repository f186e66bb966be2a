"""The S3 service: it keeps the account's buckets, and dispatches each operation."""

import re
from collections.abc import Callable, Iterator

from .._access import key_permissions
from .._account import ACCOUNT_ID, Account
from .._http import Codec
from .._service import ErrorReply, Json, Permission
from .bucket import LocalBucket, Quota
from .codec import S3Codec, WrongRegion
from .listing import list_objects
from .objects import delete_object, get_object, put_object

# A bucket's name has no two dots in a row, and is not an IP address.
BUCKET_NAME = re.compile(r"(?!.*\.\.)(?!(\d+\.){3}\d+$)[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
REGION = re.compile("[a-z0-9-]{1,63}")

# The only part of CreateBucket's body that has an effect here.
LOCATION_CONSTRAINT = re.compile(rb"<LocationConstraint>([^<]+)</LocationConstraint>")

# The operations whose IAM action has another name.
IAM_ACTIONS = {
    "HeadBucket": "ListBucket",
    "HeadObject": "GetObject",
    "ListBuckets": "ListAllMyBuckets",
    "ListObjectsV2": "ListBucket",
}


class S3:
    """Implements `Service` for S3."""

    codec: Codec = S3Codec()

    def __init__(self, account: Account, *, auto_create: bool) -> None:
        self.buckets: dict[str, LocalBucket] = {}
        self._account = account
        self._auto_create = auto_create
        # The buckets that `auto_create` made. The first `create` of one still decides its region.
        self._provisional: set[str] = set()
        self._quota = Quota()
        self._bucket_operations: dict[str, Callable[[LocalBucket, Json], Json]] = {
            "DeleteBucket": self._delete_bucket,
            "DeleteObject": delete_object,
            "GetObject": get_object,
            "HeadBucket": self._head_bucket,
            "HeadObject": get_object,
            "ListObjectsV2": list_objects,
            "PutObject": put_object,
        }
        self.operations = {"CreateBucket", "ListBuckets", *self._bucket_operations}

    def permissions(self, operation: str, params: Json) -> Iterator[Permission]:
        action = IAM_ACTIONS.get(operation, operation)
        name, key = params.get("Bucket", ""), params.get("Key")
        yield Permission(f"s3:{action}", f"{name}/{key}" if key else name)
        if action == "PutObject":
            yield from key_permissions(params.get("SSEKMSKeyId"), writes=True)
        elif action == "GetObject" and (bucket := self.buckets.get(name)):
            if (stored := bucket._objects.get(params["Key"])) is None:
                # S3 says that an object is missing only to those who may list the bucket.
                yield Permission("s3:ListBucket", name)
            elif operation == "GetObject":
                yield from key_permissions(stored.properties.get("SSEKMSKeyId"), writes=False)

    async def perform(self, operation: str, params: Json) -> Json:
        if operation == "ListBuckets":
            return self._list_buckets()
        name = params.get("Bucket", "")
        if operation == "CreateBucket":
            location = LOCATION_CONSTRAINT.search(params["Body"])
            self.create(name, location[1].decode("latin-1") if location else None)
            return {"Location": f"/{name}"}
        if name not in self.buckets and self._auto_create:
            self.create(name, None)
            self._provisional.add(name)
        bucket = self._existing(name)
        _check_access(bucket, params)
        return self._bucket_operations[operation](bucket, params)

    def create(self, name: str, region: str | None) -> LocalBucket:
        """Make a bucket, or return the one that has this name and this *region*."""
        if not BUCKET_NAME.fullmatch(name):
            text = (
                "A bucket's name must be 3 to 63 lower-case letters, digits, dots and hyphens, "
                "with a letter or a digit at each end."
            )
            raise ErrorReply("InvalidBucketName", text)
        if region is not None and not REGION.fullmatch(region):
            raise ErrorReply("InvalidLocationConstraint", "This is not the name of a region.")
        if name not in self.buckets:
            self.buckets[name] = LocalBucket(self._account.clock, self._quota, name, region)
        elif name in self._provisional:
            self.buckets[name]._move_to(region)
        self._provisional.discard(name)
        if self.buckets[name]._region != region:
            text = f"The bucket {name!r} already exists, in a different region."
            raise ErrorReply("BucketAlreadyOwnedByYou", text, status=409)
        return self.buckets[name]

    def delete(self, name: str) -> None:
        bucket = self._existing(name)
        for key in bucket.objects():
            bucket.delete(key)
        del self.buckets[name]

    def _existing(self, name: str) -> LocalBucket:
        if name not in self.buckets:
            text = f"The bucket {name[:63]!r} does not exist."
            raise ErrorReply("NoSuchBucket", text, status=404)
        return self.buckets[name]

    def _head_bucket(self, bucket: LocalBucket, params: Json) -> Json:
        return {"BucketRegion": bucket._region or self._account.region}

    def _delete_bucket(self, bucket: LocalBucket, params: Json) -> Json:
        if bucket._objects:
            text = f"The bucket {bucket.name!r} is not empty."
            raise ErrorReply("BucketNotEmpty", text, status=409)
        self.delete(bucket.name)
        return {}

    def _list_buckets(self) -> Json:
        buckets = [
            {"Name": name, "CreationDate": self._account.clock.to_iso_time(bucket._created_at)}
            for name, bucket in sorted(self.buckets.items())
        ]
        return {"Owner": {"ID": ACCOUNT_ID}, "Buckets": {"Bucket": buckets}}


def _check_access(bucket: LocalBucket, params: Json) -> None:
    # A bucket that was given no region answers in every region, as queues and topics do.
    if bucket._region and params["SignedRegion"] not in (None, bucket._region):
        raise WrongRegion(bucket._region)
    if params.get("ExpectedBucketOwner", ACCOUNT_ID) != ACCOUNT_ID:
        text = f"Access denied: the bucket's owner is {ACCOUNT_ID}."
        raise ErrorReply("AccessDenied", text, status=403)
