"""Gives a transaction its permit, and reports how the transaction ended."""

from collections.abc import Awaitable, Callable

import trio

from .. import Component, Outcome, Stage
from ..lowlevel import record_outage
from ._errors import CommitUnknown, DatabaseUnavailable
from ._health import HealthCheck
from ._permit import ConnectionPermit


class Admission:
    """Gives its block a permit, and reports the transaction to observers and the health check.

    The block must call `on_revoke` before its first checkpoint, or a close could miss it.
    """

    def __init__(
        self,
        database: Component,
        health_check: HealthCheck,
        acquire: Callable[[], Awaitable[ConnectionPermit]],
    ) -> None:
        self._database = database
        self._health_check = health_check
        self._acquire = acquire

    async def __aenter__(self) -> ConnectionPermit:
        self._began = trio.current_time()
        try:
            return await self._acquire()
        except BaseException as error:
            # A wait for a permit that timed out shows nothing about the server.
            self._report(error)
            raise

    async def __aexit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._health_check.record_success()
        elif isinstance(error, DatabaseUnavailable | CommitUnknown):
            self._health_check.record_failure()
        self._report(error)

    def _report(self, error: BaseException | None) -> None:
        if error is None:
            outcome = Outcome.SUCCESS
        elif isinstance(error, Exception | SystemExit):
            outcome = Outcome.FAILURE
            if isinstance(error, DatabaseUnavailable | CommitUnknown):
                record_outage(error, self._database)
        else:
            outcome = Outcome.CANCELLED
        seconds = trio.current_time() - self._began
        self._database.observe(Stage.TRANSACTION, outcome, seconds=seconds)
