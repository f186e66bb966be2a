"""What the transports share: their interface, their limits and their errors."""

import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import httpx
import trio

from .._errors import AwsError, Code

Headers: TypeAlias = list[tuple[str, str]]

# The largest reply that is read by default. SQS can return ten messages of 1 MiB, and JSON can take
# six bytes to escape one. That makes 60 MiB, and the rest is room for the other fields.
MAX_REPLY_BYTES = 64 * 2**20

# The most that the headers of a reply may hold, so that endless headers can't fill the memory.
MAX_HEADER_BYTES = 64 * 2**10


class BrokenReply(Exception):
    """The bytes received were not HTTP, or ended before the reply was whole."""


# What a failed exchange can raise. `connection_error` turns each of these into an `AwsError`.
CONNECTION_ERRORS = (
    BrokenReply,
    OSError,
    httpx.HTTPError,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
)


@dataclass(slots=True)
class Request:
    """A signed HTTP request.

    Attributes:
        host: The host's name, with the port if that is not the scheme's own.
        path: The path, percent-encoded. It is sent as it is, because it was signed so.
        query: The query, percent-encoded and without its question mark.
        headers: Every header to send, `host` and `content-length` included.
        max_reply_bytes: The limit on the body of a successful reply, or `None` for the default.
    """

    method: str
    host: str
    path: str
    query: str
    headers: Headers = field(repr=False)
    body: bytes = field(repr=False)
    max_reply_bytes: int | None = None

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path


@dataclass(slots=True)
class Reply:
    """A whole HTTP response. The names of its headers are in lower case."""

    status: int
    headers: dict[bytes, bytes]
    body: bytes

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class Transport(Protocol):
    """Carries requests to a service. The caller bounds their number and their time."""

    async def send(self, request: Request) -> Reply:
        """Send *request*. Raise `AwsError` if no whole reply comes."""

    def close(self) -> None:
        """Close, at once, whatever this transport opened."""


def tls_context(*, cafile: str | None = None, capath: str | None = None) -> ssl.SSLContext:
    """Return a context that verifies certificates and host names. Loading a bundle blocks."""
    context = ssl.create_default_context(cafile=cafile, capath=capath)
    # Python sets this flag from 3.13 on, and botocore does not. It refuses many private
    # authorities, such as one whose certificate has no key usage extension.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def body_limit(status: int, max_reply_bytes: int | None) -> int:
    """Return the limit on the body of a reply with *status*.

    The caller's limit applies only to a success, so that a low one does not hide an error's text.
    """
    if max_reply_bytes is not None and 200 <= status < 300:
        return max_reply_bytes
    return MAX_REPLY_BYTES


def stated_length(status: int, headers: dict[bytes, bytes]) -> int:
    """Return the length that a reply's headers promise for its body, or 0 if they state none."""
    digits = headers.get(b"content-length", b"").strip()
    if status in (204, 304) or not digits.isdigit():
        return 0
    return int(digits.lstrip(b"0")[:20] or b"0")  # `int` refuses thousands of digits.


def check_size(header_bytes: int, body_bytes: int, limit: int) -> None:
    """Raise `AwsError` if a reply's headers are too large, or its body is over *limit*."""
    if header_bytes > MAX_HEADER_BYTES:
        problem = f"the reply's headers are over {MAX_HEADER_BYTES:,} bytes"
    elif body_bytes > limit:
        problem = f"the reply is over {limit:,} bytes"
    else:
        return
    raise AwsError(problem, code=Code.REPLY_TOO_LARGE)


def connection_error(peer: str, error: BaseException) -> AwsError:
    """Explain a failed exchange with *peer*.

    Only the operating system's and OpenSSL's messages are quoted. The message of an HTTP library
    is left out, because it may quote the reply.
    """
    reason = "no whole HTTP reply came"
    if isinstance(error, httpx.ProxyError):
        reason = "the proxy refused a tunnel; check HTTPS_PROXY and NO_PROXY"
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return AwsError(
                f"the certificate of {peer} was refused ({cause.verify_message}); check the "
                "endpoint, or set AWS_CA_BUNDLE if a private authority signed it",
                code=Code.TLS,
            )
        if isinstance(cause, ssl.SSLError):
            return AwsError(
                f"TLS with {peer} broke down ({cause.strerror})", code=Code.TLS, retryable=True
            )
        if isinstance(cause, OSError) and cause.strerror:
            reason = cause.strerror
    return AwsError(
        f"the connection to {peer} failed: {reason}", code=Code.CONNECTION, retryable=True
    )


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield *error*, then the error that caused it, and so on."""
    yield error
    if isinstance(error, BaseExceptionGroup):
        yield from _causes(error.exceptions[0])
    elif error.__cause__:
        yield from _causes(error.__cause__)
    elif error.args and isinstance(error.args[0], BaseException):
        yield from _causes(error.args[0])  # httpcore keeps the original here.
