"""The client: its settings, and a call's deadline and retries.

`_call`, `_region_for`, `_with_extra_time`, `_can_have_twin` and `_twin` are for the other packages
of this distribution.
"""

import copy
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self, TypeVar

import httpx
import msgspec
import trio

from .. import Backoff, ConfigError
from ..lowlevel import Validator, watched
from ._botocore_private import botocore_session_of
from ._deadline import Deadline, DeadlinePassed
from ._errors import THROTTLES, AwsError, Code, WrongRegion, with_call_prefix
from ._service_client import EncodedCall, ServiceClient, ServiceClients, closed_error
from ._services import Endpoint
from ._wire_format import decoder_for

T = TypeVar("T")

# How many seconds a call may take in all, with its retries.
DEFAULT_TIMEOUT = 20.0

# How often a call is tried, unless `with_options` or botocore's retry settings say otherwise.
DEFAULT_ATTEMPTS = 5

# The delays between attempts. They are longer when the service has asked us to slow down.
RETRY_BACKOFF = Backoff(0.1, limit=5, jitter=0.5)
THROTTLE_BACKOFF = Backoff(0.5, limit=10, jitter=0.5)

_validator = Validator("AwsClient")
_no_scope = nullcontext()


class AwsClient:
    """Calls AWS's services: SQS, SNS, S3, CloudWatch, Secrets Manager and the others.

    Making one does no I/O. The first call reads the usual AWS settings, in a thread. Close it
    with `async with` or `aclose`.

    Args:
        region: Overrides `AWS_REGION`, `AWS_DEFAULT_REGION` and the profile.
        endpoint_url: Overrides the endpoint of every service.
        session: A botocore or boto3 session to take settings and credentials from.
        transport: Carries the requests, in place of the client's own connections. It is left
            open, and it must handle TLS and proxies itself.
    """

    def __init__(
        self,
        *,
        region: str | None = None,
        endpoint_url: str | None = None,
        session: Any = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        session = botocore_session_of(session)
        _check_arguments(region, endpoint_url, session, transport)
        # The client and all of its views share this object. The other fields are per view.
        self._services = ServiceClients(region, endpoint_url, session, transport)
        self._region: str | None = None  # Only a view has a region other than the client's.
        self._timeout = DEFAULT_TIMEOUT
        self._attempts: int | None = None
        self._max_reply_bytes: int | None = None
        self._is_view = False
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed or self._services.closed

    def with_options(
        self,
        *,
        timeout: float | None = None,
        attempts: int | None = None,
        region: str | None = None,
        max_reply_bytes: int | None = None,
    ) -> Self:
        """Return a view on the same connections. It needs no closing, and closes only itself.

        Args:
            timeout: The seconds that a call may take in all, with its retries.
            attempts: How often a call may be tried, the first time included.
            region: The region to which calls go, and for which they are signed. The view uses
                the client's credentials. A configured endpoint still gets every call.
            max_reply_bytes: The largest body that a successful reply may have, 64 MiB by default.
                A larger one is refused as it arrives, with the code `"ReplyTooLarge"`.
        """
        view = copy.copy(self)
        view._become_view(timeout, attempts, region, max_reply_bytes)
        return view

    def _become_view(
        self,
        timeout: float | None,
        attempts: int | None,
        region: str | None,
        max_reply_bytes: int | None,
    ) -> None:
        self._is_view = True
        if region is not None:
            _check_region(region)
            self._region = region
        if timeout is not None:
            self._timeout = _validator.positive("timeout", timeout)
        if attempts is not None:
            self._attempts = _validator.whole("attempts", attempts, 1)
        if max_reply_bytes is not None:
            self._max_reply_bytes = _validator.whole("max_reply_bytes", max_reply_bytes, 0)

    def _with_extra_time(self, seconds: float) -> Self:
        """Return a view whose calls may take *seconds* longer than those of this client."""
        return self.with_options(timeout=self._timeout + seconds)

    @property
    def _given_region(self) -> str | None:
        """The region that the program gave this client, if any. No setting is read."""
        return self._region or self._services.given_region

    @property
    def _can_have_twin(self) -> bool:
        """Whether the client makes its own connections. A given transport is bound to one run."""
        return self._services.makes_connections

    def _twin(self, service: str) -> Self | None:
        """Return a client for another thread's run of Trio, or `None` if this one is closed.

        The twin calls *service* as this client does, over connections that the caller must close.
        *service* must speak JSON, and have been called already. Any thread may call this. It
        blocks, and raises `AwsError` if the proxy or the CA bundle can't be used any more.
        """
        services = self._services.twin((service, self._region))
        if services is None or self.closed:
            return None
        twin = copy.copy(self)
        twin._become_twin(services)
        return twin

    def _become_twin(self, services: ServiceClients) -> None:
        self._services = services
        self._is_view = False

    async def prepare(self, service: str) -> None:
        """Read the settings, load the model of *service* and fetch credentials.

        Nothing is sent to the service. A first call does all this anyway, so use this to find a
        bad setting at start-up. It has a call's deadline, and is not retried.

        Raises:
            AwsError: If a setting or the credentials can't be used, or the deadline passes.
            LifecycleError: If the client is closed.
        """
        await self._prepared(service)

    async def _region_for(self, service: str) -> str:
        """Return the region to which calls of *service* go. This raises as `prepare` does."""
        client = await self._prepared(service)
        return client.service.region

    async def _prepared(self, service: str) -> ServiceClient:
        await trio.lowlevel.checkpoint()
        if self.closed:
            raise closed_error()
        with trio.move_on_after(self._timeout):
            try:
                client = self._services.ready.get((service, self._region))
                if client is None:
                    client = await self._services.set_up(service, self._region)
                await client.credentials.keys()
            except AwsError as error:
                raise with_call_prefix(service, "setup", error) from None
            return client
        raise with_call_prefix(service, "setup", _timed_out(f"within {self._timeout:g} s", None))

    @watched
    async def call(self, service: str, operation: str, /, **params: object) -> dict[str, Any]:
        """Call *operation*, and return the reply.

        A service that speaks JSON gives plain JSON values. Any other gives the values that boto3
        does, except that a streamed field such as S3's `Body` is `bytes`.

        A call that fails or is cancelled may still have taken effect, and one that is retried
        may take effect twice.

        Raises:
            AwsError: For every kind of failure.
            LifecycleError: If the client is closed.
        """
        reply: dict[str, Any] = await self._call(dict, service, operation, params)
        return reply

    @watched
    async def call_as(
        self, reply_type: type[T], service: str, operation: str, /, **params: object
    ) -> T:
        """Like `call`, but decode the reply straight into *reply_type*, with msgspec."""
        return await self._call(reply_type, service, operation, params)

    async def aclose(self) -> None:
        """Close the connections at once, also under cancellation. Calls in flight fail."""
        self._closed = True
        if not self._is_view:
            self._services.close()

    async def __aenter__(self) -> Self:
        if self.closed:
            raise closed_error()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _call(
        self,
        reply_type: type[T],
        service: str,
        operation: str,
        params: dict[str, object],
        aborts: set[Callable[[], None]] | None = None,
    ) -> T:
        """Like `call_as`. Meanwhile, *aborts* holds a function that makes the call time out."""
        decoder: msgspec.json.Decoder[T] = decoder_for(reply_type)
        failure: AwsError | None = None
        attempt = 0
        buckets = self._services.bucket_regions
        region = (service == "s3" and buckets.get(params.get("Bucket"))) or self._region
        redirected = False
        call: EncodedCall | None = None
        max_attempts = 1  # This stays 1 if the service's setup fails, so setup is not retried.
        deadline = Deadline(trio.current_time() + self._timeout)
        if aborts is not None:
            aborts.add(deadline.abort)
        try:
            while not self.closed:
                attempt += 1
                try:
                    client = self._services.ready.get((service, region))
                    if client is None:
                        with deadline.enforced():
                            client = await self._services.set_up(service, region)
                    max_attempts = self._attempts or client.service.attempts or DEFAULT_ATTEMPTS
                    with _no_scope if client.keeps_deadlines else deadline.enforced():
                        # Retries send the same call, since the codec may have put a new
                        # idempotency token in it.
                        if call is None:
                            call = await client.codec.encode(operation, params)
                        return await client.attempt(
                            operation, call, decoder, self._max_reply_bytes, deadline
                        )
                except WrongRegion as error:
                    failure = error
                    # One redirect is followed, at once, and it does not count as an attempt.
                    if not redirected and buckets.remember(params.get("Bucket"), error.region):
                        redirected = True
                        region = error.region
                        call = None
                        attempt -= 1
                        continue
                except AwsError as error:
                    failure = error
                # Closing the client breaks the requests in flight. Their callers are told that
                # it was closed, and not that the connection failed.
                if self.closed:
                    break
                retry_at = trio.current_time() + _backoff(failure).delay(attempt)
                # If the next attempt would start too late, the real error says more than a timeout.
                out_of_time = retry_at >= deadline.at
                if not failure.retryable or attempt >= max_attempts or out_of_time:
                    raise with_call_prefix(service, operation, failure)
                with deadline.enforced():
                    await trio.sleep_until(retry_at)
        except DeadlinePassed:
            pass
        finally:
            if aborts is not None:
                aborts.remove(deadline.abort)
        if self.closed:
            raise closed_error()
        when = "in time" if deadline.was_aborted else f"within {self._timeout:g} s"
        raise with_call_prefix(service, operation, _timed_out(when, failure))


def _backoff(failure: AwsError) -> Backoff:
    throttled = failure.status == 429 or failure.matches(*THROTTLES)
    return THROTTLE_BACKOFF if throttled else RETRY_BACKOFF


def _timed_out(when: str, failure: AwsError | None) -> AwsError:
    earlier = "" if failure is None else f"; an earlier attempt gave {failure.code}: {failure}"
    return AwsError(
        f"no answer {when}{earlier}",
        code=Code.TIMEOUT,
        retryable=True,
        request_id=None if failure is None else failure.request_id,
    )


def _check_region(region: object) -> None:
    if not (isinstance(region, str) and re.fullmatch("[a-z0-9-]+", region)):
        _validator.refuse("region", "the name of a region, such as 'us-east-1'", region)


def _check_arguments(
    region: object, endpoint_url: str | None, session: object, transport: object
) -> None:
    if region is not None:
        _check_region(region)
    if endpoint_url is not None:
        try:
            Endpoint.parse(endpoint_url)
        except ValueError as error:
            raise ConfigError(f"AwsClient: {error}") from None
    if session is not None and not hasattr(session, "create_client"):
        _validator.refuse("session", "a botocore or boto3 Session", session)
    if transport is not None:
        _validator.instance("transport", transport, httpx.AsyncBaseTransport)
