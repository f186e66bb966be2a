"""The state of the limits that hold in this process, which the consumers of a run of Trio share."""

import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import trio

from ..._messaging.ledger import Key, KeyState, Ledger, Quota

# A rate's slot may be taken this many seconds ahead. A timer is too coarse for each slot of a high
# rate, and one that fires late would lower any rate.
HORIZON = 0.02

# Expired keys are forgotten whenever the number of keys has doubled, from this number on.
MIN_PURGE_SIZE = 100


class Keys:
    def __init__(self) -> None:
        self.states: dict[Key, KeyState] = {}
        self.listeners: list[Callable[[Key], None]] = []
        self._expiries: dict[Key, float] = {}
        self._purge_size = MIN_PURGE_SIZE

    def note_expiries(self, expiries: Iterable[tuple[Key, float]], now: float) -> None:
        self._expiries.update(expiries)
        if len(self._expiries) >= self._purge_size:
            for key in [key for key, time in self._expiries.items() if time <= now]:
                del self._expiries[key], self.states[key]
            self._purge_size = max(MIN_PURGE_SIZE, 2 * len(self._expiries))


_keys: trio.lowlevel.RunVar[Keys] = trio.lowlevel.RunVar("limits")


class LocalLimits:
    """One consumer's use of the limits that have these *quotas*."""

    def __init__(self, quotas: Mapping[str, Quota]) -> None:
        self._quotas = quotas
        self._holder = uuid.uuid4().hex
        self._keys = _keys.get(Keys())
        _keys.set(self._keys)

    def __contains__(self, key: Key) -> bool:
        return key.name in self._quotas

    @contextmanager
    def listening(self, on_free: Callable[[Key], None]) -> Iterator[None]:
        """Within the block, call *on_free* when any consumer gives a key back."""
        self._keys.listeners.append(on_free)
        try:
            yield
        finally:
            self._keys.listeners.remove(on_free)

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        now, states = trio.current_time(), self._keys.states
        ledger = Ledger(
            self._quotas, states, holder=self._holder, now=now, life=math.inf, horizon=HORIZON
        )
        yield ledger
        self._keys.note_expiries(ledger.expiries(), now)

    def spent_until(self, keys: Iterable[Key]) -> dict[Key, float]:
        """Return what `undo` needs to know of slots that have just been taken."""
        with self.ledger() as ledger:
            return {key: ledger.spent_until(key) for key in keys if key in self}

    def undo(self, keys: Iterable[Key], spent_until: Mapping[Key, float] | None = None) -> None:
        """Give back a permit or an unused slot for each of *keys* that is one of these limits."""
        for key, count in Counter(filter(self.__contains__, keys)).items():
            with self.ledger() as ledger:
                ledger.undo(key, count, spent_until[key] if spent_until else math.inf)
            for on_free in self._keys.listeners:
                on_free(key)
