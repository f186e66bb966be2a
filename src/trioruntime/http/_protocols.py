"""anycorn's HTTP/1.1, HTTP/2 and WebSocket protocols, with what HTTP/2 needs mended.

They are internal to anycorn, which is why its version is pinned.
"""

import contextlib
from typing import Any

import h2.events
from anycorn.events import Closed, RawData
from anycorn.protocol import events
from anycorn.protocol.h2 import H2Protocol
from anycorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from anycorn.protocol.ws_stream import WSStream
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from .._core.waiting import Changes
from ._exchange import Exchange
from ._stalls import Stalls

CONNECTION_WINDOW = 2**24  # So that only its own window holds back a stream that isn't read.


class Protocols:
    """Whichever protocol a connection speaks at present. *parts* are their arguments."""

    def __init__(self, *parts: Any, alpn: str | None) -> None:
        self._parts = parts
        self.current = Http2(*parts) if alpn == "h2" else H11Protocol(*parts)

    async def feed(self, data: bytes) -> None:
        try:
            await self.current.handle(RawData(data))
        except H2ProtocolAssumedError as switch:
            await self._switch(switch.data)
        except H2CProtocolRequiredError as switch:
            await self._switch(switch.data, switch.headers, switch.settings)
        current = self.current
        for stream in current.streams.values() if isinstance(current, Http2) else [current.stream]:
            # anycorn has sent code 1009 by now, but would go on filling the buffer.
            if isinstance(stream, WSStream) and stream.buffer.length > stream.buffer.max_length:
                raise OverflowError

    async def _switch(self, data: bytes, *upgrade: Any) -> None:
        self.current = Http2(*self._parts)
        await self.current.initiate(*upgrade)
        await self.current.handle(RawData(data))


class Http2(H2Protocol):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._sent = Changes()
        self._stalls = Stalls(self.task_group.spawn, self._is_stalled, self._drop)

    async def initiate(self, *upgrade: Any) -> None:
        await super().initiate(*upgrade)
        self.connection.increment_flow_control_window(CONNECTION_WINDOW)
        await self._flush()

    async def handle(self, event: Any) -> None:
        await super().handle(event)
        if isinstance(event, Closed):
            for stream_id in list(self.stream_buffers):  # Or its request would wait for ever.
                await self._discard_send_state(stream_id)

    async def stream_send(self, event: events.Event) -> None:
        stream_id = event.stream_id
        if isinstance(event, events.StreamClosed) and stream_id in self.stream_buffers:
            await self._reset(stream_id, ErrorCodes.INTERNAL_ERROR)  # The app broke off its reply.
        await super().stream_send(event)
        if isinstance(event, events.EndBody | events.EndData):
            # anycorn returns before END_STREAM has gone, which a GOAWAY could then overtake.
            await self._sent.wait_until(lambda: stream_id not in self.stream_buffers)

    async def _send_data(self, stream_id: int) -> None:
        self._stalls.review(stream_id)
        await super()._send_data(stream_id)
        self._sent.notify()

    async def _discard_send_state(self, stream_id: int) -> None:
        await super()._discard_send_state(stream_id)
        self._stalls.review(stream_id)
        self._sent.notify()

    def _is_stalled(self, stream_id: int) -> bool:
        unsent = self.stream_buffers.get(stream_id)
        with contextlib.suppress(ProtocolError):
            if unsent and unsent.buffer:
                return self.connection.local_flow_control_window(stream_id) <= 0
        return False

    async def _drop(self, stream_id: int) -> None:
        await self._close_stream(stream_id)
        await self._reset(stream_id, ErrorCodes.CANCEL)

    async def _reset(self, stream_id: int, code: ErrorCodes) -> None:
        with contextlib.suppress(ProtocolError):
            self.connection.reset_stream(stream_id, code)
        await self._discard_send_state(stream_id)
        await self._flush()

    async def _handle_events(self, received: list[h2.events.Event]) -> None:
        for event in received:
            if isinstance(event, h2.events.RequestReceived) and self.context.terminated.is_set():
                with contextlib.suppress(ProtocolError):  # This code says that a retry is safe.
                    self.connection.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            elif isinstance(event, h2.events.DataReceived) and (reader := self._reader_of(event)):
                body = events.Body(stream_id=event.stream_id, data=event.data)
                await self.streams[event.stream_id].handle(body)
                self.task_group.spawn(self._grant_when_read, reader, event)
            else:
                await super()._handle_events([event])
        await self._flush()

    def _reader_of(self, data: h2.events.DataReceived) -> Exchange | None:
        put = getattr(self.streams.get(data.stream_id), "app_put", None)
        return getattr(put, "__self__", None)

    async def _grant_when_read(self, reader: Exchange, data: h2.events.DataReceived) -> None:
        """Let the client send more only then, so that one upload never holds up the others."""
        await reader.wait_until_read()
        with contextlib.suppress(ProtocolError):
            self.connection.acknowledge_received_data(data.flow_controlled_length, data.stream_id)
        await self._flush()
