"""One attempt at a call to one service, and the setup of each service on first use."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

import httpx
import msgspec
import trio

from .. import LifecycleError
from ._credentials import CredentialCache, CredentialSource, FakeCredentials
from ._deadline import Deadline
from ._errors import AwsError, Code, reworded
from ._override import EndpointOverride, current_override
from ._services import LOCAL_SERVICES, Endpoint, Service
from ._shared_call import SharedThreadCall
from ._signing import AccessKeys
from ._transport.common import Reply, Request, Transport, tls_context
from ._transport.direct import direct_pool
from ._transport.pool import Pool
from ._transport.via_httpx import BorrowedTransport
from ._wire_format import BAD_SIGNATURE, EXPIRED, JsonCodec, server_time

if TYPE_CHECKING:
    from botocore.session import Session

    from ._environment import Environment

T = TypeVar("T")

# How many requests to one service may be in flight. A long poll holds its connection for up to
# 20 seconds, so polls are counted apart. Otherwise idle polls could hold up deletes and sends.
MAX_POLLS = 128
MAX_OTHER_CALLS = 128

# The smallest clock error, in seconds, that is taken as the cause of a refused signature.
# AWS accepts a clock that is up to five minutes off, so a much smaller error is not the cause.
MIN_CLOCK_SKEW = 240

# How many buckets' regions are remembered, and to how many regions S3 may redirect a client.
MAX_BUCKETS = 1024
MAX_BUCKET_REGIONS = 64

# The name of a service, and the region of a view or `None` for the client's own region.
ServiceKey: TypeAlias = tuple[str, str | None]


def closed_error() -> LifecycleError:
    return LifecycleError("This AwsClient is closed, and can't be opened again; make a new one")


class EncodedCall(Protocol):
    """An operation and its parameters, as the service's protocol writes them."""

    def sign(self, keys: AccessKeys, second: int, max_reply_bytes: int | None) -> Request:
        """Return the request, signed as of the epoch time *second*."""

    async def decode(self, reply: Reply, keys: AccessKeys, decoder: msgspec.json.Decoder[T]) -> T:
        """Return the result in *reply*, or raise its `AwsError` with *keys* kept out of it."""


class Codec(Protocol):
    """Speaks one service's protocol."""

    async def encode(self, operation: str, params: dict[str, object]) -> EncodedCall:
        """Raise `AwsError` if the call can't be written. This need not be a checkpoint."""


class ServiceClient:
    """Signs and sends requests to one service. It owns *transport*, and does not retry.

    Attributes:
        keeps_deadlines: Whether encoding never waits, and `attempt` ends each of its waits at the
            deadline. Otherwise the caller must enforce the deadline around both.
    """

    def __init__(
        self,
        service: Service,
        codec: Codec,
        transport: Transport,
        credentials: CredentialSource,
        clock_skew: float = 0,
    ) -> None:
        self.service = service
        self.credentials = credentials
        self.codec = codec
        self._transport = transport
        self._pool: Pool | None = None
        if isinstance(codec, JsonCodec) and isinstance(transport, Pool):
            self._pool = transport if transport.takes_deadlines else None
        self.keeps_deadlines = self._pool is not None
        self._polls = trio.Semaphore(MAX_POLLS)
        self._other_calls = trio.Semaphore(MAX_OTHER_CALLS)
        self._clock_skew = clock_skew  # The seconds to add to this machine's clock when signing.
        self._closed = False

    async def attempt(
        self,
        operation: str,
        call: EncodedCall,
        decoder: msgspec.json.Decoder[T],
        max_reply_bytes: int | None,
        deadline: Deadline,
    ) -> T:
        """Send *call* once, and return its result or raise `AwsError` or `DeadlinePassed`."""
        slots = self._polls if operation == "ReceiveMessage" else self._other_calls
        try:
            # Sending is a checkpoint already. `acquire` would add a pass through the scheduler.
            slots.acquire_nowait()
        except trio.WouldBlock:
            with deadline.enforced():
                await slots.acquire()
        try:
            if (keys := self.credentials.cached_keys()) is None:
                with deadline.enforced():
                    keys = await self.credentials.keys()
            # The client may have been closed while this task waited for a slot or for keys.
            if self._closed:
                raise closed_error()
            # Another request may correct the skew while this one is in flight. A refusal must be
            # judged by the skew that this request was signed with.
            signed_skew = self._clock_skew
            request = call.sign(keys, int(time.time() + signed_skew), max_reply_bytes)
            if self._pool is None:
                reply = await self._transport.send(request)
            else:
                reply = await self._pool.send(request, deadline)
        finally:
            slots.release()
        try:
            return await call.decode(reply, keys, decoder)
        except AwsError as error:
            # A reply to HEAD has no body, so any 403 may be a refused signature.
            unexplained = request.method == "HEAD" and reply.status == 403
            if error.matches(*EXPIRED):
                self.credentials.reject(keys)
            elif unexplained or error.matches(*BAD_SIGNATURE):
                raise self._correct_clock(reply, error, signed_skew) from None
            raise

    def twin(self, transport: Transport, credentials: CredentialSource) -> "ServiceClient":
        """Return a client of the same JSON service that shares no state with this one."""
        codec = JsonCodec(self.service)
        return ServiceClient(self.service, codec, transport, credentials, self._clock_skew)

    def close(self) -> None:
        self._closed = True
        self._transport.close()

    def _correct_clock(self, reply: Reply, error: AwsError, signed_skew: float) -> AwsError:
        """If the clock explains *error*, adopt the server's time and return an error to retry."""
        server_now = server_time(reply)
        if server_now is None:
            return error
        skew = server_now - time.time()
        if abs(skew - signed_skew) < MIN_CLOCK_SKEW:
            return error
        self._clock_skew = skew
        text = (
            f"this machine's clock is {abs(skew):,.0f} s {'behind' if skew > 0 else 'ahead of'} "
            "the server's; later requests allow for that skew"
        )
        return reworded(error, text, retryable=True)


class BucketRegions:
    """The regions to which S3 has redirected calls, by bucket."""

    def __init__(self) -> None:
        self._by_bucket: dict[str, str] = {}
        # Each region costs a `ServiceClient`, which lasts until the client is closed.
        self._regions: set[str] = set()

    def get(self, bucket: object) -> str | None:
        return self._by_bucket.get(bucket) if isinstance(bucket, str) else None

    def remember(self, bucket: object, region: str) -> bool:
        """Record where *bucket* is, and say whether calls may go there."""
        if not isinstance(bucket, str) or len(self._regions | {region}) > MAX_BUCKET_REGIONS:
            return False
        self._regions.add(region)
        self._by_bucket[bucket] = region
        if len(self._by_bucket) > MAX_BUCKETS:
            del self._by_bucket[next(iter(self._by_bucket))]
        return True


class ServiceClients:
    """Makes a `ServiceClient` for each service and region on first use, and owns them all.

    Attributes:
        ready: The clients that are set up. It is empty once `closed` is true.
        closed: Whether `close` has been called.
        bucket_regions: Where S3 has said that buckets are.
    """

    def __init__(
        self,
        region: str | None,
        endpoint_url: str | None,
        session: "Session | None",
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self.ready: dict[ServiceKey, ServiceClient] = {}
        self.closed = False
        self.bucket_regions = BucketRegions()
        self._region = region
        # This is `None` if only the environment or a profile could say.
        self.given_region: str | None = region or (
            None if session is None else session.instance_variables().get("region")
        )
        self._endpoint_url = endpoint_url
        self._session = session
        self._transport = transport
        self._override = current_override.get()
        self._used = False
        self._setups: dict[ServiceKey, SharedThreadCall[ServiceClient]] = {}
        # Each service is set up in its own thread. This lock lets one setup run at a time.
        self._setup_lock = threading.Lock()
        # All services share these two. The first setup makes them.
        self._account: tuple[Environment, CredentialCache] | None = None

    async def set_up(self, name: str, region: str | None) -> ServiceClient:
        """Return a client for the service *name*. A failed setup is tried again the next time."""
        # An override applies if it was installed when the client was made or first used. One
        # that is installed later is ignored, so all services of a client go to the same place.
        if not self._used:
            self._used = True
            self._override = self._override or current_override.get()
        key = (name, region)
        if self._override is not None:
            self._store(key, self._make_for_override(name, region, self._override))
            return self.ready[key]

        # Calls that arrive while the service is being set up all wait for the same thread.
        setup = self._setups.get(key)
        if setup is None or setup.done:
            make = partial(self._make_for_aws, name, region)
            setup = SharedThreadCall(make, on_success=partial(self._store, key))
            self._setups[key] = setup
        await setup.wait()
        if self.closed:
            raise closed_error()
        return self.ready[key]

    @property
    def makes_connections(self) -> bool:
        return self._transport is None and not (self._override and self._override.transport)

    def twin(self, key: ServiceKey) -> "ServiceClients | None":
        """Return a copy in which only *key* is ready, or `None` after `close`. This blocks."""
        # `close` clears both fields from another thread, after it has set `closed`.
        account, client = self._account, self.ready.get(key)
        if self.closed or client is None:
            return None
        endpoint = client.service.endpoint
        twin = ServiceClients(self._region, self._endpoint_url, self._session, None)
        if account is None:
            # Only a client under an override has no account.
            twin.ready[key] = client.twin(_stand_in_pool(endpoint), FakeCredentials())
        else:
            environment, _ = account
            credentials = CredentialCache(environment.providers.fetch)
            twin.ready[key] = client.twin(environment.transport(endpoint), credentials)
        return twin

    def close(self) -> None:
        self.closed = True
        # A shared environment lasts only while an open client uses it.
        self._account = None
        while self.ready:
            _, client = self.ready.popitem()
            client.close()

    def _store(self, key: ServiceKey, client: ServiceClient) -> None:
        # A setup may finish after `close`. Its client has no connection yet, so it is dropped.
        if self.closed:
            return
        # A view may name the client's own region. Both then use the same connections and limits.
        same = (other for other in self.ready.values() if other.service == client.service)
        self.ready[key] = next(same, client)

    def _make_for_aws(self, name: str, region: str | None) -> ServiceClient:
        """Make a client from the user's AWS settings. This blocks, so it runs in a thread."""
        # This imports botocore, which is too slow to do on the event loop or at start-up.
        from ._environment import Environment, default_environment

        with self._setup_lock:
            # `close` may clear the field at any time, so it is read only once.
            account = self._account
            if account is None:
                session = self._session
                environment = default_environment() if session is None else Environment(session)
                account = self._account = (
                    environment,
                    CredentialCache(environment.providers.fetch),
                )
            environment, credentials = account
            service, botocore_client = environment.service(
                name, region or self._region, self._endpoint_url
            )
            make_transport: Callable[[Endpoint], Transport] = environment.transport
            if self._transport is not None:
                make_transport = partial(BorrowedTransport, transport=self._transport)
            transport = make_transport(service.endpoint)
            if botocore_client is None:
                return ServiceClient(service, JsonCodec(service), transport, credentials)

            from ._botocore_codec import BotocoreCodec, thread_runner
            from ._transport.by_host import TransportsByHost

            run = thread_runner()
            hosts = TransportsByHost(
                service.endpoint, transport, lambda endpoint: run(make_transport, endpoint)
            )
            codec = BotocoreCodec(service, botocore_client, run)
            return ServiceClient(service, codec, hosts, credentials)

    def _make_for_override(
        self, name: str, region: str | None, override: EndpointOverride
    ) -> ServiceClient:
        if name not in LOCAL_SERVICES:
            raise AwsError(
                f"a stand-in for AWS is installed, and it serves only {', '.join(LOCAL_SERVICES)}",
                code=Code.UNSUPPORTED_SERVICE,
            )
        endpoint = Endpoint.parse(override.endpoint_url)
        service = Service(
            name=name,
            metadata=LOCAL_SERVICES[name],
            region=region or override.region,
            endpoint=endpoint,
        )
        transport: Transport
        if borrowed := self._transport or override.transport:
            transport = BorrowedTransport(endpoint, borrowed)
        else:
            transport = _stand_in_pool(endpoint)
        if service.metadata.protocol == "json":
            return ServiceClient(service, JsonCodec(service), transport, FakeCredentials())

        from ._botocore_codec import BotocoreCodec, run_inline
        from ._botocore_requests import stand_in_client

        # Buckets go in the path here, so one transport serves them all.
        client = stand_in_client(name, service.region, override.endpoint_url)
        codec = BotocoreCodec(service, client, run_inline)
        return ServiceClient(service, codec, transport, FakeCredentials())


def _stand_in_pool(endpoint: Endpoint) -> Transport:
    return direct_pool(endpoint, tls_context() if endpoint.tls else None)
