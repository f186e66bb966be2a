"""Keeps usable keys at hand, so that a call rarely waits for a credential provider."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import trio

from ._errand import Errand
from ._signing import Keys

# Given the keys that AWS rejected, if any, this blocks and then returns keys and their lifetime.
Fetch: TypeAlias = Callable[[Keys | None], tuple[Keys, float]]

# How often a provider of temporary keys is asked. It is botocore that decides to renew them.
ASK_EVERY = 10


class Keyring(Protocol):
    async def keys(self) -> Keys:
        """Return keys to sign with. If they are at hand, this is not a checkpoint."""

    def reject(self, keys: Keys) -> None:
        """Take note that AWS called *keys* expired."""


class DummyKeyring:
    """The keys for a stand-in."""

    _KEYS = Keys("local", "local")

    async def keys(self) -> Keys:
        return self._KEYS

    def reject(self, keys: Keys) -> None:
        """There are no others to turn to."""


@dataclass(frozen=True)
class _Held:
    keys: Keys
    usable_until: float


class RenewingKeyring:
    """Calls *fetch* in one thread at a time. Keys that are still good are used meanwhile."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._held: _Held | None = None
        self._rejected: Keys | None = None
        self._errand: Errand[tuple[Keys, float]] | None = None
        self._asked_at = -math.inf

    async def keys(self) -> Keys:
        held, now = self._held, trio.current_time()
        if held is not None and now < held.usable_until:
            if now >= self._asked_at + ASK_EVERY and held.usable_until < math.inf:
                self._ask()
            return held.keys
        keys, _ = await self._ask().wait()
        return keys

    def reject(self, keys: Keys) -> None:
        if self._held is not None and self._held.keys == keys:  # Else it is replaced already.
            self._held, self._rejected = None, keys

    def _ask(self) -> Errand[tuple[Keys, float]]:
        if self._errand is None or self._errand.done:
            rejected, self._rejected = self._rejected, None
            self._asked_at = trio.current_time()
            self._errand = Errand(lambda: self._fetch(rejected), on_success=self._hold)
        return self._errand

    def _hold(self, fetched: tuple[Keys, float]) -> None:
        keys, lifetime = fetched
        if keys != self._rejected:  # A fetch that began before the rejection may bring them back.
            self._held = _Held(keys, trio.current_time() + lifetime)
