"""anycorn's HTTP/1.1 protocol, reduced to the request that opens a WebSocket."""

from collections.abc import Callable
from typing import Any, cast

import h11
from anycorn.protocol import events
from anycorn.protocol.h11 import STREAM_ID, H11Protocol, H11WSConnection

from .streams import WebSocketStream, stream_arguments


class UpgradeProtocol(H11Protocol):
    """Overrides the private methods `_check_protocol` and `_create_stream` of `H11Protocol`."""

    def __init__(self, *, is_input_held: Callable[[], bool], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._is_input_held = is_input_held

    async def _check_protocol(self, event: h11.Request) -> None:
        """Do nothing. anycorn would grant `Upgrade: h2c`, and so let a client bypass a proxy."""

    async def _create_stream(self, request: h11.Request) -> None:
        # The stream refuses a request that is not a valid handshake.
        self.stream = WebSocketStream(
            is_input_held=self._is_input_held, **stream_arguments(self, STREAM_ID)
        )
        self.connection = H11WSConnection(cast(h11.Connection, self.connection))
        await self.stream.handle(
            events.Request(
                stream_id=STREAM_ID,
                headers=list(request.headers),
                http_version=request.http_version.decode(),
                method=request.method.decode(),
                raw_path=request.target,
                state=self.connection_state,
            )
        )
