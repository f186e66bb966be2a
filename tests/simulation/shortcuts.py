"""Leaves out the work of a call that no promise depends on: its signature, and httpx's objects.

A call has the same checkpoints, and the client reads the same replies, so a schedule is unchanged.
"""

from contextlib import contextmanager

import pytest
import trio

from trioruntime.aws._transport.common import Reply, Request, connection_error
from trioruntime.aws._transport.via_httpx import BorrowedTransport
from trioruntime.aws._wire_format import JsonCall
from trioruntime.local import _json_codec
from trioruntime.local._gateway import ConnectionDropped
from trioruntime.local._http import HttpRequest


def without_signature(call, keys, second, max_reply_bytes):
    service = call._codec.service
    headers = service.headers(call._operation).items()
    return Request("POST", "", service.endpoint.path, "", headers, call._body, max_reply_bytes)


async def send_to_gateway(transport, request):
    await trio.lowlevel.checkpoint()
    await trio.lowlevel.checkpoint()
    call = HttpRequest(
        request.method, request.path, request.query, dict(request.headers), request.body
    )
    try:
        reply = await transport._transport._gateway.answer(call)
    except ConnectionDropped as error:
        raise connection_error(transport._endpoint.authority, error) from None
    headers = {name.encode(): value.encode() for name, value in reply.headers.items()}
    return Reply(reply.status, headers, reply.body)


@contextmanager
def direct_calls():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JsonCall, "sign", without_signature)
        patch.setattr(BorrowedTransport, "send", send_to_gateway)
        patch.setattr(_json_codec, "new_request_id", lambda: "request")
        yield
