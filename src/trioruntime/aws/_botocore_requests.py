"""Has botocore write and sign requests, without letting it send them. There is no I/O here."""

import functools
import io
import os
import re
import time
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

import botocore
import botocore.session
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.client import BaseClient
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ParamValidationError

from ._botocore_private import put_checksum_in_header
from ._errors import AwsError, Code
from ._services import Endpoint, Service
from ._signing import ALGORITHM, AccessKeys
from ._transport.common import Headers

# The headers of botocore's that are not sent. The signer adds its own length and user agent.
DROPPED_HEADERS = ("amz-sdk-invocation-id", "amz-sdk-request", "expect", "user-agent")

# What botocore raises for parameters that its validator lets through and its serializer can't use.
SERIALIZER_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_URL = re.compile(r"[!-~]+")

# The beginnings of botocore's complaints, up to where they would quote a value.
_COMPLAINT = re.compile(
    r'(Missing required|Unknown) parameter in [^\n:]{1,200}: "[^\n"]{1,100}"'
    r"|Invalid (type|length|range) for parameter [^\n,]{1,200}"
    r"|Invalid bucket name"
    r"|Non ascii characters found in S3 metadata"
)


@dataclass(frozen=True, kw_only=True)
class UnsignedRequest:
    """A request as botocore wrote it.

    Attributes:
        context: The notes that botocore's handlers made, which they need to read the reply.
    """

    method: str
    host: str
    path: str
    query: str
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    context: dict[str, Any] = field(repr=False)


class _Captured(BaseException):
    """Carries a request out of botocore. It is not an `Exception`, since nothing has failed."""

    def __init__(self, request: AWSRequest) -> None:
        self.request = request


def capture_requests(client: BaseClient) -> None:
    """Make the unsigned *client* hand each request to `write_request`, in place of sending it."""

    def capture(request: AWSRequest, **_: object) -> None:
        raise _Captured(request)

    client.meta.events.register("before-call", put_checksum_in_header)
    client.meta.events.register_last("request-created", capture)


@functools.lru_cache(32)
def stand_in_client(name: str, region: str, endpoint_url: str) -> BaseClient:
    """Return a client for `write_request` that none of the user's settings affects."""
    config = Config(
        signature_version=botocore.UNSIGNED,
        s3={"addressing_style": "path"},
        proxies={},
    )
    client = _bare_session().create_client(name, region, endpoint_url=endpoint_url, config=config)
    capture_requests(client)
    return client


@functools.cache
def _bare_session() -> botocore.session.Session:
    """Return a session in which each setting has its default, and no source."""
    variables = botocore.session.Session.SESSION_VARIABLES
    defaults = {name: (None, None, default, None) for name, (_, _, default, _) in variables.items()}
    no_file = (None, None, os.devnull, None)
    return botocore.session.Session(
        defaults | {"config_file": no_file, "credentials_file": no_file}
    )


def write_request(client: BaseClient, operation: str, params: dict[str, object]) -> UnsignedRequest:
    """Return the request for a call, or raise an `AwsError` that quotes none of *params*."""
    try:
        request = _capture(client, operation, params)
        prepared = request.prepare()
        body = _as_bytes(request.data if isinstance(request.data, io.BytesIO) else prepared.body)
        headers = {name.lower(): _as_text(value) for name, value in prepared.headers.items()}
        if not _URL.fullmatch(prepared.url):
            raise _refused("a parameter that goes into the URL has a space or a control character")
        url = urlsplit(prepared.url)
        host = Endpoint.parse(f"{url.scheme}://{url.netloc}").authority
    except ParamValidationError as error:
        # Only the first complaint is used, because a quoted value could imitate a later one.
        complaint = _COMPLAINT.match(error.kwargs["report"])
        raise _refused(complaint[0] if complaint else "botocore refused a parameter") from None
    except (BotoCoreError, *SERIALIZER_ERRORS) as error:
        raise _refused(
            f"botocore can't write the request ({type(error).__name__}); check the parameters, "
            "and that an endpoint is not set together with FIPS or dual-stack"
        ) from None

    # httpx and some proxies would remove such a segment, and so address another resource.
    if not {".", ".."}.isdisjoint(url.path.split("/")):
        raise _refused("a key or other part of the path may not have a '.' or '..' segment")
    _check_headers(headers, body)
    for name in DROPPED_HEADERS:
        headers.pop(name, None)
    # With this header in place, signing does not have to read the body.
    headers |= {"host": host, "x-amz-content-sha256": sha256(body).hexdigest()}
    return UnsignedRequest(
        method=prepared.method,
        host=host,
        path=url.path or "/",
        query=url.query,
        headers=headers,
        body=body,
        context=request.context,
    )


def signed_headers(
    request: UnsignedRequest, service: Service, keys: AccessKeys, second: int
) -> Headers:
    """Return the headers to send with *request*, signed as of the epoch time *second*."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    headers = request.headers | {"x-amz-date": stamp}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    url = f"https://{request.host}{request.path}?{request.query}"
    signable = AWSRequest(request.method, url, headers)
    signable.context["timestamp"] = stamp

    name = service.metadata.signing_name
    auth_class = S3SigV4Auth if name == "s3" else SigV4Auth
    auth = auth_class(Credentials(keys.access_key, keys.secret_key), name, service.region)
    # These are the steps of `add_auth`, which can't be used because it reads the clock itself.
    to_sign = auth.string_to_sign(signable, auth.canonical_request(signable))
    headers["authorization"] = (
        f"{ALGORITHM} Credential={auth.scope(signable)}, "
        f"SignedHeaders={auth.signed_headers(auth.headers_to_sign(signable))}, "
        f"Signature={auth.signature(to_sign, signable)}"
    )
    if request.body:
        headers["content-length"] = str(len(request.body))
    return [*headers.items(), ("user-agent", "trioruntime")]


def _capture(client: BaseClient, operation: str, params: dict[str, object]) -> AWSRequest:
    try:
        getattr(client, botocore.xform_name(operation))(**params)
    except _Captured as captured:
        return captured.request
    raise AwsError(
        "an event handler on the botocore session answered in place of the service",
        code=Code.BAD_CONFIGURATION,
    )


def _as_bytes(body: object) -> bytes:
    match body:
        case None:
            return b""
        case str():
            return body.encode()
        case bytes() | bytearray():
            return bytes(body)
        case io.BytesIO():
            # botocore wraps an S3 body in this. `getvalue` returns the original, and not a copy.
            return body.getvalue()
    raise _refused("botocore wrote the body as a stream, and AwsClient sends only bytes")


def _as_text(value: str | bytes) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip(" \t")


def _check_headers(headers: dict[str, str], body: bytes) -> None:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise _refused("a key that becomes a header's name has a character that HTTP forbids")
        if not _HEADER_VALUE.fullmatch(value):
            raise _refused(f"the value for the header {name} must be printable ASCII")
    if headers.get("content-length", str(len(body))) != str(len(body)):
        raise _refused("ContentLength is not the length of the body; leave it out")


def _refused(problem: str) -> AwsError:
    return AwsError(problem, code=Code.BAD_PARAMETERS)
