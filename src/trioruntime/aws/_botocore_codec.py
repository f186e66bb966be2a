"""The query and REST protocols, which botocore writes and reads. There is no I/O here."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple, cast

import msgspec
import trio
from botocore.awsrequest import AWSResponse, HeadersDict
from botocore.client import BaseClient
from botocore.model import OperationModel
from botocore.parsers import ResponseParserError, create_parser

from . import _s3
from ._botocore_requests import SERIALIZER_ERRORS, UnsignedRequest, signed_headers, write_request
from ._errors import AwsError, Code, WrongRegion
from ._services import Service
from ._signing import AccessKeys
from ._transport.common import Reply, Request
from ._wire_format import MAX_ERROR_BYTES, bad_reply, service_error

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The most text that is encoded or parsed on Trio's thread, and the most bytes of a body that are
# hashed there. Either takes about a millisecond.
MAX_INLINE_TEXT = 32 * 2**10
MAX_INLINE_BODY = 512 * 2**10

# How many threads may encode or parse for one service. They don't use Trio's default limiter,
# because handlers that wait for these calls may hold all of its tokens.
MAX_THREADS = 4

# What botocore's parsers raise for a reply of the wrong shape. SyntaxError covers ElementTree's.
PARSER_ERRORS = (ResponseParserError, RuntimeError, SyntaxError, *SERIALIZER_ERRORS)


class Runner(Protocol):
    """Calls a function that is slow."""

    async def __call__(self, fn: Callable[[*Args], T], /, *args: *Args) -> T: ...


def thread_runner() -> Runner:
    limiter = trio.CapacityLimiter(MAX_THREADS)

    async def run(fn: Callable[[*Args], T], /, *args: *Args) -> T:
        # The functions only compute a value, so a cancelled call need not wait for one.
        return await trio.to_thread.run_sync(fn, *args, limiter=limiter, abandon_on_cancel=True)

    return run


async def run_inline(fn: Callable[[*Args], T], /, *args: *Args) -> T:  # noqa: ASYNC124
    return fn(*args)


class BotocoreCodec:
    """The `Codec` of a service that does not speak JSON.

    *client* must have been given to `capture_requests`. Work on large values goes to *run*.
    """

    def __init__(self, service: Service, client: BaseClient, run: Runner) -> None:
        self._service = service
        self._client = client
        self._run = run
        self._operations = frozenset(client.meta.service_model.operation_names)

    async def encode(self, operation: str, params: dict[str, object]) -> "BotocoreCall":
        model = self._operation_model(operation)
        if self._service.name == "s3":
            _s3.check_bucket(params.get("Bucket"))
        run = self._run if _is_large(model, params) else run_inline
        request = await run(write_request, self._client, operation, params)
        return BotocoreCall(self._service, self._client, self._run, model, params, request)

    def _operation_model(self, operation: str) -> OperationModel:
        if operation not in self._operations:
            raise AwsError(
                f"{self._service.name} has no operation named {operation!r}; "
                "spell it as the API reference does, such as 'GetObject'",
                code=Code.UNKNOWN_OPERATION,
            )
        model = self._client.meta.service_model.operation_model(operation)
        if model.has_event_stream_input or model.has_event_stream_output:
            raise AwsError(
                "this operation uses an event stream, and AwsClient reads only whole replies; "
                "use aiobotocore or boto3 for it",
                code=Code.UNKNOWN_OPERATION,
            )
        return model


@dataclasses.dataclass(frozen=True, repr=False)
class BotocoreCall:
    """An `EncodedCall` whose reply botocore parses."""

    service: Service
    client: BaseClient
    run: Runner
    model: OperationModel
    params: dict[str, object]
    request: UnsignedRequest

    def sign(self, keys: AccessKeys, second: int, max_reply_bytes: int | None) -> Request:
        request = self.request
        return Request(
            method=request.method,
            host=request.host,
            path=request.path,
            query=request.query,
            headers=signed_headers(request, self.service, keys, second),
            body=request.body,
            max_reply_bytes=max_reply_bytes,
        )

    async def decode(self, reply: Reply, keys: AccessKeys, decoder: msgspec.json.Decoder[T]) -> T:
        if not 200 <= reply.status < 300:
            raise self._error(reply, keys)
        limit = MAX_INLINE_BODY if self.model.has_streaming_output else MAX_INLINE_TEXT
        run = self.run if len(reply.body) > limit else run_inline
        result: T = await run(self._result, reply, keys, decoder.type)
        return result

    def _result(self, reply: Reply, keys: AccessKeys, reply_type: Any) -> Any:
        if self.service.name == "s3" and self.model.name == "GetObject":
            _s3.check_object(reply)
        try:
            status, parsed = self._parse(reply)
            if status >= 300:
                # S3 can report a failure in the body of a 200, which botocore treats as a 500.
                raise self._error(dataclasses.replace(reply, status=status), keys)
            parsed.pop("ResponseMetadata", None)
            return parsed if reply_type is dict else msgspec.convert(parsed, reply_type)
        except (msgspec.ValidationError, *PARSER_ERRORS):
            # The libraries' own text is left out, because it can quote the body.
            raise bad_reply(reply, "does not have the expected shape") from None

    def _parse(self, reply: Reply) -> tuple[int, dict[str, Any]]:
        """Return the status and fields of a successful *reply*, as a botocore client finds them."""
        response = self._response(reply, streamed=self.model.has_streaming_output)
        events = self.client.meta.events
        event = f"{self.model.service_model.service_id.hyphenize()}.{self.model.name}"
        extra_fields: dict[str, Any] = {}
        events.emit(
            f"before-parse.{event}",
            operation_model=self.model,
            response_dict=response,
            customized_response_dict=extra_fields,
        )
        if response["status_code"] >= 300:
            return response["status_code"], {}
        parsed = self._parse_response(response) | extra_fields
        # These handlers finish some replies. For example, they decode the keys in S3's listings.
        events.emit(
            f"after-call.{event}",
            http_response=AWSResponse("", reply.status, response["headers"], _RawBody(reply.body)),
            parsed=parsed,
            model=self.model,
            context=self.request.context,
        )
        if self.model.has_streaming_output:
            parsed[cast(Any, self.model.output_shape).serialization["payload"]] = reply.body
        return reply.status, parsed

    def _error(self, reply: Reply, keys: AccessKeys) -> AwsError:
        # botocore takes any status under 301 for a success, so it is given one that it can't.
        shortened = Reply(max(reply.status, 301), reply.headers, reply.body[:MAX_ERROR_BYTES])
        try:
            parsed = self._parse_response(self._response(shortened, streamed=False))
        except PARSER_ERRORS:
            parsed = {}
        fields = parsed.get("Error")
        # For a reply that names no error, botocore makes one up from the status and the body.
        if not isinstance(fields, dict) or str(fields.get("Code") or 0).isdigit():
            fields = {}
        error = service_error(
            reply,
            self.service,
            self.model.name,
            code=fields.get("Code"),
            message=fields.get("Message"),
            keys=keys,
            params=self.params,
            request_id=parsed.get("ResponseMetadata", {}).get("RequestId"),
        )
        # A bucket that does not exist yet has no region, so CreateBucket is never redirected.
        if self.service.name == "s3" and self.model.name != "CreateBucket":
            region = _s3.redirect_region(reply, error, fields.get("Region"))
            if region is not None and region != self.service.region:
                return WrongRegion(error, region)
        return error

    def _response(self, reply: Reply, *, streamed: bool) -> dict[str, Any]:
        """Return *reply* as botocore's parsers take it. A streamed body is left out."""
        body = b"" if streamed else reply.body
        # AWS sends no DOCTYPE, and the entities that one defines can expand without limit.
        if self.service.metadata.protocol != "rest-json" and b"<!DOCTYPE" in body:
            raise ResponseParserError
        headers = {name.decode("latin-1"): reply.header(name) for name in reply.headers}
        return {
            "status_code": reply.status,
            "headers": HeadersDict(headers),
            "body": body,
            "context": {"operation_name": self.model.name},
        }

    def _parse_response(self, response: dict[str, Any]) -> dict[str, Any]:
        parser = create_parser(self.service.metadata.protocol)
        return dict(parser.parse(response, cast(Any, self.model.output_shape)))


@dataclasses.dataclass(frozen=True)
class _RawBody:
    """A body that has been read, in the form in which `AWSResponse` expects an unread one."""

    body: bytes

    def stream(self) -> list[bytes]:
        return [self.body]


def _is_large(model: OperationModel, params: dict[str, object]) -> bool:
    """Say whether *params* would take too long to encode on Trio's thread.

    Raise `AwsError` if the body is a file, because a retry could not send it again.
    """
    values = dict(params)
    if model.has_streaming_input:
        name = cast(Any, model.input_shape).serialization["payload"]
        body = values.pop(name, b"")
        if not isinstance(body, bytes | bytearray | str):
            raise AwsError(
                f"{name} must be bytes, not {type(body).__name__}", code=Code.BAD_PARAMETERS
            )
        if len(body) > MAX_INLINE_BODY:
            return True
    # Each value counts for some bytes besides its own, so this loop ends early for any input.
    size = 0
    pending = list(values.values())
    while pending and size <= MAX_INLINE_TEXT:
        size += 100
        match value := pending.pop():
            case str() | bytes() | bytearray():
                size += len(value)
            case dict():
                pending.extend(value.values())
            case list() | tuple():
                pending.extend(value)
    return size > MAX_INLINE_TEXT
