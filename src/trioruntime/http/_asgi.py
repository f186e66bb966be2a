"""ASGI's types, and the helpers that both the server and the middleware use."""

import json
import math
import re
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import quote

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
AsgiApp = Callable[..., Awaitable[None]]

# The customary status for a request that its client gave up on.
CLIENT_CLOSED = 499

# A `DisconnectScope` puts this key in the scope of a request that it has cancelled. The server
# then knows that the request was cancelled, whatever the app goes on to send.
ABANDONED_KEY = "trioruntime.abandoned"

# An app can put the template of a request's route under this key, for the metrics.
ROUTE_KEY = "trioruntime.route"

# A response with one of these statuses is complete once its headers have been sent.
STATUSES_WITHOUT_BODY = (204, 304)

# The status of a WebSocket's handshake, by the app's first event.
HANDSHAKE_STATUSES = {"websocket.accept": 101, "websocket.close": 403}

# A valid Host header, by RFC 9110, section 7.2. Apps build URLs from it, so one that held a path or
# a user's name would change what those URLs mean.
HOST = re.compile(rb"(?:[-.\w~!$&'()*+,;=%]*|\[[-.\w~:%]+\])(?::[0-9]*)?")

# How many bytes of one request may wait for the app before the server stops reading more.
MAX_BUFFERED_BYTES = 256 * 2**10

# How many bytes each event counts for besides its content, so that empty ones are bounded too.
EVENT_OVERHEAD = 256


async def reply(send: Send, status: int, content: object = None) -> None:
    """Send a whole response, with *content* as JSON."""
    body = b"" if content is None else json.dumps(content).encode()
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        (b"cache-control", b"no-store"),
    ]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def refuse(scope: Scope, send: Send, status: int) -> None:
    """Answer a request or a WebSocket's handshake with *status*, and no body."""
    prefix = "websocket." if scope["type"] == "websocket" else ""
    headers = [(b"content-length", b"0")]
    await send({"type": f"{prefix}http.response.start", "status": status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": b""})


def add_root_path(scope: Scope, root_path: str) -> None:
    """Put back the prefix that a proxy has stripped. In ASGI, the path includes the root path."""
    scope["root_path"] = root_path
    if scope["path"].startswith("/"):  # The target of `OPTIONS *` is not a path.
        scope["path"] = root_path + scope["path"]
        scope["raw_path"] = quote(root_path).encode() + scope["raw_path"]


def route_path(scope: Scope) -> str:
    """Return the request's path without the root path."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def is_event_stream(content_type: bytes) -> bool:
    return content_type.lower().startswith(b"text/event-stream")


class ReceiveBuffer(deque[Event]):
    """Events from the client that the app has not received yet.

    `put` never refuses an event. The caller keeps the bound, by waiting while `full` is true.
    """

    _bytes = 0

    @property
    def full(self) -> bool:
        return self._bytes >= MAX_BUFFERED_BYTES

    def put(self, event: Event) -> None:
        self.append(event)
        self._bytes += _size(event)

    def take(self) -> Event:
        event = self.popleft()
        self._bytes -= _size(event)
        return event


def _size(event: Event) -> int:
    content = event.get("body") or event.get("bytes") or event.get("text") or ""
    return EVENT_OVERHEAD + len(content)


class Progress:
    """How far a response has got.

    Attributes:
        status: The response's status, or 0 until it has begun.
        finished: Whether the app has sent all that the client expects. That can be so before the
            app's last event, because a client may leave once it has the declared length.
        has_events: Whether it consists of server-sent events, and declares no length.
    """

    __slots__ = ("finished", "has_events", "status")

    def __init__(self) -> None:
        self.status = 0
        self.finished = False
        self.has_events = False


class ResponseProgress(Progress):
    """Follows a response, to tell a client that has all of it from one that left early."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        # The response to HEAD has no body. Any other is unlimited until it declares a length.
        self._bytes_left: float = 0 if scope.get("method") == "HEAD" else math.inf
        self._has_trailers = False

    def record(self, event: Event) -> Event:
        """Note *event*, and return the event to send in its place. *event* is not changed.

        Call this before the send, because the disconnect can come before the send returns.
        """
        if event["type"] == "http.response.start":
            # The headers may be an iterator, which reading them here would use up.
            event = {**event, "headers": list(event.get("headers", ()))}
            self._record_start(event)
        elif event["type"] == "http.response.trailers":
            self.finished = not event.get("more_trailers")
        elif not self.status:
            self.status = HANDSHAKE_STATUSES.get(event["type"]) or event.get("status", 0)
        elif not self._has_trailers:
            self._bytes_left -= len(event.get("body", b""))
            if self._bytes_left <= 0 or not event.get("more_body"):
                self.finished = True
        return event

    def _record_start(self, event: Event) -> None:
        self.status = event["status"]
        self._has_trailers = event.get("trailers", False)
        for name, value in event["headers"]:
            if name.lower() == b"content-length" and value.isdigit():
                self._bytes_left = min(self._bytes_left, int(value))
            elif name.lower() == b"content-type":
                self.has_events = is_event_stream(value)
        self.has_events = self.has_events and self._bytes_left == math.inf
        has_body = self._bytes_left != 0 and self.status not in STATUSES_WITHOUT_BODY
        self.finished = not has_body and not self._has_trailers
