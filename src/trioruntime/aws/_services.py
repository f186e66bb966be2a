"""Where a service is, and how it wants to be addressed."""

from dataclasses import dataclass
from typing import Self

import httpx

from ._errors import AwsError, Code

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
            url = httpx.URL()
        tls = url.scheme == "https"
        port = (443 if tls else 80) if url.port is None else url.port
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
class Dialect:
    """The facts of a service's model that show on the wire."""

    signing_name: str
    target_prefix: str
    json_version: str
    query_compatible: bool


# What a stand-in serves. These are written out because loading botocore's models needs a thread.
DIALECTS = {
    "sqs": Dialect(
        signing_name="sqs", target_prefix="AmazonSQS", json_version="1.0", query_compatible=True
    ),
    "logs": Dialect(
        signing_name="logs",
        target_prefix="Logs_20140328",
        json_version="1.1",
        query_compatible=False,
    ),
    "cloudwatch": Dialect(
        signing_name="monitoring",
        target_prefix="GraniteServiceVersion20100801",
        json_version="1.0",
        query_compatible=True,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Service:
    """One service in one region. With *operations* left out, the server is the judge of them."""

    name: str
    dialect: Dialect
    region: str
    endpoint: Endpoint
    operations: frozenset[str] | None = None
    attempts: int | None = None

    def headers(self, operation: str) -> dict[str, str]:
        """Return the headers that every request for *operation* carries."""
        if not self._offers(operation):
            raise AwsError(
                f"{self.name} has no plain JSON operation named {operation!r}; "
                "spell it as the API reference does, such as 'GetQueueUrl'",
                code=Code.UNKNOWN_OPERATION,
            )
        headers = {
            "host": self.endpoint.authority,
            "content-type": f"application/x-amz-json-{self.dialect.json_version}",
            "x-amz-target": f"{self.dialect.target_prefix}.{operation}",
        }
        if self.dialect.query_compatible:
            headers["x-amzn-query-mode"] = "true"
        return headers

    def iam_action(self, operation: str) -> str:
        """Return the action that a policy must allow for *operation*."""
        if self.name == "sqs":
            return f"sqs:{operation.removesuffix('Batch')}"
        prefix = self.name if self.name == "cloudwatch" else self.dialect.signing_name
        return f"{prefix}:{operation}"

    def _offers(self, operation: str) -> bool:
        if self.operations is None:
            return operation.isascii() and operation.isalnum()
        return operation in self.operations
