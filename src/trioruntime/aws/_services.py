"""Describes a service: its endpoint, its operations and the headers of its requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import httpx

from ._errors import AwsError, Code

# The words with which errors describe a valid endpoint.
ENDPOINT_RULE = "an http or https URL with a host, and no user, password or query"


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A URL, in the pieces that a request needs."""

    url: httpx.URL
    tls: bool
    host: str
    port: int
    authority: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ValueError` for a bad URL, without quoting it: it may hold a password."""
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, TypeError, ValueError):
            url = httpx.URL()  # An empty URL fails the check below.
        tls = url.scheme == "https"
        default_port = 443 if tls else 80
        port = default_port if url.port is None else url.port
        addressable = url.scheme in ("http", "https") and url.raw_host and 0 < port < 2**16
        if not addressable or url.userinfo or b"?" in url.raw_path:
            raise ValueError(f"endpoint_url must be {ENDPOINT_RULE}")
        return cls(
            url=url,
            tls=tls,
            host=url.raw_host.decode(),
            port=port,
            authority=url.netloc.decode(),
            path=url.raw_path.decode(),
        )


@dataclass(frozen=True, kw_only=True)
class ServiceMetadata:
    """The parts of botocore's model of a service that decide how a request is written.

    The last three fields apply only to the JSON protocol.
    """

    signing_name: str
    protocol: str = "json"
    target_prefix: str = ""
    json_version: str = ""
    query_compatible: bool = False


# The services that can be called under an `EndpointOverride`. Their metadata is written out here
# because loading botocore's models needs a thread. A test compares it with those models.
LOCAL_SERVICES = {
    "sqs": ServiceMetadata(
        signing_name="sqs", target_prefix="AmazonSQS", json_version="1.0", query_compatible=True
    ),
    "logs": ServiceMetadata(
        signing_name="logs",
        target_prefix="Logs_20140328",
        json_version="1.1",
        query_compatible=False,
    ),
    "cloudwatch": ServiceMetadata(
        signing_name="monitoring",
        target_prefix="GraniteServiceVersion20100801",
        json_version="1.0",
        query_compatible=True,
    ),
    "sns": ServiceMetadata(signing_name="sns", protocol="query"),
    "s3": ServiceMetadata(signing_name="s3", protocol="rest-xml"),
    "sts": ServiceMetadata(signing_name="sts", protocol="query"),
}

# The common S3 operations that a policy allows under another name.
S3_ACTIONS = {
    "CompleteMultipartUpload": "PutObject",
    "CopyObject": "GetObject and s3:PutObject",
    "CreateMultipartUpload": "PutObject",
    "DeleteObjects": "DeleteObject",
    "HeadBucket": "ListBucket",
    "HeadObject": "GetObject",
    "ListBuckets": "ListAllMyBuckets",
    "ListObjects": "ListBucket",
    "ListObjectsV2": "ListBucket",
    "UploadPart": "PutObject",
}


@dataclass(frozen=True, kw_only=True)
class Service:
    """One service in one region.

    Attributes:
        operations: The operations that may be called, or `None` to let the server check them.
        token_parameters: The names of the idempotency tokens, for each operation that has any.
        attempts: How often botocore's settings say to try a call, if the user has set that.
    """

    name: str
    metadata: ServiceMetadata
    region: str
    endpoint: Endpoint
    operations: frozenset[str] | None = None
    token_parameters: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    attempts: int | None = None

    def headers(self, operation: str) -> dict[str, str]:
        """Return the headers that every JSON request for *operation* carries."""
        if not self._offers(operation):
            raise AwsError(
                f"{self.name} has no plain JSON operation named {operation!r}; "
                "spell it as the API reference does, such as 'GetQueueUrl'",
                code=Code.UNKNOWN_OPERATION,
            )
        headers = {
            "host": self.endpoint.authority,
            "content-type": f"application/x-amz-json-{self.metadata.json_version}",
            "x-amz-target": f"{self.metadata.target_prefix}.{operation}",
        }
        if self.metadata.query_compatible:
            headers["x-amzn-query-mode"] = "true"
        return headers

    def iam_action(self, operation: str) -> str:
        """Return the action that a policy must allow for *operation*."""
        # SQS and SNS authorise a batch operation under the name of the single one.
        if self.name in ("sqs", "sns"):
            return f"{self.name}:{operation.removesuffix('Batch')}"
        if self.name == "s3":
            return f"s3:{S3_ACTIONS.get(operation, operation)}"
        # CloudWatch signs as "monitoring", but its IAM actions begin with "cloudwatch".
        prefix = self.name if self.name == "cloudwatch" else self.metadata.signing_name
        return f"{prefix}:{operation}"

    def _offers(self, operation: str) -> bool:
        if self.operations is None:
            # The name goes into a header, so it must hold nothing that could end the header.
            return operation.isascii() and operation.isalnum()
        return operation in self.operations
