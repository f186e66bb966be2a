"""Finds a request's client and scheme in the headers of the proxies that the server trusts."""

import functools
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from ..lowlevel import Validator
from ._asgi import Scope

# An address that is followed by a port, as some load balancers write it.
WITH_PORT = re.compile(r"(?:\[(?P<v6>.+)\]|(?P<v4>[^:]+))(?::(?P<port>[0-9]{1,5}))?")

# The scope's scheme, by its type and the value of X-Forwarded-Proto.
SCHEMES = {
    "http": {"http": "http", "https": "https", "ws": "http", "wss": "https"},
    "websocket": {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"},
}

# No address with a port is longer than this, so a longer text is neither parsed nor cached.
MAX_ADDRESS_LENGTH = 64


class TrustedProxies:
    """Applies X-Forwarded-For and X-Forwarded-Proto, if they come from one of *networks*."""

    def __init__(self, networks: list[IPv4Network | IPv6Network]) -> None:
        self._networks = networks

    @classmethod
    def parse(cls, validator: Validator, texts: Iterable[str]) -> "TrustedProxies | None":
        """Return None if *texts* is empty, and raise `ConfigError` if it is not valid."""
        allowed = 'a list of addresses or networks, such as ["10.0.0.0/8"]'
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            validator.refuse("trusted_proxies", allowed, texts)
        networks = []
        for text in texts:
            try:
                networks.append(ip_network(str(text).strip()))
            except ValueError:
                validator.refuse("trusted_proxies", allowed, text)
        return cls(networks) if networks else None

    def apply(self, scope: Scope) -> None:
        peer = _parse_hop(scope["client"][0])
        if peer is None or not self._trusts(peer[0]):
            return
        # Each proxy adds its own client at the end. Whatever comes before the first address that
        # is not trusted was written by that client, and may be false.
        hops = 0
        for text in reversed(_values(scope, b"x-forwarded-for")):
            if len(text) > MAX_ADDRESS_LENGTH or (hop := _parse_hop(text)) is None:
                break
            scope["client"] = (str(hop[0]), hop[1])
            hops += 1
            if not self._trusts(hop[0]):
                break
        if schemes := _values(scope, b"x-forwarded-proto"):
            # The scheme comes from the proxy that named the client. There are fewer values than
            # hops if a proxy passes the header on as it is, or replaces it.
            scheme = schemes[-max(hops, 1) :][0]
            scope["scheme"] = SCHEMES[scope["type"]].get(scheme.lower(), scope["scheme"])

    def _trusts(self, address: IPv4Address | IPv6Address) -> bool:
        return any(address in network for network in self._networks)


def _values(scope: Scope, header: bytes) -> list[str]:
    """Return the comma-separated values of every header of this name, in order."""
    lines = [value.decode("latin-1") for name, value in scope["headers"] if name == header]
    return [value.strip() for line in lines for value in line.split(",")]


@functools.lru_cache(maxsize=1024)
def _parse_hop(text: str) -> tuple[IPv4Address | IPv6Address, int] | None:
    """Return the address in *text*, and its port or 0. Return None if it holds no address."""
    port = 0
    if match := WITH_PORT.fullmatch(text):
        text, port = match["v6"] or match["v4"], int(match["port"] or 0)
    try:
        # An IPv6 zone can be any text, and means nothing on another machine.
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address, port
