"""ASGI's shapes, and the little of its rules that the modules here share."""

import json
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
AsgiApp = Callable[..., Awaitable[None]]

CLIENT_CLOSED = 499  # The customary status for a request that its client gave up on.
MOST_UNREAD = 256 * 2**10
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


class Unread:
    """Events from the client that the app has not received yet. The reader waits while `full`."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._events)

    @property
    def full(self) -> bool:
        return self._bytes >= MOST_UNREAD

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._bytes += _size(event)

    def take(self) -> Event:
        event = self._events.popleft()
        self._bytes -= _size(event)
        return event


def _size(event: Event) -> int:
    return EVENT_OVERHEAD + len(event.get("body") or event.get("bytes") or event.get("text") or "")


class Progress:
    """Follows a response, to know when the client has all of it and may leave in good faith."""

    def __init__(self, scope: Scope) -> None:
        self.status = 0
        self.finished = False
        self._left: float = 0 if scope.get("method") == "HEAD" else float("inf")
        self._trailers = False

    def note(self, event: Event) -> None:
        """Call this before *event* is sent: the disconnect can come before the send returns."""
        if event["type"] == "http.response.start":
            self.status, self._trailers = event["status"], event.get("trailers", False)
            event["headers"] = headers = list(event.get("headers", ()))
            for name, value in headers:
                if name.lower() == b"content-length" and value.isdigit():
                    self._left = min(self._left, int(value))
            self.finished = not self._trailers and (not self._left or self.status in (204, 304))
        elif event["type"] == "http.response.trailers":
            self.finished = not event.get("more_trailers")
        elif self.status and not self._trailers:
            self._left -= len(event.get("body", b""))
            self.finished |= self._left <= 0 or not event.get("more_body")
