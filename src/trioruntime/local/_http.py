"""HTTP requests and replies, and what the gateway asks of the protocol of a service."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ._service import ErrorReply, Json

# The largest request body. JSON's escapes can make a message of 1 MiB several times as long.
MAX_REQUEST_BYTES = 8 * 2**20

# The largest object, which is also the largest body of a PUT. Only S3 takes that method.
MAX_OBJECT_BYTES = 128 * 2**20

# The part of an Authorization header that says what the request was signed for.
CREDENTIAL_SCOPE = re.compile(r"/\d{8}/(?P<region>[\w-]+)/(?P<service>[\w-]+)/aws4_request")


@dataclass(frozen=True)
class HttpRequest:
    """*path* and *query* are still percent-encoded. The names of *headers* are in lower case."""

    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes

    def signed_for(self, part: str) -> str | None:
        """Return the "region" or the "service" in the signature, if the request has one."""
        scope = CREDENTIAL_SCOPE.search(self.headers.get("authorization", ""))
        return scope[part] if scope else None


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: dict[str, str]
    body: bytes


@dataclass(frozen=True)
class Decoded:
    """What a request asks for. The service gets *unrecorded* too, but `LocalAws.calls` does not."""

    operation: str
    params: Json
    unrecorded: Json = field(default_factory=dict)


class Codec(Protocol):
    """Translates between HTTP and one service's parameters, results and errors."""

    # The error with which the service asks its caller to slow down.
    throttling: ErrorReply

    def decode(self, request: HttpRequest) -> Decoded:
        """Return what *request* asks for, or raise `ErrorReply`."""

    def encode(self, operation: str, result: Json) -> HttpReply: ...

    def encode_error(self, error: ErrorReply) -> HttpReply: ...


def max_body_bytes(method: str) -> int:
    return MAX_OBJECT_BYTES if method == "PUT" else MAX_REQUEST_BYTES


def too_large(limit: int) -> ErrorReply:
    text = f"A request may have {limit:,} bytes at most."
    return ErrorReply("RequestEntityTooLarge", text, status=413)


def check_size(body: bytes) -> None:
    if len(body) > MAX_REQUEST_BYTES:
        raise too_large(MAX_REQUEST_BYTES)


def new_request_id() -> str:
    return str(uuid.uuid4())
