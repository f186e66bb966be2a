"""The client: its settings, and a call's deadline and retries."""

import copy
import re
from typing import Any, Self, TypeVar

import httpx
import msgspec
import trio

from .._core.errors import ConfigError
from .._core.settings import Settings
from .._core.supervision import Backoff
from ._errors import THROTTLES, AwsError, Code, naming_call
from ._json import decode_reply, decoder_for, encode_params
from ._link import closed_error
from ._links import Links
from ._services import Endpoint

T = TypeVar("T")

DEFAULT_TIMEOUT = 20.0
DEFAULT_ATTEMPTS = 5

AFTER_FAULT = Backoff(0.1, limit=5, jitter=0.5)
AFTER_THROTTLE = Backoff(0.5, limit=10, jitter=0.5)

_settings = Settings("AwsClient")


class AwsClient:
    """Calls any AWS service that speaks JSON: SQS, CloudWatch, Logs, Secrets Manager, SSM...

    Making one does no I/O. The first call reads the usual AWS settings, in a thread. Close it
    with `async with` or `aclose`.

    Args:
        region: Overrides `AWS_REGION`, `AWS_DEFAULT_REGION` and the profile.
        endpoint_url: Overrides the endpoint of every service.
        session: A botocore or boto3 session to take settings and credentials from.
        transport: Carries the requests, in place of the client's own connections. It is left
            open, and TLS and proxies are then its business.
    """

    def __init__(
        self,
        *,
        region: str | None = None,
        endpoint_url: str | None = None,
        session: Any = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        session = getattr(session, "_session", session)  # boto3's wraps botocore's.
        _check(region, endpoint_url, session, transport)
        self._links = Links(region, endpoint_url, session, transport)
        self._timeout = DEFAULT_TIMEOUT
        self._attempts: int | None = None
        self._is_view = False
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed or self._links.closed

    def with_options(self, *, timeout: float | None = None, attempts: int | None = None) -> Self:
        """Return a view on the same connections. It needs no closing, and closes only itself.

        Args:
            timeout: The seconds that a call may take in all, with its retries.
            attempts: How often a call may be tried, the first time included.
        """
        view = copy.copy(self)
        view._is_view = True
        if timeout is not None:
            view._timeout = _settings.positive("timeout", timeout)
        if attempts is not None:
            view._attempts = _settings.whole("attempts", attempts, 1)
        return view

    async def call(self, service: str, operation: str, /, **params: object) -> dict[str, Any]:
        """Call *operation*, and return the reply as plain JSON values.

        A call that fails or is cancelled may still have taken effect, and one that is retried
        may take effect twice.

        Raises:
            AwsError: For every kind of failure.
            LifecycleError: If the client is closed.
        """
        reply: dict[str, Any] = await self._call(decoder_for(dict), service, operation, params)
        return reply

    async def call_as(
        self, reply_type: type[T], service: str, operation: str, /, **params: object
    ) -> T:
        """Like `call`, but decode the reply straight into *reply_type*, with msgspec."""
        decoder: msgspec.json.Decoder[T] = decoder_for(reply_type)
        return await self._call(decoder, service, operation, params)

    async def aclose(self) -> None:
        """Close the connections at once, also under cancellation. Calls on the wire fail."""
        self._closed = True
        if not self._is_view:
            self._links.close()

    async def __aenter__(self) -> Self:
        if self.closed:
            raise closed_error()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _call(
        self,
        decoder: msgspec.json.Decoder[T],
        service: str,
        operation: str,
        params: dict[str, object],
    ) -> T:
        failure: AwsError | None = None
        attempt, attempts = 0, 1
        with trio.move_on_after(self._timeout) as deadline:
            while not self.closed:
                attempt += 1
                try:
                    link = self._links.ready.get(service) or await self._links.set_up(service)
                    attempts = self._attempts or link.service.attempts or DEFAULT_ATTEMPTS
                    reply = await link.attempt(operation, encode_params(params))
                    return decode_reply(reply, decoder)
                except AwsError as error:
                    failure = error
                if self.closed:
                    break
                retry_at = trio.current_time() + _backoff(failure).delay(attempt)
                if not failure.retryable or attempt >= attempts or retry_at >= deadline.deadline:
                    raise naming_call(service, operation, failure)
                await trio.sleep_until(retry_at)
        if self.closed:
            raise closed_error()
        raise naming_call(service, operation, _timed_out(self._timeout, failure))


def _backoff(failure: AwsError) -> Backoff:
    throttled = failure.status == 429 or failure.matches(*THROTTLES)
    return AFTER_THROTTLE if throttled else AFTER_FAULT


def _timed_out(seconds: float, failure: AwsError | None) -> AwsError:
    earlier = "" if failure is None else f"; an earlier attempt gave {failure.code}: {failure}"
    return AwsError(f"no answer within {seconds:g} s{earlier}", code=Code.TIMEOUT, retryable=True)


def _check(region: object, endpoint_url: str | None, session: object, transport: object) -> None:
    if region is not None and not (isinstance(region, str) and re.fullmatch("[a-z0-9-]+", region)):
        _settings.refuse("region", "the name of a region, such as 'us-east-1'", region)
    if endpoint_url is not None:
        try:
            Endpoint.parse(endpoint_url)
        except ValueError as error:
            raise ConfigError(f"AwsClient: {error}") from None
    if session is not None and not hasattr(session, "create_client"):
        _settings.refuse("session", "a botocore or boto3 Session", session)
    if transport is not None:
        _settings.instance("transport", transport, httpx.AsyncBaseTransport)
