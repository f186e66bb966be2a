"""The way of a request to its service, the same in process and over a socket."""

import json
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import trio

from ._faults import Fault, Injection, take_fault
from ._service import Json, Refusal, Service

GZIP = b"\x1f\x8b"
MOST_CALLS = 10_000
MAX_REQUEST_BYTES = 8 * 2**20  # JSON's escapes can make a message of 1 MiB several times as long.


@dataclass(frozen=True)
class Call:
    """A request that arrived, *at* this time on Trio's clock."""

    operation: str
    params: dict[str, Any]
    at: float


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes


class Dropped(Exception):
    """The connection is to fail in place of a reply."""


class Gateway:
    """Hands each request to the service whose key in *services* begins its X-Amz-Target."""

    def __init__(self, services: Mapping[str, Service]) -> None:
        self.services = services
        self.calls: deque[Call] = deque(maxlen=MOST_CALLS)
        self.plan: list[Injection] = []
        self.latency = 0.0

    async def answer(self, target: str, body: bytes) -> Reply:
        """Return the reply to a request, or raise `Dropped`."""
        prefix, _, operation = target.partition(".")
        service = self.services.get(prefix)
        try:
            if service is None or operation not in service.operations:
                text = f"LocalAws does not serve the X-Amz-Target {target[:100]!r}."
                raise Refusal("UnknownOperationException", text)
            params = _decode(body)
        except Refusal as refusal:
            return refusal_reply(refusal, service)

        self.calls.append(Call(operation, params, trio.current_time()))
        fault, one_way = take_fault(self.plan, operation), self.latency / 2
        if one_way or fault._wait:
            await trio.sleep(one_way + fault._wait)
        if fault._refuses:
            raise Dropped("LocalAws refused the connection")
        reply = await _perform(service, operation, params, fault)
        if one_way:
            await trio.sleep(one_way)
        if fault._loses_reply:
            raise Dropped("LocalAws dropped the connection")
        return reply


class Transport(httpx.AsyncBaseTransport):
    """Answers in the caller's own task."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await trio.lowlevel.checkpoint()
        target, body = request.headers.get("x-amz-target", ""), await request.aread()
        try:
            reply = await self._gateway.answer(target, body)
        except Dropped as dropped:
            raise httpx.NetworkError(str(dropped), request=request) from None
        return httpx.Response(reply.status, headers=reply.headers, content=reply.body)


def too_large() -> Refusal:
    text = f"A request may have {MAX_REQUEST_BYTES:,} bytes at most."
    return Refusal("RequestEntityTooLarge", text, status=413)


def refusal_reply(refusal: Refusal, service: Service | None = None) -> Reply:
    headers = {"content-type": service.content_type if service else "application/json"}
    if service and (legacy := service.legacy_code(refusal.code)):
        blamed = "Sender" if refusal.status < 500 else "Receiver"
        headers["x-amzn-query-error"] = f"{legacy};{blamed}"
    body = {"__type": refusal.code, "message": str(refusal)}
    return Reply(refusal.status, headers, json.dumps(body).encode())


def _decode(body: bytes) -> Json:
    if body.startswith(GZIP):  # boto3 compresses a large PutMetricData.
        with suppress(zlib.error):
            body = zlib.decompressobj(wbits=31).decompress(body, MAX_REQUEST_BYTES + 1)
    if len(body) > MAX_REQUEST_BYTES:
        raise too_large()
    try:
        params = json.loads(body)  # Unlike msgspec, it lets a lone surrogate reach its own error.
    except (ValueError, RecursionError):
        params = None
    if not isinstance(params, dict):
        raise Refusal("SerializationException", "The request's body must be a JSON object.")
    return params


async def _perform(service: Service, operation: str, params: Json, fault: Fault) -> Reply:
    if fault._reply:
        status, body = fault._reply
        return Reply(status, {}, body)
    if fault._refusal:
        return refusal_reply(fault._refusal, service)
    try:
        result = await service.perform(operation, params, fault._entries)
    except Refusal as refusal:
        return refusal_reply(refusal, service)
    return Reply(200, {"content-type": service.content_type}, json.dumps(result).encode())
