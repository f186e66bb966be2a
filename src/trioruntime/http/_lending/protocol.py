"""Runs an `Http1State` on an asyncio loop, for as long as its connection is lent."""

import contextvars
from collections.abc import Awaitable, Callable
from functools import partial

from .._http1.parser import BadRequest
from .._http1.state import CLOSE, NEED_DATA, PAUSED, Exchange, Http1Event, Http1State, Signal
from .host import LoopHost
from .loan import Loan
from .request import LoopRequest
from .writer import LoopNotifier, LoopWriter


class LoopProtocol:
    """The `Http1Driver`, `Requests` and `Reader` of a loan. Use it on the loop after `begin`.

    Args:
        context: Each request gets a copy of this.
    """

    def __init__(
        self, host: LoopHost, loan: Loan, state: Http1State, context: contextvars.Context
    ) -> None:
        self.may_be_read = True
        self.writer = LoopWriter(loan, self._on_sent)
        # A part of the body is written at once, since the app may go on to block the loop.
        self.on_body = self.writer.flush
        self.on_change = partial(host.call_next_turn, self.on_body)
        self._host = host
        self._loan = loan
        self._state = state
        self._context = context
        self._changed = LoopNotifier()
        self._request: LoopRequest | None = None
        self._unanswered = 0
        self._idle_since = loan.idle_since
        # Whether an event is being acted on, so that the next must wait.
        self._is_busy = False
        # The event for Trio, once the input has given one. No more is read after that.
        self._last_event: Http1Event | None = None

    def begin(self) -> None:
        self._act_on(self._state.exchange)
        self.advance()

    def began(self, request: object) -> None:
        self._unanswered += 1

    def answered(self) -> None:
        self._unanswered -= 1
        if self._last_event is not None:
            self.advance()

    def ended(self, request: object, has_unread_body: bool) -> None:
        self._idle_since = self._host.state.now()

    def request_ended(self) -> None:
        self._request = None
        if self._state.end_request():
            self._close(CLOSE)
        self.advance()

    def read(self) -> None:
        try:
            data = self._loan.receive()
        except OSError:
            self._close(CLOSE)
        else:
            if data is not None:
                self._state.feed(data)

    def abort(self) -> None:
        self._close(CLOSE)
        self._is_busy = False
        self.advance()

    def _on_sent(self, was_sent: bool) -> None:
        if not was_sent:
            self._close(CLOSE)
        self.advance()

    def advance(self) -> None:
        """Act on the input, and then let Trio have the connection if the loop has no use for it."""
        loan = self._loan
        if self._is_busy or loan.is_over:
            return
        while self._last_event is None:
            event = self._state.next_event()
            if event is NEED_DATA:
                loan.watch(self)
                if self._request is None and not self.writer.pending_bytes:
                    loan.rest(self._idle_since)
                return
            if not self._act_on(event):
                loan.stop_watching()
                return
        loan.stop_watching()
        # A head may still be held, and nothing would call this method after a later flush.
        self.writer.flush()
        if not (self.writer.pending_bytes or (self._unanswered and self.may_be_read)):
            self.may_be_read = False
            is_last = self._last_event in (CLOSE, Signal.INPUT_ENDED)
            is_closing = is_last and not self._state.has_unread_input
            loan.give_back(self._last_event, self._idle_since, is_closing=is_closing)

    def _act_on(self, event: Http1Event) -> bool:
        """Return false if the next event has to wait. `advance` is called when it need not."""
        host, request = self._host, self._request
        self._is_busy = True
        if isinstance(event, Exchange) and host.takes(event.scope):
            self._request = LoopRequest(host, self, self._changed, self, self.writer.close, event)
            host.start_request(self._request, self._context.copy())
        elif request is None:
            self._last_event = event
        elif isinstance(event, dict):
            if not request.put_if_room(event):
                return self._wait_for(partial(request.put, event))
        elif event is Signal.BODY_TOO_LARGE:
            return self._wait_for(request.cut_off_upload)
        elif isinstance(event, BadRequest):
            self.writer.hold(event.reply)
            request.log_access(event.status)
            # Trio logs the reason. With no reply it adds no second record to the access log.
            self._close(BadRequest(event.status, str(event)))
        elif event is not PAUSED:
            self._last_event = event
            request.disconnect()
        self._is_busy = False
        return event is not PAUSED

    def _wait_for(self, step: Callable[[], Awaitable[None]]) -> bool:
        async def wait() -> None:
            await step()
            self._host.call_next_turn(resume)

        def resume() -> None:
            self._is_busy = False
            self.advance()

        self._host.start_helper(wait(), self._context.copy())
        return False

    def _close(self, last_event: Http1Event) -> None:
        """Stop reading, and drop what the app still sends. What is held is still written."""
        self._last_event = last_event
        self.may_be_read = False
        self.writer.close()
        if self._request is not None:
            self._request.disconnect()
