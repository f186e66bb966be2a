"""Signature Version 4, for the one kind of request that JSON services take: a POST, no query."""

import hmac
import re
import time
from dataclasses import dataclass, field
from hashlib import sha256
from urllib.parse import quote

from ._services import Service
from ._transport.common import Headers

ALGORITHM = "AWS4-HMAC-SHA256"


@dataclass(frozen=True)
class AccessKeys:
    """One set of credentials."""

    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


def signing_key(keys: AccessKeys, scope: str) -> bytes:
    key = f"AWS4{keys.secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


class Signer:
    """Signs any body for one operation, with one set of keys, during one *second*.

    Everything that does not depend on the body, the signing key included, is computed once.
    """

    def __init__(self, service: Service, operation: str, keys: AccessKeys, second: int) -> None:
        self.keys = keys
        self.second = second

        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        headers = service.headers(operation) | {"x-amz-date": stamp}
        if keys.token:
            headers["x-amz-security-token"] = keys.token
        self._headers = sorted(headers.items())

        names = ";".join(name for name, _ in self._headers)
        lines = "".join(f"{name}:{value}\n" for name, value in self._headers)
        path = quote(re.sub("/+", "/", service.endpoint.path), safe="/~")
        scope = f"{stamp[:8]}/{service.region}/{service.metadata.signing_name}/aws4_request"

        key = signing_key(keys, scope)

        # These hash the canonical request and the string to sign. Each lacks its last line, which
        # depends on the body. `sign` adds that line to a copy, so the originals never change.
        self._request = sha256(f"POST\n{path}\n\n{lines}\n{names}\n".encode())
        self._signature = hmac.new(key, f"{ALGORITHM}\n{stamp}\n{scope}\n".encode(), "sha256")
        self._authorization = (
            f"{ALGORITHM} Credential={keys.access_key}/{scope}, SignedHeaders={names}, Signature="
        )
        self._last_hash = ""
        self._last_headers: Headers = []

    def sign(self, body: bytes) -> Headers:
        """Return the headers to send with *body*. The caller must not change them."""
        body_hash = sha256(body).hexdigest()
        # A consumer's polls all have the same body.
        if body_hash != self._last_hash:
            request = self._request.copy()
            request.update(body_hash.encode())
            signature = self._signature.copy()
            signature.update(request.hexdigest().encode())
            self._last_headers = [
                *self._headers,
                ("authorization", self._authorization + signature.hexdigest()),
                ("content-length", str(len(body))),
                ("user-agent", "trioruntime"),
            ]
            self._last_hash = body_hash
        return self._last_headers
