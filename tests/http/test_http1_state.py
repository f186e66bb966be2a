"""HTTP/1's decisions can be run by a driver that has no socket and no event loop."""

import dataclasses

import pytest

from trioruntime.http import HttpServer
from trioruntime.http._http1.state import (
    MAX_DISCARDED_BYTES,
    Exchange,
    Http1State,
    Signal,
)
from trioruntime.http._settings import Ends

GET = b"GET /%b HTTP/1.1\r\nHost: a\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"


def fed(data, **options):
    settings = dataclasses.replace(HttpServer()._settings, **options)
    state = Http1State(settings, Ends(("127.0.0.1", 1), ("127.0.0.1", 2), None), {})
    state.feed(data)
    return state


def respond(exchange, status=200):
    head = exchange.encode({"type": "http.response.start", "status": status}, is_last=False)
    return head + exchange.encode({"type": "http.response.body"}, is_last=False)


def test_pipelined_requests_take_turns_although_the_input_has_ended():
    state = fed(GET % b"one" + GET % b"two")
    state.feed(b"")
    for path, signal in ("/one", Signal.PAUSED), ("/two", Signal.INPUT_ENDED):
        exchange = state.next_event()
        assert exchange.scope["path"] == path
        assert state.next_event() is signal
        respond(exchange)
        assert not state.end_request()


def test_no_request_follows_a_response_that_was_cut_short():
    state = fed(GET % b"one" + GET % b"two")
    state.next_event().encode({"type": "http.response.start", "status": 200}, is_last=False)
    assert state.end_request()
    assert state.next_event() is Signal.CLOSE
    assert state.is_cut_short
    assert state.has_unread_input


@pytest.mark.parametrize(("length", "is_too_large"), [(4, False), (5, True)])
@pytest.mark.parametrize("arrived", [0, 2, 4])
def test_a_declared_length_is_judged_with_the_head(length, is_too_large, arrived):
    state = fed(POST % length + b"x" * arrived, max_body_bytes=4)
    assert state.next_event().is_too_large is is_too_large


def test_a_chunked_body_is_passed_on_only_up_to_the_limit():
    state = fed(CHUNKED + b"2\r\nab\r\n", max_body_bytes=4)
    exchange = state.next_event()
    assert exchange.first_event["body"] == b"ab"
    events = []
    for data in b"2\r\ncd\r\n", b"1\r\ne\r\n", b"1\r\nf\r\n":
        state.feed(data)
        events.append(state.next_event())
    within = {"type": "http.request", "body": b"cd", "more_body": True}
    assert events == [within, Signal.BODY_TOO_LARGE, Signal.NEED_DATA]
    assert b"connection: close" in respond(exchange, 413)


def test_a_small_unread_body_is_skipped_for_the_request_behind_it():
    state = fed(POST % 3)
    respond(state.next_event())
    assert not state.end_request()
    state.feed(b"abc" + GET % b"next")
    assert isinstance(state.next_event(), Exchange)


def test_an_unread_body_is_discarded_only_up_to_a_bound():
    state = fed(CHUNKED)
    respond(state.next_event())
    state.end_request()
    state.feed(b"%x\r\n%b\r\n" % (MAX_DISCARDED_BYTES, b"x" * MAX_DISCARDED_BYTES))
    assert state.next_event() is Signal.NEED_DATA
    state.feed(b"1\r\nx\r\n")
    assert state.next_event() is Signal.CLOSE


@pytest.mark.parametrize("has_responded", [False, True])
def test_a_malformed_body_gets_a_reply_only_if_the_app_has_given_none(has_responded):
    state = fed(CHUNKED)
    exchange = state.next_event()
    if has_responded:
        respond(exchange)
    state.feed(b"not a size\r\n")
    assert state.next_event().reply[:12] == (b"" if has_responded else b"HTTP/1.1 400")
    assert state.next_event() is Signal.CLOSE
