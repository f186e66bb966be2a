"""What a message's body has become, and the one function that decodes it. There is no I/O here."""

import msgspec

from ..._messaging.envelopes import NothingToHandle
from ..._messaging.routes import Route, Router
from ..._messaging.wire import Received


class Decoded(msgspec.Struct):
    """A body as the handler of *route* takes it. *source* can decode it again, if it is dropped."""

    route: Route
    body: object
    source: "Deferred | None" = None


class Undecodable(msgspec.Struct):
    """A body for which there is no handler, or which that handler cannot take.

    Attributes:
        saw_body: Whether the code that raised *error* had the body, and so may have quoted it.
    """

    error: Exception
    source: "Deferred | None" = None
    saw_body: bool = True

    @property
    def is_failure(self) -> bool:
        """Whether the message is to fail. A test event that AWS sends is only deleted."""
        return not isinstance(self.error, NothingToHandle)


class Deferred:
    """A body that is decoded just before its handler begins.

    Attributes:
        is_pointer: For subclasses: whether the message only points to its body.
        excerpt: For subclasses: what an error must not quote of a body that has been fetched.
    """

    is_pointer = False
    excerpt: str | None = None

    def __init__(self, routing: Route | Router) -> None:
        self._routing = routing

    async def resolve(self, received: Received) -> Decoded | Undecodable | None:
        """Return the content of *received*, or `None` if `cancel` was called meanwhile."""
        return decode(self._routing, received, self)

    def cancel(self) -> None:
        """End a `resolve` that is waiting."""


Content = Decoded | Undecodable | Deferred


def decode(
    routing: Route | Router, received: Received, source: Deferred | None = None
) -> Decoded | Undecodable:
    """Choose the handler for *received*, and decode the body for it."""
    try:
        route = routing.select(received)
        return Decoded(route, route.decode(received.body, received), source)
    except Exception as error:
        return Undecodable(error, source)
