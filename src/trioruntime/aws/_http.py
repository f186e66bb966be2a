"""What the transports share: their interface, their limits and their errors."""

import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import httpx
import trio

from ._errors import AwsError, Code

Headers: TypeAlias = list[tuple[str, str]]

# Ten messages of 1 MiB, with every byte escaped as six, and room for what surrounds them.
MAX_REPLY_BYTES = 64 * 2**20
MAX_HEADER_BYTES = 64 * 2**10


class BrokenReply(Exception):
    """What came was not HTTP, or stopped short."""


BROKEN = (BrokenReply, OSError, httpx.HTTPError, trio.BrokenResourceError, trio.ClosedResourceError)


@dataclass(slots=True)
class Reply:
    """A whole HTTP response. The names of its headers are in lower case."""

    status: int
    headers: dict[bytes, bytes]
    body: bytearray

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class Transport(Protocol):
    """Carries requests to one endpoint. The caller bounds their number and their time."""

    async def send(self, headers: Headers, body: bytes) -> Reply:
        """POST *body*. Raise `AwsError` if no whole reply comes."""

    def close(self) -> None:
        """Close, at once, whatever this transport opened."""


def check_size(header_bytes: int, body_bytes: int) -> None:
    if header_bytes > MAX_HEADER_BYTES:
        problem = f"the reply's headers are over {MAX_HEADER_BYTES:,} bytes"
    elif body_bytes > MAX_REPLY_BYTES:
        problem = f"the reply is over {MAX_REPLY_BYTES:,} bytes"
    else:
        return
    raise AwsError(problem, code=Code.REPLY_TOO_LARGE)


def connection_error(peer: str, error: BaseException) -> AwsError:
    """Explain a failed exchange with *peer*.

    Only the words of the system and of OpenSSL are used. An HTTP library's may quote the reply.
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
    yield error
    if isinstance(error, BaseExceptionGroup):
        yield from _causes(error.exceptions[0])
    elif error.__cause__:
        yield from _causes(error.__cause__)
    elif error.args and isinstance(error.args[0], BaseException):
        yield from _causes(error.args[0])  # httpcore keeps the original here.
