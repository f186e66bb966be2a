"""HTTP/2 and WebSockets, from anycorn. Only this package imports anycorn and h2.

anycorn's own server shields its writes, which lets a client outlast any deadline, and it leaves
tasks waiting for good after some disconnects. So only its protocol classes are used.

Those classes are internal to anycorn, which is why its version is capped.
tests/http/test_anycorn.py fails if a name that is used here goes.
"""

from .protocol import HttpProtocol, protocol_settings
from .request import AnycornRequest, SendToProtocol

__all__ = ["AnycornRequest", "HttpProtocol", "SendToProtocol", "protocol_settings"]
