"""The health check of a database, and what it learns from the transactions."""

import copy
import math
from collections.abc import Awaitable, Callable

import trio

from ._errors import TransactionError
from ._permit import ConnectionPermit
from ._write_access import WriteAccess

# While every connection is in use, a success proves health for this many times `query_timeout`.
PROOF_LIFETIME = 5


class Probe:
    """One query for the health check. Several checks may wait for the same probe.

    Attributes:
        queued: Whether every connection was in use when it began.
        answered: Set if the query succeeds or fails in time.
        error: Why the query failed, if it did.
        finished: Whether its connection is back in the pool, which may be long after the timeout.
    """

    def __init__(self, *, queued: bool = False, finished: bool = False) -> None:
        self.queued = queued
        self.answered = trio.Event()
        self.error: Exception | None = None
        self.finished = finished

    def answer(self, error: Exception | None) -> None:
        self.error = error
        self.answered.set()

    def finish(self) -> None:
        self.finished = True


class HealthCheck:
    """Runs one probe at a time, or none while a busy pool's transactions are succeeding.

    Args:
        acquire: Waits for a permit, for as long as that takes.
        ping: Runs the query, and releases the permit once the connection is back in the pool.
    """

    def __init__(
        self,
        acquire: Callable[[], Awaitable[ConnectionPermit]],
        ping: Callable[[ConnectionPermit], Awaitable[None]],
        write_access: WriteAccess,
        query_timeout: float,
    ) -> None:
        self._acquire = acquire
        self._ping = ping
        self._write_access = write_access
        self._query_timeout = query_timeout
        self._probe = Probe(finished=True)
        self._proven_until = -math.inf

    def record_success(self) -> None:
        self._proven_until = trio.current_time() + PROOF_LIFETIME * self._query_timeout

    def record_failure(self) -> None:
        """Note a sign of an outage, after which the earlier successes prove nothing."""
        self._proven_until = -math.inf

    async def check(self, name: str, nursery: trio.Nursery | None, *, saturated: bool) -> None:
        """Raise unless the database is healthy. Without a *nursery*, no probe is begun."""
        # A probe that is stuck may itself be what fills the pool. That is not a busy pool.
        is_busy = saturated if self._probe.finished else self._probe.queued
        if is_busy and self._is_proven():
            return
        # A database that does not answer would otherwise cost one more connection at each check.
        if self._probe.finished and nursery:
            self._probe = Probe(queued=saturated)
            nursery.start_soon(self._run_probe, self._probe, name=f"{name} probe")
        probe = self._probe
        with trio.move_on_after(self._query_timeout):
            await probe.answered.wait()
        if probe.error:
            # Each check raises its own copy, because raising an error adds to its traceback.
            raise copy.copy(probe.error)
        if not (probe.answered.is_set() or (is_busy and self._is_proven())):
            raise TimeoutError(f"the health query took over {self._query_timeout:g} s")

    def _is_proven(self) -> bool:
        # Reads still succeed on a server that has turned read-only.
        return trio.current_time() < self._proven_until and not self._write_access.is_lost

    async def _run_probe(self, probe: Probe) -> None:
        # The probe keeps its place in the queue after the check has given up. Otherwise it might
        # never reach a connection of a busy pool, and never see that the server has recovered.
        permit = await self._acquire()
        with trio.move_on_after(self._query_timeout):
            try:
                await self._ping(permit)
            except TransactionError as error:
                probe.answer(error)
            else:
                probe.answer(None)
        if probe.answered.is_set() and probe.error is None:
            self.record_success()
        else:
            self.record_failure()
        # If the connection is already back there must be no checkpoint here. Otherwise a check
        # that directly follows this one could find the probe unfinished, and reuse its answer.
        if not permit.released.is_set():
            await permit.released.wait()
        probe.finish()
