"""AWS's JSON protocol, and the wording of every protocol's errors. There is no I/O here."""

import functools
import re
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import msgspec

from ._errors import NO_QUEUE, THROTTLES, AwsError, Code, one_line
from ._services import Service
from ._signing import AccessKeys, Signer
from ._transport.common import Reply, Request

T = TypeVar("T")

# AWS's error codes, grouped by the advice that `_advice` gives for them.
EXPIRED = ("ExpiredToken", "ExpiredTokenException")
DENIED = ("AccessDenied", "AccessDeniedException", "AuthorizationError")
UNKNOWN_KEYS = ("InvalidAccessKeyId", "InvalidClientTokenId", "UnrecognizedClientException")
BAD_SIGNATURE = (
    "AuthFailure",
    "IncompleteSignature",
    "IncompleteSignatureException",
    "InvalidSignatureException",
    "RequestExpired",
    "RequestInTheFuture",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
)

# An error is retryable if it has one of these codes or HTTP statuses. Expired credentials are
# among them because the next attempt fetches new ones.
RETRYABLE_CODES = frozenset(
    {*THROTTLES, *EXPIRED, "OverLimit", "RequestTimeout", "RequestTimeoutException"}
)
RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

# How much of an error reply's body is parsed.
MAX_ERROR_BYTES = 64 * 2**10

# How many characters of the service's message are quoted in an error.
MAX_MESSAGE_LENGTH = 500

# A value shorter than this is not redacted, because it would match parts of ordinary words.
MIN_SECRET_LENGTH = 8

# What msgspec raises for input that is not JSON of the expected shape.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

# What an error code looks like. Other text in its place is ignored, since it could be anything.
_ERROR_CODE = re.compile(r"[\w.]{1,100}", re.ASCII)

# What a request id looks like. Most are UUIDs, and a few services use base64.
_REQUEST_ID = re.compile(r"[\w+/=-]{1,128}", re.ASCII)

# A parameter whose name ends like this identifies a resource, so an error may quote its value.
_IDENTIFIER_SUFFIXES = ("Name", "Names", "Url", "Arn", "Id", "Bucket")

# The end of a datetime as msgspec writes it. The closing quote must be unescaped, so a time
# inside a message body that is itself JSON does not match.
_END_OF_DATETIME = re.compile(rb':\d\d:\d\d[-+.:\dZ]{0,16}"')

# Returns the decoder for a reply type. It is cached so that a call does not have to build one.
decoder_for: Callable[[Any], msgspec.json.Decoder[Any]] = functools.lru_cache(256)(
    msgspec.json.Decoder
)

_encode = msgspec.json.Encoder().encode


class JsonCodec:
    """The `Codec` of a service that speaks JSON."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._signers: dict[str, Signer] = {}

    async def encode(self, operation: str, params: dict[str, object]) -> "JsonCall":
        for name in self.service.token_parameters.get(operation, ()):
            if params.get(name) is None:
                params = {**params, name: str(uuid.uuid4())}
        return JsonCall(self, operation, encode_params(params))

    def signer(self, operation: str, keys: AccessKeys, second: int) -> Signer:
        """Return the cached signer for *operation*, or a new one if the second or keys changed."""
        signer = self._signers.get(operation)
        if signer is None or signer.second != second or signer.keys is not keys:
            signer = Signer(self.service, operation, keys, second)
            self._signers[operation] = signer
        return signer


class JsonCall:
    """An `EncodedCall` to a service that speaks JSON."""

    __slots__ = ("_body", "_codec", "_operation")

    def __init__(self, codec: JsonCodec, operation: str, body: bytes) -> None:
        self._codec = codec
        self._operation = operation
        self._body = body

    def sign(self, keys: AccessKeys, second: int, max_reply_bytes: int | None) -> Request:
        headers = self._codec.signer(self._operation, keys, second).sign(self._body)
        endpoint = self._codec.service.endpoint
        return Request(
            "POST", endpoint.authority, endpoint.path, "", headers, self._body, max_reply_bytes
        )

    async def decode(self, reply: Reply, keys: AccessKeys, decoder: msgspec.json.Decoder[T]) -> T:
        if 200 <= reply.status < 300:
            return decode_reply(reply, decoder)
        raise parse_error(reply, self._codec.service, self._operation, keys, self._body)


def encode_params(params: dict[str, object]) -> bytes:
    """Return *params* as JSON, with bytes in base64 and datetimes in epoch seconds."""
    try:
        body = _encode(params)
        # msgspec writes a datetime as text, and has no hook to change that. A search of its
        # output costs far less than a walk through the parameters of every call.
        if _END_OF_DATETIME.search(body):
            body = _encode(_with_epochs(msgspec.to_builtins(params, builtin_types=[datetime])))
    except (TypeError, ValueError, RecursionError) as error:
        raise AwsError(
            f"the parameters can't be written as JSON: {error}", code=Code.BAD_PARAMETERS
        ) from None
    return body


def _with_epochs(value: object) -> object:
    """Return *value* with each datetime in epoch seconds. A naive datetime is taken as UTC."""
    match value:
        case datetime():
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        case dict():
            return {key: _with_epochs(item) for key, item in value.items()}
        case list() | tuple():
            return [_with_epochs(item) for item in value]
    return value


def decode_reply(reply: Reply, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(reply.body or b"{}")
    except DECODE_ERRORS:
        # msgspec's own text is left out, because it can quote the body.
        raise bad_reply(reply, "is not JSON of the expected shape") from None


def bad_reply(reply: Reply, problem: str) -> AwsError:
    """Return the error for a successful *reply* that can't be used."""
    return AwsError(
        f"the reply ({len(reply.body):,} bytes) {problem}; "
        "something other than the service may have answered",
        code=Code.BAD_REPLY,
        status=reply.status,
        retryable=True,
        request_id=request_id_of(reply),
    )


def parse_error(
    reply: Reply, service: Service, operation: str, keys: AccessKeys, request: bytes
) -> AwsError:
    """Return the error that *reply* stands for. *keys* and *request* are kept out of its text."""
    fields = _json_object(reply.body[:MAX_ERROR_BYTES])
    return service_error(
        reply,
        service,
        operation,
        code=fields.get("__type"),
        message=fields.get("message") or fields.get("Message"),
        keys=keys,
        params=_json_object(request),
    )


def service_error(
    reply: Reply,
    service: Service,
    operation: str,
    *,
    code: object,
    message: object,
    keys: AccessKeys,
    params: dict[str, object],
    request_id: object = None,
) -> AwsError:
    """Return the error for a *reply* whose body gave *code*, *message* and *request_id*.

    None of those three is trusted. *keys* and *params* are kept out of the error's text.
    """
    # A service that once spoke the Query protocol also sends its old code, as "Code;Sender".
    legacy = _error_code(reply.header(b"x-amzn-query-error").partition(";")[0])
    modern = _error_code(code) or _error_code(reply.header(b"x-amzn-errortype"))
    codes = {modern or legacy or str(reply.status), legacy}

    if not isinstance(message, str) or not codes.isdisjoint(BAD_SIGNATURE):
        # The text of a signature error is dropped, as it repeats the headers and so the token.
        message = ""
    if message:
        message = _redact(message, keys, params)
    text = "; ".join(part for part in (message, _advice(codes, service, operation)) if part)
    return AwsError(
        text or f"{service.endpoint.authority} gave no reason",
        code=modern or legacy or str(reply.status),
        legacy_code=legacy,
        status=reply.status,
        retryable=reply.status in RETRYABLE_STATUSES or not RETRYABLE_CODES.isdisjoint(codes),
        request_id=request_id_of(reply, request_id),
    )


def server_time(reply: Reply) -> float | None:
    """Return the `Date` of *reply* in epoch seconds, if it has a usable one."""
    try:
        date = parsedate_to_datetime(reply.header(b"date"))
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def request_id_of(reply: Reply, in_body: object = None) -> str | None:
    text = reply.header(b"x-amzn-requestid") or reply.header(b"x-amz-request-id") or in_body
    return text if isinstance(text, str) and _REQUEST_ID.fullmatch(text) else None


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except DECODE_ERRORS:
        return {}


def _error_code(text: object) -> str | None:
    """Return the code in *text*, which has the form "namespace#Code:detail" or a part of it."""
    if not isinstance(text, str):
        return None
    code = text.partition(":")[0].rpartition("#")[2]
    return code if _ERROR_CODE.fullmatch(code) else None


def _advice(codes: set[str | None], service: Service, operation: str) -> str:
    """Return what the user should do about an error with *codes*, or an empty string."""
    if (
        service.name == "s3"
        and operation in ("GetObject", "HeadObject")
        and codes & {"403", *DENIED}
    ):
        return (
            "allow s3:GetObject in the IAM policy of these credentials, and check that the object "
            "exists: without s3:ListBucket, S3 refuses a missing object in the same way"
        )
    advice = {
        DENIED: f"allow {service.iam_action(operation)} in the IAM policy of these credentials",
        EXPIRED: "the credentials have expired, so renew them or sign in again",
        UNKNOWN_KEYS: "check AWS_ACCESS_KEY_ID and AWS_SESSION_TOKEN, or AWS_PROFILE",
        BAD_SIGNATURE: "the signature was refused; check AWS_SECRET_ACCESS_KEY and the region",
        NO_QUEUE: f"check the queue's name, its account, and that its region is {service.region}",
    }
    for group, text in advice.items():
        if not codes.isdisjoint(group):
            return text
    return ""


def _redact(message: str, keys: AccessKeys, params: dict[str, object]) -> str:
    """Blank what the service's *message* repeats of the keys, or of the values that were sent."""
    secrets = {keys.secret_key, keys.token or "", *_sensitive_strings(params)}
    # The longest goes first. Blanking a value inside a longer one would leave the rest of that one.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            message = message.replace(secret, "***")
    return one_line(message[:MAX_MESSAGE_LENGTH]).rstrip(".")


def _sensitive_strings(value: object) -> Iterator[str]:
    """Yield the strings in *value*, except those that only name something, such as a queue."""
    match value:
        case str():
            yield value
        case bytes() | bytearray() if len(value) <= MAX_ERROR_BYTES:
            yield value.decode(errors="replace")
        case list() | tuple():
            for item in value:
                yield from _sensitive_strings(item)
        case dict():
            for field, item in value.items():
                if not str(field).endswith(_IDENTIFIER_SUFFIXES):
                    yield from _sensitive_strings(item)
