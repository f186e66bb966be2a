"""Reads a reply that refuses a call, and says what to do about it. There is no I/O here."""

import re
from collections.abc import Iterator
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from ._errors import NO_QUEUE, THROTTLES, AwsError, one_line
from ._http import Reply
from ._json import UNREADABLE
from ._services import Service
from ._signing import Keys

EXPIRED = ("ExpiredToken", "ExpiredTokenException")
DENIED = ("AccessDenied", "AccessDeniedException", "AuthorizationError")
UNKNOWN_KEYS = ("InvalidClientTokenId", "UnrecognizedClientException")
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
PASSING = frozenset(
    {*THROTTLES, *EXPIRED, "OverLimit", "RequestTimeout", "RequestTimeoutException"}
)
PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

MAX_ERROR_BYTES = 64 * 2**10
MAX_MESSAGE_LENGTH = 500
MIN_SECRET_LENGTH = 8  # Anything shorter turns up inside ordinary words.

_CODE = re.compile(r"[\w.]{1,100}", re.ASCII)
_NAMING_FIELDS = ("Name", "Names", "Url", "Arn", "Id")


def refusal(reply: Reply, service: Service, operation: str, keys: Keys, request: bytes) -> AwsError:
    """Return the error that *reply* stands for. *keys* and *request* are kept out of its text."""
    fields = _fields(reply.body[:MAX_ERROR_BYTES])
    legacy = _code(reply.header(b"x-amzn-query-error").partition(";")[0])
    modern = _code(fields.get("__type")) or _code(reply.header(b"x-amzn-errortype"))
    codes = {modern, legacy}

    message = fields.get("message") or fields.get("Message")
    if not isinstance(message, str) or not codes.isdisjoint(BAD_SIGNATURE):
        message = ""  # The text of a signature error repeats the request's headers.
    message = _redact(message, keys, request) if message else ""
    text = "; ".join(filter(None, [message, _advice(codes, service, operation)]))
    return AwsError(
        text or f"{service.endpoint.authority} gave no reason",
        code=modern or legacy or str(reply.status),
        legacy_code=legacy,
        status=reply.status,
        retryable=reply.status in PASSING_STATUSES or not PASSING.isdisjoint(codes),
    )


def server_time(reply: Reply) -> float | None:
    """Return the `Date` of *reply* in epoch seconds, if it has a usable one."""
    try:
        date = parsedate_to_datetime(reply.header(b"date"))
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _fields(body: bytes | bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except UNREADABLE:
        return {}


def _code(text: object) -> str | None:
    if not isinstance(text, str):
        return None
    code = text.partition(":")[0].rpartition("#")[2]
    return code if _CODE.fullmatch(code) else None


def _advice(codes: set[str | None], service: Service, operation: str) -> str:
    advice = {
        DENIED: f"allow {service.iam_action(operation)} in the IAM policy of these credentials",
        EXPIRED: "the credentials have expired, so renew them or sign in again",
        UNKNOWN_KEYS: "check AWS_ACCESS_KEY_ID and AWS_SESSION_TOKEN, or AWS_PROFILE",
        BAD_SIGNATURE: "the signature was refused; check AWS_SECRET_ACCESS_KEY and the region",
        NO_QUEUE: f"check the queue's name, its account, and that its region is {service.region}",
    }
    return next((text for kind, text in advice.items() if not codes.isdisjoint(kind)), "")


def _redact(message: str, keys: Keys, request: bytes) -> str:
    """Blank what the service's *message* repeats of the keys, or of the values that were sent."""
    secrets = {keys.secret_key, keys.token or "", *_contents(_fields(request))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            message = message.replace(secret, "***")
    return one_line(message[:MAX_MESSAGE_LENGTH]).rstrip(".")


def _contents(value: object) -> Iterator[str]:
    """Yield the strings in *value*, except those that only name something, such as a queue."""
    match value:
        case str():
            yield value
        case list():
            for item in value:
                yield from _contents(item)
        case dict():
            for field, item in value.items():
                if not field.endswith(_NAMING_FIELDS):
                    yield from _contents(item)
