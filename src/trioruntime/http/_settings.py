"""What does not change while a server or a connection is open."""

import ssl
from dataclasses import dataclass
from typing import Any

from ._proxies import TrustedProxies


@dataclass(frozen=True)
class Settings:
    """`HttpServer`'s options of the same names. A limit that is off is infinite."""

    cancel_on_disconnect: bool
    ssl_context: ssl.SSLContext | None
    keep_alive_timeout: float
    access_log: bool
    trusted_proxies: TrustedProxies | None
    root_path: str
    max_header_bytes: int
    max_body_bytes: float
    max_connections: float
    ws_ping_interval: float | None


@dataclass(frozen=True)
class Ends:
    """A connection's two addresses, and the value of ASGI's TLS extension if it is encrypted."""

    client: tuple[str, int]
    server: tuple[str, int]
    tls: dict[str, Any] | None
