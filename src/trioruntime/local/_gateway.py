"""Routes each request to its service, whether it was made in process or over a socket."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import httpx
import trio

from ..aws._override import OPERATOR_PATH
from ._access import AccessControl
from ._batch import INJECTED_ERRORS
from ._faults import NO_FAULT, Fault, Injection
from ._http import Codec, Decoded, HttpReply, HttpRequest
from ._json_codec import JsonCodec
from ._service import ErrorReply, Json, Permission

# How many of the latest requests `LocalAws.calls` keeps.
MAX_RECORDED_CALLS = 10_000

# The field of a form that tells the services of the query protocol apart.
API_VERSION = re.compile(rb"(?:^|&)Version=([0-9-]{10})")

# This writes the errors that come before a request's service is known.
DEFAULT_CODEC = JsonCodec("application/json")

# No client retries this error, so a caller that is cut off gives up at once.
CUT_OFF = ErrorReply("CutOff", "The caller has been killed.")


class Service(Protocol):
    """One AWS service. To add one, implement this and list it in `LocalAws.__init__`."""

    @property
    def codec(self) -> Codec: ...

    @property
    def operations(self) -> Collection[str]: ...

    def permissions(self, operation: str, params: Json) -> Iterable[Permission]:
        """Yield what IAM must allow for this call. *params* have not been checked yet."""

    async def perform(self, operation: str, params: Json) -> Json:
        """Return the reply, or raise `ErrorReply`."""


class Interceptor(Protocol):
    """Follows every call, in the task that makes it. `trioruntime.testing` has one."""

    async def choose_fault(self, operation: str, params: Json) -> Fault | None:
        """Return the fault for a call that is on its way. An injected fault comes first."""

    def is_cut_off(self) -> bool:
        """Say whether the caller's calls are refused, without being performed or recorded."""

    def performed(self, operation: str, params: Json, result: Json) -> None: ...


@dataclass(frozen=True)
class Call:
    """A request that arrived, *at* this time on Trio's clock."""

    operation: str
    params: dict[str, Any]
    at: float


class ConnectionDropped(Exception):
    """Tells the transport or the server to fail the connection instead of replying."""


class Gateway:
    """Hands each request to the service whose key in *services* is the request's `_route`."""

    def __init__(self, services: Mapping[str, Service], access: AccessControl) -> None:
        self.services = services
        self.access = access
        self.calls: deque[Call] = deque(maxlen=MAX_RECORDED_CALLS)
        # The injections that are not used up yet, earliest first.
        self.injections: list[Injection] = []
        self.latency = 0.0
        self._interceptor: Interceptor | None = None

    @contextmanager
    def intercepted(self, interceptor: Interceptor) -> Iterator[None]:
        previous, self._interceptor = self._interceptor, interceptor
        try:
            yield
        finally:
            self._interceptor = previous

    def set_latency(self, seconds: float) -> None:
        self.latency = seconds

    async def answer(self, request: HttpRequest) -> HttpReply:
        """Return the reply to a request, or raise `ConnectionDropped`."""
        reply = await self._answer(request)
        if request.method != "HEAD":
            return reply
        headers = reply.headers | {"content-length": str(len(reply.body))}
        return HttpReply(reply.status, headers, b"")

    async def _answer(self, request: HttpRequest) -> HttpReply:
        is_operator = f"{request.path}/".startswith(f"{OPERATOR_PATH}/")
        if is_operator:
            request = replace(request, path=request.path.removeprefix(OPERATOR_PATH))
        route = _route(request)
        service = self.services.get(route)
        if service is None:
            return DEFAULT_CODEC.encode_error(_unknown("service", route))
        try:
            decoded = service.codec.decode(request)
            if decoded.operation not in service.operations:
                raise _unknown("operation", decoded.operation)
        except ErrorReply as error:
            return service.codec.encode_error(error)

        interceptor, chosen = self._interceptor, None
        if interceptor:
            chosen = await interceptor.choose_fault(decoded.operation, decoded.params)
            if interceptor.is_cut_off():
                return service.codec.encode_error(CUT_OFF)
        self.calls.append(Call(decoded.operation, decoded.params, trio.current_time()))
        fault = self._take_fault(decoded) or chosen or NO_FAULT
        # Half of the latency passes before the operation and half after it, so a client can be
        # cancelled when the operation has been performed but the reply has not arrived.
        one_way_latency = self.latency / 2
        if one_way_latency or fault._delay:
            await trio.sleep(one_way_latency + fault._delay)
        if fault._refuses_connection:
            raise ConnectionDropped("LocalAws refused the connection")
        if interceptor and interceptor.is_cut_off():
            return service.codec.encode_error(CUT_OFF)
        access = None if is_operator else self.access
        reply = await _perform(service, decoded, fault, access, interceptor)
        if one_way_latency:
            await trio.sleep(one_way_latency)
        if fault._loses_reply:
            raise ConnectionDropped("LocalAws dropped the connection")
        return reply

    def _take_fault(self, call: Decoded) -> Fault | None:
        """Return the fault of the earliest injection that applies, and count this call for it."""
        for injection in self.injections:
            if injection.applies_to(call.operation) and injection.covers(call.params):
                if injection.use_once():
                    self.injections.remove(injection)
                return injection.fault
        return None


class Transport(httpx.AsyncBaseTransport):
    """An httpx transport that calls the gateway in the caller's own task, with no socket."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await trio.lowlevel.checkpoint()
        # A client sets the "target" extension to keep httpx from removing `..` from a path.
        target = request.extensions.get("target", request.url.raw_path)
        path, _, query = target.decode("latin-1").partition("?")
        body = await request.aread()
        try:
            reply = await self._gateway.answer(
                HttpRequest(request.method, path, query, dict(request.headers), body)
            )
        except ConnectionDropped as dropped:
            raise httpx.NetworkError(str(dropped), request=request) from None
        headers = {"content-length": str(len(reply.body))} | reply.headers
        # With `content=`, httpx would at once decompress an object that has a Content-Encoding.
        return httpx.Response(reply.status, headers=headers, stream=httpx.ByteStream(reply.body))


def _route(request: HttpRequest) -> str:
    """Return what identifies the service of *request*, which depends on its protocol."""
    if target := request.headers.get("x-amz-target"):
        return target.partition(".")[0]
    if request.method == "POST" and (version := API_VERSION.search(request.body)):
        return f"query API {version[1].decode()}"
    return request.signed_for("service") or "s3"


def _unknown(kind: str, name: str) -> ErrorReply:
    text = f"LocalAws does not serve the {kind} {name[:100]!r}."
    return ErrorReply("UnknownOperationException", text)


async def _perform(
    service: Service,
    decoded: Decoded,
    fault: Fault,
    access: AccessControl | None,
    interceptor: Interceptor | None,
) -> HttpReply:
    codec = service.codec
    if fault._reply:
        status, body = fault._reply
        return HttpReply(status, {}, body)
    if fault._throttles:
        return codec.encode_error(codec.throttling)
    if fault._error:
        return codec.encode_error(fault._error)
    params = decoded.params | decoded.unrecorded
    if decoded.operation.endswith("Batch"):
        params[INJECTED_ERRORS] = fault._entry_errors
    try:
        if access is not None:
            access.require(service.permissions(decoded.operation, params))
        result = await service.perform(decoded.operation, params)
    except ErrorReply as error:
        return codec.encode_error(error)
    if interceptor:
        interceptor.performed(decoded.operation, decoded.params, result)
    return codec.encode(decoded.operation, result)
