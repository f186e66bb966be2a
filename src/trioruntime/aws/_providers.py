"""Keys from botocore's chain of credential providers. Everything here blocks."""

import math
import re

import botocore.credentials
import botocore.session
from botocore import exceptions
from botocore.credentials import Credentials, RefreshableCredentials

from ._errors import AwsError, Code, is_throttle
from ._signing import Keys

# botocore reads these sources once, or by the clock alone. After a rejection we read them again.
REREADABLE = frozenset({"env", "shared-credentials-file", "config-file", "custom-process"})

# Faults in the setup, whose text says what to do and quotes nothing that a provider returned.
EXPLAINED = (
    exceptions.InfiniteLoopConfigError,
    exceptions.InvalidConfigError,
    exceptions.LoginError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    exceptions.RefreshWithMFAUnsupportedError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
    FileNotFoundError,
    PermissionError,
)


class Providers:
    """The credentials of *session*, for one thread at a time."""

    def __init__(self, session: botocore.session.Session) -> None:
        self._session = session
        self._credentials: Credentials | None = None

    def fetch(self, rejected: Keys | None) -> tuple[Keys, float]:
        """Return keys, and a number of seconds that they are sure to last."""
        try:
            credentials = self._credentials or self._session.get_credentials()
            if credentials is None:
                raise exceptions.NoCredentialsError
            if rejected is not None:
                credentials = self._replace(credentials, rejected)
            self._credentials = credentials
            frozen = credentials.get_frozen_credentials()
        except Exception as error:  # A provider can be anyone's code.
            raise _explain(error) from None
        keys = Keys(frozen.access_key or "", frozen.secret_key or "", frozen.token)
        _check(keys)
        return keys, _lifetime(credentials)

    def _replace(self, credentials: Credentials, rejected: Keys) -> Credentials:
        if credentials.method in REREADABLE:
            chain = self._session.get_component("credential_provider")
            return chain.get_provider(credentials.method).load() or credentials
        botocore.credentials.invalidate_rejected_credentials(  # type: ignore[attr-defined]
            credentials, "ExpiredToken", None, rejected.access_key
        )
        return credentials


def _check(keys: Keys) -> None:
    """Refuse keys that would break a header, such as ones read from a file with their newline."""
    if not (
        re.fullmatch("[!-~]+", keys.access_key)
        and re.fullmatch("[!-~]*", keys.token or "")
        and keys.secret_key.isprintable()
    ):
        raise AwsError(
            "the credentials are empty or hold a stray character, such as a newline; check "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or the profile",
            code=Code.CREDENTIALS,
        )


def _lifetime(credentials: Credentials) -> float:
    if not isinstance(credentials, RefreshableCredentials):
        return math.inf
    # botocore keeps the expiry private, but will say whether it is near.
    return next((span for span in (900, 300, 60) if not credentials.refresh_needed(span + 30)), 1)


def _explain(error: Exception) -> AwsError:
    """Say why there are no keys, without quoting a provider's output: it may hold some."""
    if isinstance(error, exceptions.NoCredentialsError):
        return AwsError(
            "no credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or give the task, pod or instance an IAM role",
            code=Code.NO_CREDENTIALS,
        )
    retryable = True
    if isinstance(error, EXPLAINED):
        problem, retryable = str(error), False
    elif isinstance(error, exceptions.ClientError):
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        problem = f"{error.operation_name} gave {code}; check the role and its trust policy"
        retryable = status >= 500 or is_throttle(code) or code == "IDPCommunicationError"
    elif isinstance(error, exceptions.CredentialRetrievalError):
        problem = f"the {error.kwargs['provider']} provider failed"
    else:
        problem = f"their provider raised {type(error).__name__}"
    return AwsError(
        f"credentials could not be fetched: {problem}", code=Code.CREDENTIALS, retryable=retryable
    )
