"""The one error that a call raises, and the names of its causes."""

import enum

from .. import Outcome

# The error codes with which AWS's services ask the caller to slow down.
THROTTLES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "KMS.ThrottlingException",
        "KMSThrottling",
        "KmsThrottled",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "Throttled",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)

# The modern and the legacy code with which SQS says that a queue does not exist.
NO_QUEUE = ("QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue")


def is_throttle(code: str) -> bool:
    """Say whether *code*, modern or legacy, asks the caller to slow down."""
    return code in THROTTLES


class Code(enum.StrEnum):
    """The codes of failures that the client detects itself. AWS does not send these."""

    TIMEOUT = "Timeout"
    CONNECTION = "ConnectionError"
    TLS = "TlsError"
    BAD_REPLY = "BadReply"
    REPLY_TOO_LARGE = "ReplyTooLarge"
    NO_CREDENTIALS = "NoCredentials"
    CREDENTIALS = "CredentialsError"
    NO_REGION = "NoRegion"
    BAD_CONFIGURATION = "BadConfiguration"
    BAD_PARAMETERS = "BadParameters"
    UNSUPPORTED_SERVICE = "UnsupportedService"
    UNKNOWN_OPERATION = "UnknownOperation"


class AwsError(Exception):
    """A call failed. The text is one line, and holds no secret and no body.

    Attributes:
        code: The service's modern name for the error, or one of the client's own, such as
            `"Timeout"`. If a reply named no error, this is its HTTP status, such as `"502"`.
        legacy_code: The name that boto3 reports, for the services that have two.
        status: The HTTP status, or `None` if no reply could be read.
        retryable: Whether the same call may succeed later with nothing changed.
        request_id: The id that AWS gave the failed request, or `None` if no reply had one.
    """

    def __init__(
        self,
        message: str,
        *,
        code: str = "",
        legacy_code: str | None = None,
        status: int | None = None,
        retryable: bool = False,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = str(code)
        self.legacy_code = legacy_code
        self.status = status
        self.retryable = retryable
        self.request_id = request_id

    @property
    def outcome(self) -> Outcome:
        """The `Outcome` under which to observe a call that raised this error."""
        return Outcome.TIMEOUT if self.code == Code.TIMEOUT else Outcome.FAILURE

    def matches(self, *codes: str) -> bool:
        """Say whether this error goes by any of *codes*, under either of its names."""
        return self.code in codes or self.legacy_code in codes


class WrongRegion(AwsError):
    """S3 says that the bucket is in *region*. Callers of the client get a plain `AwsError`."""

    def __init__(self, error: AwsError, region: str) -> None:
        super().__init__(
            f"S3 says that the bucket is in {region}",
            code=error.code,
            status=error.status,
            request_id=error.request_id,
        )
        self.region = region


def reworded(error: AwsError, text: str, *, retryable: bool | None = None) -> AwsError:
    """Return an error that says *text*, with the codes, status and request id of *error*."""
    return AwsError(
        text,
        code=error.code,
        legacy_code=error.legacy_code,
        status=error.status,
        retryable=error.retryable if retryable is None else retryable,
        request_id=error.request_id,
    )


def with_call_prefix(service: str, operation: str, error: AwsError) -> AwsError:
    """Return a copy of *error* whose text begins with the call, and ends with the request id."""
    status = "" if error.status is None else f" (HTTP {error.status})"
    code = "an unnamed error" if error.code == str(error.status) else error.code
    text = one_line(f"{service} {operation} failed with {code}{status}: {error}")
    if error.request_id is not None:
        text += f" (request id {error.request_id})"
    return reworded(error, text)


def one_line(text: str) -> str:
    """Return *text* with each run of whitespace or unprintable characters replaced by a space."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(printable.split())
