"""HTTP/1.0 and HTTP/1.1, on the httptools parser. Only `protocol` does I/O or uses Trio."""

from .parser import Upgrade
from .protocol import Http1Protocol, Http1Request

__all__ = ["Http1Protocol", "Http1Request", "Upgrade"]
