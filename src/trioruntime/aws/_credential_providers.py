"""Fetches access keys from botocore's chain of credential providers.

Everything here blocks, importing this module included, so only threads use it. That is why it is
apart from `_credentials`, which runs on the event loop.
"""

import math
import re
import threading

import botocore.session
from botocore import exceptions
from botocore.credentials import Credentials, RefreshableCredentials

from ._botocore_private import invalidate_credentials
from ._errors import AwsError, Code, is_throttle
from ._signing import AccessKeys

# botocore reads these sources only once, or again only when their stated expiry is near. When AWS
# rejects keys that came from one of them, we load the source again ourselves.
RELOADABLE_SOURCES = frozenset({"env", "shared-credentials-file", "config-file", "custom-process"})

# These errors are not retried. Their text is safe to quote: it says what to correct, and holds
# nothing that a provider returned.
CONFIGURATION_ERRORS = (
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


# The lifetimes, in seconds and longest first, that `_lifetime` tries for temporary keys.
LIFETIMES = (900, 300, 60)

# The lifetime given to keys that are about to expire, so that they are soon fetched again.
MIN_LIFETIME = 1

# How many seconds keys must outlast their lifetime, to allow for a request that is under way.
EXPIRY_MARGIN = 30


class CredentialProviders:
    """The credentials of *session*. Several clients may share them, so fetches take turns."""

    def __init__(self, session: botocore.session.Session) -> None:
        self._session = session
        self._credentials: Credentials | None = None
        self._lock = threading.Lock()

    def fetch(self, rejected: AccessKeys | None) -> tuple[AccessKeys, float]:
        """Return keys, and a number of seconds that they are sure to last."""
        with self._lock:
            return self._fetch(rejected)

    def _fetch(self, rejected: AccessKeys | None) -> tuple[AccessKeys, float]:
        try:
            credentials = self._credentials or self._session.get_credentials()
            if credentials is None:
                raise exceptions.NoCredentialsError
            if rejected is not None:
                credentials = self._replace(credentials, rejected)
            self._credentials = credentials
            frozen = credentials.get_frozen_credentials()
        except Exception as error:  # A provider may be the user's code, and raise anything.
            raise _explain(error) from None
        keys = AccessKeys(frozen.access_key or "", frozen.secret_key or "", frozen.token)
        _check_keys(keys)
        return keys, _lifetime(credentials)

    def _replace(self, credentials: Credentials, rejected: AccessKeys) -> Credentials:
        """Return credentials that will give other keys than *rejected*, if the source has any."""
        if credentials.method in RELOADABLE_SOURCES:
            chain = self._session.get_component("credential_provider")
            return chain.get_provider(credentials.method).load() or credentials
        invalidate_credentials(credentials, rejected.access_key)
        return credentials


def _check_keys(keys: AccessKeys) -> None:
    """Refuse keys that would break a header, such as ones read from a file with their newline."""
    # "[!-~]" is any printable ASCII character other than the space.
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
    # botocore keeps the expiry time private, but says whether it is within a given time from now.
    for lifetime in LIFETIMES:
        if not credentials.refresh_needed(lifetime + EXPIRY_MARGIN):
            return lifetime
    return MIN_LIFETIME


def _explain(error: Exception) -> AwsError:
    """Say why there are no keys. A provider's output is never quoted, as it may hold secrets."""
    if isinstance(error, exceptions.NoCredentialsError):
        return AwsError(
            "no credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or give the task, pod or instance an IAM role",
            code=Code.NO_CREDENTIALS,
        )
    retryable = True
    if isinstance(error, CONFIGURATION_ERRORS):
        problem = str(error)
        retryable = False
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
