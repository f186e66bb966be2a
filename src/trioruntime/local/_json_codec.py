"""AWS's JSON protocol, which SQS and CloudWatch speak."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress

from ._http import MAX_REQUEST_BYTES, Decoded, HttpReply, HttpRequest, check_size, new_request_id
from ._service import ErrorReply, Json

# The first bytes of gzip data, and the `wbits` that makes zlib read that format.
GZIP_MAGIC = b"\x1f\x8b"
GZIP_WBITS = 31


class JsonCodec:
    """Implements `Codec`.

    If the service once spoke the query protocol, *legacy_code* returns an error's name there.
    """

    throttling = ErrorReply("RequestThrottled", "Rate exceeded.", status=403)

    def __init__(self, content_type: str, legacy_code: Callable[[str], str] | None = None) -> None:
        self._content_type = content_type
        self._legacy_code = legacy_code

    def decode(self, request: HttpRequest) -> Decoded:
        operation = request.headers["x-amz-target"].partition(".")[2]
        return Decoded(operation, _decode(request.body))

    def encode(self, operation: str, result: Json) -> HttpReply:
        return HttpReply(200, self._headers(), json.dumps(result).encode())

    def encode_error(self, error: ErrorReply) -> HttpReply:
        headers = self._headers()
        if self._legacy_code:
            # botocore reports the code in this header in place of the one in the body.
            headers["x-amzn-query-error"] = f"{self._legacy_code(error.code)};{error.at_fault}"
        body = {"__type": error.code, "message": str(error)}
        return HttpReply(error.status, headers, json.dumps(body).encode())

    def _headers(self) -> dict[str, str]:
        return {"content-type": self._content_type, "x-amzn-requestid": new_request_id()}


def _decode(body: bytes) -> Json:
    # boto3 compresses a large PutMetricData request.
    if body.startswith(GZIP_MAGIC):
        # Damaged data stays as it is, and is refused below because it is not JSON. Decompression
        # stops one byte past the limit, which is enough to refuse the request.
        with suppress(zlib.error):
            body = zlib.decompressobj(wbits=GZIP_WBITS).decompress(body, MAX_REQUEST_BYTES + 1)
    check_size(body)
    try:
        # Unlike msgspec, `json` accepts a lone surrogate. The service can then refuse it with the
        # error that AWS gives for an invalid character.
        params = json.loads(body)
    except (ValueError, RecursionError):
        params = None
    if not isinstance(params, dict):
        raise ErrorReply("SerializationException", "The request's body must be a JSON object.")
    return params
