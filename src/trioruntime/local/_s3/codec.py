"""S3's REST protocol, with the bucket in the path."""

import re
from urllib.parse import parse_qsl, unquote

from .._http import Decoded, HttpReply, HttpRequest, new_request_id
from .._service import ErrorReply, Json
from .._xml import document

NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"

# The operation for each method, and for the last part that the path has.
OPERATIONS = {
    ("GET", None): "ListBuckets",
    ("PUT", "Bucket"): "CreateBucket",
    ("HEAD", "Bucket"): "HeadBucket",
    ("GET", "Bucket"): "ListObjectsV2",
    ("DELETE", "Bucket"): "DeleteBucket",
    ("PUT", "Key"): "PutObject",
    ("HEAD", "Key"): "HeadObject",
    ("GET", "Key"): "GetObject",
    ("DELETE", "Key"): "DeleteObject",
}

# The operations whose result is an XML document, with the name of its root.
DOCUMENTS = {"ListBuckets": "ListAllMyBucketsResult", "ListObjectsV2": "ListBucketResult"}

# The parameters of a listing. Any other in a query selects an operation that is not served.
LISTING_PARAMETERS = {
    "continuation-token": "ContinuationToken",
    "delimiter": "Delimiter",
    "encoding-type": "EncodingType",
    "fetch-owner": "FetchOwner",
    "max-keys": "MaxKeys",
    "prefix": "Prefix",
    "start-after": "StartAfter",
}
# These parts of a query select nothing. They sign a URL, or repeat the name of the operation.
IGNORED_IN_QUERY = re.compile("X-Amz-.*|AWSAccessKeyId|Signature|Expires|x-id", re.IGNORECASE)

CHECKSUM_HEADERS = {
    f"Checksum{algorithm}": f"x-amz-checksum-{algorithm.lower()}"
    for algorithm in ("CRC32", "CRC32C", "CRC64NVME", "MD5", "SHA1", "SHA256", "SHA512")
}
# The headers that PutObject stores and GetObject returns.
PROPERTY_HEADERS = {
    "CacheControl": "cache-control",
    "ContentDisposition": "content-disposition",
    "ContentEncoding": "content-encoding",
    "ContentLanguage": "content-language",
    "ContentType": "content-type",
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    **CHECKSUM_HEADERS,
}
REQUEST_HEADERS = PROPERTY_HEADERS | {
    "ChecksumMode": "x-amz-checksum-mode",
    "ContentMD5": "content-md5",
    "ExpectedBucketOwner": "x-amz-expected-bucket-owner",
    "IfMatch": "if-match",
    "IfNoneMatch": "if-none-match",
    "Range": "range",
}
REPLY_HEADERS = PROPERTY_HEADERS | {
    "BucketRegion": "x-amz-bucket-region",
    "ContentRange": "content-range",
    "ETag": "etag",
    "LastModified": "last-modified",
    "Location": "location",
}
METADATA_PREFIX = "x-amz-meta-"

# To ignore one of these headers would give a wrong result, so a request that has one is refused.
UNSERVED_HEADERS = {
    "if-modified-since": "conditions on dates",
    "if-unmodified-since": "conditions on dates",
    "x-amz-copy-source": "CopyObject",
    "x-amz-decoded-content-length": "uploads in the aws-chunked encoding",
    "x-amz-server-side-encryption-customer-key": "encryption with the customer's key",
}


class WrongRegion(ErrorReply):
    """A request was signed for another region than the *region* of its bucket."""

    def __init__(self, region: str) -> None:
        text = f"The authorization header is malformed; the region is wrong; expecting {region!r}."
        super().__init__("AuthorizationHeaderMalformed", text)
        self.region = region


class S3Codec:
    """Implements `Codec`. Parameters and results have the names that boto3 gives them."""

    throttling = ErrorReply("SlowDown", "Rate exceeded.", status=503)

    def decode(self, request: HttpRequest) -> Decoded:
        try:
            bucket, _, key = unquote(request.path[1:], errors="strict").partition("/")
            query = dict(parse_qsl(request.query, keep_blank_values=True, errors="strict"))
        except ValueError:
            raise ErrorReply("InvalidURI", "The URI must be percent-encoded UTF-8.") from None
        params: Json = {name: part for name, part in (("Bucket", bucket), ("Key", key)) if part}
        operation = OPERATIONS.get((request.method, next(reversed(params), None)))
        if operation is None:
            raise not_served(f"S3's {request.method} requests to this path")
        params |= _read_query(operation, query) | _read_headers(request)
        if operation == "PutObject":
            params["ContentLength"] = len(request.body)
        # A recorded call must not keep the body, or the bound on stored bytes would not hold.
        unrecorded = {
            "Body": request.body,
            "SignedHash": request.headers.get("x-amz-content-sha256", ""),
            "SignedRegion": request.signed_for("region"),
        }
        return Decoded(operation, params, unrecorded)

    def encode(self, operation: str, result: Json) -> HttpReply:
        headers = {"x-amz-request-id": new_request_id()}
        if operation in DOCUMENTS:
            headers["content-type"] = "application/xml"
            body = document(DOCUMENTS[operation], result, namespace=NAMESPACE)
            return HttpReply(200, headers, body)
        for name, header in REPLY_HEADERS.items():
            if name in result:
                headers[header] = result[name]
        for name, value in result.get("Metadata", {}).items():
            headers[METADATA_PREFIX + name] = value
        if operation.startswith("Delete"):
            return HttpReply(204, headers, b"")
        return HttpReply(206 if "ContentRange" in result else 200, headers, result.get("Body", b""))

    def encode_error(self, error: ErrorReply) -> HttpReply:
        request_id = new_request_id()
        headers = {"content-type": "application/xml", "x-amz-request-id": request_id}
        if error.status == 304:
            return HttpReply(304, headers, b"")
        content = {"Code": error.code, "Message": str(error), "RequestId": request_id}
        if isinstance(error, WrongRegion):
            headers["x-amz-bucket-region"] = error.region
            content["Region"] = error.region
        return HttpReply(error.status, headers, document("Error", content))


def not_served(feature: str) -> ErrorReply:
    # S3's status for this code is 501, which a client may retry.
    return ErrorReply("NotImplemented", f"LocalAws does not serve {feature}.")


def _read_query(operation: str, query: dict[str, str]) -> Json:
    is_listing = operation == "ListObjectsV2"
    params = {}
    for name, value in query.items():
        if is_listing and name in LISTING_PARAMETERS:
            params[LISTING_PARAMETERS[name]] = value
        elif not (IGNORED_IN_QUERY.fullmatch(name) or (is_listing and name == "list-type")):
            raise not_served(f"S3's requests with {name[:80]!r} in the query")
    if is_listing and query.get("list-type") != "2":
        raise not_served("ListObjects, only ListObjectsV2")
    return params


def _read_headers(request: HttpRequest) -> Json:
    headers = request.headers
    for header, feature in UNSERVED_HEADERS.items():
        if header in headers:
            raise not_served(feature)
    params: Json = {name: headers[key] for name, key in REQUEST_HEADERS.items() if key in headers}
    metadata = {
        header.removeprefix(METADATA_PREFIX): value
        for header, value in headers.items()
        if header.startswith(METADATA_PREFIX)
    }
    return params | {"Metadata": metadata} if metadata else params
