"""Caches access keys, so that a call rarely waits for a credential provider."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import trio

from ._shared_call import SharedThreadCall
from ._signing import AccessKeys

# A function that blocks, and then returns keys and the seconds for which they are sure to last.
# Its argument is the keys that AWS has rejected as expired, if there are any.
FetchKeys: TypeAlias = Callable[[AccessKeys | None], tuple[AccessKeys, float]]

# The least number of seconds between background fetches of temporary keys. Most fetches return
# the same keys, because botocore decides when to renew them.
REFRESH_INTERVAL = 10


class CredentialSource(Protocol):
    """Supplies the keys with which a `ServiceClient` signs."""

    def cached_keys(self) -> AccessKeys | None:
        """Return keys to sign with, if that needs no wait."""

    async def keys(self) -> AccessKeys:
        """Return keys to sign with. If they are cached, this is not a checkpoint."""

    def reject(self, keys: AccessKeys) -> None:
        """Record that AWS refused *keys* as expired."""


class FakeCredentials:
    """Fixed keys for use under an `EndpointOverride`, so that real ones are never sent there."""

    _KEYS = AccessKeys("local", "local")

    def cached_keys(self) -> AccessKeys:
        return self._KEYS

    async def keys(self) -> AccessKeys:
        return self._KEYS

    def reject(self, keys: AccessKeys) -> None:
        """Do nothing, since there are no other keys to use."""


@dataclass(frozen=True)
class _CachedKeys:
    keys: AccessKeys
    usable_until: float  # This is on Trio's clock, and infinite for permanent keys.


class CredentialCache:
    """Calls *fetch* in one thread at a time. Keys that are still good are used meanwhile."""

    def __init__(self, fetch: FetchKeys) -> None:
        self._fetch = fetch
        self._cached: _CachedKeys | None = None
        # Keys that AWS has rejected, until they are passed to the next fetch.
        self._rejected: AccessKeys | None = None
        # Invariant: no fetch other than this one is running. *fetch* is not thread-safe.
        self._latest_fetch: SharedThreadCall[tuple[AccessKeys, float]] | None = None
        self._fetch_began_at = -math.inf

    def cached_keys(self) -> AccessKeys | None:
        cached = self._cached
        if cached is None:
            return None
        if cached.usable_until < math.inf:
            now = trio.current_time()
            if now >= cached.usable_until:
                return None
            if now >= self._fetch_began_at + REFRESH_INTERVAL:
                # This call does not wait for the fetch. If it fails, the cached keys stay in use.
                self._start_or_join_fetch()
        return cached.keys

    async def keys(self) -> AccessKeys:
        if (keys := self.cached_keys()) is None:
            keys, _ = await self._start_or_join_fetch().wait()
        return keys

    def reject(self, keys: AccessKeys) -> None:
        # Many requests may be in flight with the same expired keys. A rejection that arrives
        # after those keys were replaced must not discard the new ones.
        if self._cached is not None and self._cached.keys == keys:
            self._cached = None
            self._rejected = keys

    def _start_or_join_fetch(self) -> SharedThreadCall[tuple[AccessKeys, float]]:
        if self._latest_fetch is None or self._latest_fetch.done:
            rejected = self._rejected
            self._rejected = None
            self._fetch_began_at = trio.current_time()
            self._latest_fetch = SharedThreadCall(
                lambda: self._fetch(rejected), on_success=self._store
            )
        return self._latest_fetch

    def _store(self, fetched: tuple[AccessKeys, float]) -> None:
        keys, lifetime = fetched
        # A fetch that began before a rejection may return the rejected keys. They are not cached,
        # so the next call starts a fetch that knows of the rejection.
        if keys != self._rejected:
            self._cached = _CachedKeys(keys, trio.current_time() + lifetime)
