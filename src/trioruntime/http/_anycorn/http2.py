"""anycorn's HTTP/2 protocol, with corrections to its flow control and to how its streams end."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import h2.events
import trio
from anycorn.events import Closed, Event
from anycorn.protocol import events
from anycorn.protocol.h2 import H2Protocol, StreamBuffer
from anycorn.utils import filter_pseudo_headers
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from priority.priority import DuplicateStreamError

from ...lowlevel import Notifier
from .._request import AsgiRequest
from .._writer import STALL_TIMEOUT
from .streams import RequestStream, WebSocketStream, stream_arguments

# How many bytes are added to the connection's receive window. All streams share that window, so
# at its default size one upload that the app does not read would hold up every other.
EXTRA_CONNECTION_WINDOW = 2**24

# h2 closes the whole connection when a client opens more streams than was advertised, which a
# client may do before it has read the settings. So h2 is given this higher limit, and the streams
# between the two limits are refused one by one. It also bounds h2's work on a single read.
HARD_STREAM_LIMIT = 1000

# The bytes in a client's empty WebSocket pong.
PONG_SIZE = 6


class Http2Protocol(H2Protocol):
    """Overrides and calls private methods of `H2Protocol`.

    It overrides `_create_stream`, `_handle_events`, `_send_data` and `_discard_send_state`. It also
    calls `_flush` and `_close_stream`.

    A stream is in anycorn's `stream_buffers` from its request until its response has been sent
    in full or discarded. The client can close a stream or the connection during any wait. h2 then
    raises `ProtocolError` for that stream, which is suppressed because nothing is left to do.
    """

    def __init__(self, *, is_input_held: Callable[[], bool], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._is_input_held = is_input_held
        # This is notified whenever a stream may have left `stream_buffers`.
        self._buffers_changed = Notifier()
        # A stream has at most one timer. A timer is cancelled exactly when it is removed from here.
        self._stall_timers: dict[int, trio.CancelScope] = {}

    async def initiate(self, *args: Any, **kwargs: Any) -> None:
        await super().initiate(*args, **kwargs)
        # The settings have been sent by now, so the client is not told of this change.
        self.connection.local_settings.max_concurrent_streams = HARD_STREAM_LIMIT
        self.connection.local_settings.acknowledge()
        self.connection.increment_flow_control_window(EXTRA_CONNECTION_WINDOW)
        await self._flush()

    async def handle(self, event: Event) -> None:
        await super().handle(event)
        if isinstance(event, Closed):
            # anycorn's sending task stops now, and nothing else empties the buffers. A request
            # that is waiting for room in one would wait for ever.
            for stream_id in list(self.stream_buffers):
                await self._discard_send_state(stream_id)

    async def stream_send(self, event: events.Event) -> None:
        stream_id = event.stream_id
        if isinstance(event, events.StreamClosed) and stream_id in self.stream_buffers:
            # The app ended without finishing its response. Unless the stream is reset, the client
            # goes on waiting for the rest.
            await self._reset_stream(stream_id, ErrorCodes.INTERNAL_ERROR)
        await super().stream_send(event)
        if isinstance(event, events.EndBody | events.EndData):
            # anycorn returns once the buffer is empty, which can be before END_STREAM is sent.
            # During the drain, the GOAWAY that follows the last response could then overtake it.
            await self._buffers_changed.wait_until(lambda: stream_id not in self.stream_buffers)

    async def _create_stream(self, request: h2.events.RequestReceived) -> None:
        """Do as anycorn does, but with our classes of stream."""
        stream_id, headers = request.stream_id, dict(request.headers)
        method = headers[b":method"].decode("ascii").upper()
        arguments = stream_arguments(self, stream_id)
        if method == "CONNECT":
            is_held = partial(self._is_stream_input_held, stream_id)
            self.streams[stream_id] = WebSocketStream(is_input_held=is_held, **arguments)
        else:
            self.streams[stream_id] = RequestStream(**arguments)
        self.stream_buffers[stream_id] = StreamBuffer(self.context.event_class)
        # The stream is there already if a PRIORITY frame came before its headers.
        with contextlib.suppress(DuplicateStreamError):
            self.priority.insert_stream(stream_id)
            self.priority.block(stream_id)
        await self.streams[stream_id].handle(
            events.Request(
                stream_id=stream_id,
                headers=filter_pseudo_headers(request.headers),
                http_version="2",
                method=method,
                raw_path=headers.get(b":path", b""),
                state=self.connection_state,
            )
        )

    def _is_stream_input_held(self, stream_id: int) -> bool:
        """Say whether the connection is not being read, or the client has no window for a pong."""
        with contextlib.suppress(ProtocolError):
            if self.connection.remote_flow_control_window(stream_id) < PONG_SIZE:
                return True
        return self._is_input_held()

    async def _send_data(self, stream_id: int) -> None:
        self._update_stall_timers(stream_id)
        await super()._send_data(stream_id)
        self._buffers_changed.notify()

    async def _discard_send_state(self, stream_id: int) -> None:
        await super()._discard_send_state(stream_id)
        # This stops the stream's timer, which would otherwise keep `Connection.serve` running.
        self._update_stall_timers(stream_id)
        self._buffers_changed.notify()

    def _is_stalled(self, stream_id: int) -> bool:
        """Say whether the stream has data to send, and no flow-control window to send it in."""
        unsent = self.stream_buffers.get(stream_id)
        with contextlib.suppress(ProtocolError):
            if unsent and unsent.buffer:
                return self.connection.local_flow_control_window(stream_id) <= 0
        return False

    def _update_stall_timers(self, stream_id: int) -> None:
        """Start this stream's timer if it has stalled, and stop those of streams that can go on.

        Flow control lets a client stop reading one stream while its socket stays writable. The
        writer's own timeout never runs out in that case.
        """
        timers = self._stall_timers
        # Every timer is checked, because one update of the connection's window frees all streams.
        for resumed_id in [timed_id for timed_id in timers if not self._is_stalled(timed_id)]:
            timers.pop(resumed_id).cancel()
        if stream_id not in timers and self._is_stalled(stream_id):
            timers[stream_id] = trio.CancelScope()
            self.task_group.spawn(self._drop_after_stall, stream_id, timers[stream_id])

    async def _drop_after_stall(self, stream_id: int, timer: trio.CancelScope) -> None:
        """Unless *timer* is cancelled, give the request its disconnect, and tell the client."""
        with timer:
            await trio.sleep(STALL_TIMEOUT)
            # The stream may have been given a window while the sending task was waiting for the
            # socket, and so could not update the timers. This call then cancels the timer.
            self._update_stall_timers(stream_id)
        if not timer.cancel_called:
            await self._close_stream(stream_id)
            await self._reset_stream(stream_id, ErrorCodes.CANCEL)

    async def _reset_stream(self, stream_id: int, code: ErrorCodes) -> None:
        with contextlib.suppress(ProtocolError):
            self.connection.reset_stream(stream_id, code)
        await self._discard_send_state(stream_id)
        await self._flush()

    async def _handle_events(self, received: list[h2.events.Event]) -> None:
        refused_id = None
        for event in received:
            if isinstance(event, h2.events.RequestReceived) and self._must_refuse_stream():
                # Unlike the code that anycorn would send, REFUSED_STREAM tells the client that the
                # request was not begun and is safe to retry.
                refused_id = event.stream_id
                with contextlib.suppress(ProtocolError):
                    self.connection.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            elif isinstance(event, h2.events.PriorityUpdated) and event.stream_id == refused_id:
                # This came with the refused headers. anycorn would keep it for good.
                continue
            elif isinstance(event, h2.events.DataReceived):
                await self._handle_data(event)
            else:
                await super()._handle_events([event])
        await self._flush()

    def _must_refuse_stream(self) -> bool:
        """Say whether the server is draining, or the client has all the streams that it may."""
        if self.context.terminated.is_set():
            return True
        limit = self.config.h2_max_concurrent_streams
        if len(self.stream_buffers) < limit:
            return False
        # A buffer can outlast its stream, and pushed streams, whose ids are even, do not count.
        # Only h2's states agree with the count that a client keeps.
        streams = self.connection.streams
        client_ids = [stream_id for stream_id in self.stream_buffers if stream_id % 2]
        return sum(streams[known].open for known in client_ids if known in streams) >= limit

    async def _handle_data(self, data: h2.events.DataReceived) -> None:
        """Pass *data* to its request, and give its window back once the app has read it.

        anycorn gives the window back at once. The client could then fill the request's buffer,
        and the task that reads for all streams would have to wait for that one app.
        """
        request = self._find_request(data.stream_id)
        if request is None:
            # The stream has closed or was refused, so no app will read this.
            await super()._handle_events([data])
            return
        body = events.Body(stream_id=data.stream_id, data=data.data)
        await self.streams[data.stream_id].handle(body)
        self.task_group.spawn(self._acknowledge_when_read, request, data)

    def _find_request(self, stream_id: int) -> AsgiRequest | None:
        # anycorn stores what `spawn_app` returned, which is the request's `put`, as `app_put`.
        put = getattr(self.streams.get(stream_id), "app_put", None)
        return getattr(put, "__self__", None)

    async def _acknowledge_when_read(
        self, request: AsgiRequest, data: h2.events.DataReceived
    ) -> None:
        await request.wait_until_read()
        with contextlib.suppress(ProtocolError):
            self.connection.acknowledge_received_data(data.flow_controlled_length, data.stream_id)
        await self._flush()
