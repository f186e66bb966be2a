"""The one error that a call raises, and the names of its causes."""

import enum

from .._core.observations import Outcome

THROTTLES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "KMS.ThrottlingException",
        "KmsThrottled",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)
NO_QUEUE = ("QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue")


def is_throttle(code: str) -> bool:
    """Say whether *code*, modern or legacy, asks the caller to slow down."""
    return code in THROTTLES


class Code(enum.StrEnum):
    """The codes of failures that are found on this side, and not reported by AWS."""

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
    """

    def __init__(
        self,
        message: str,
        *,
        code: str = "",
        legacy_code: str | None = None,
        status: int | None = None,
        retryable: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = str(code)
        self.legacy_code = legacy_code
        self.status = status
        self.retryable = retryable

    def matches(self, *codes: str) -> bool:
        """Say whether this error goes by any of *codes*, under either of its names."""
        return self.code in codes or self.legacy_code in codes


def outcome_of(error: AwsError) -> Outcome:
    return Outcome.TIMEOUT if error.code == Code.TIMEOUT else Outcome.FAILURE


def reworded(error: AwsError, text: str, *, retryable: bool) -> AwsError:
    """Return an error that says *text*, with the codes and the status of *error*."""
    return AwsError(
        text,
        code=error.code,
        legacy_code=error.legacy_code,
        status=error.status,
        retryable=retryable,
    )


def naming_call(service: str, operation: str, error: AwsError) -> AwsError:
    """Return a copy of *error* whose text begins with the call and the code."""
    status = "" if error.status is None else f" (HTTP {error.status})"
    code = "an unnamed error" if error.code == str(error.status) else error.code
    text = one_line(f"{service} {operation} failed with {code}{status}: {error}")
    return reworded(error, text, retryable=error.retryable)


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
