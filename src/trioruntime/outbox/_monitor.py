"""What the relay reports: its log lines, its observations and its health."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import trio

from .. import Component, Outcome, Stage, Statistics, gauge
from ..lowlevel import RepeatedFault, describe_error, get_logger
from ._claims import Batch
from ._store import Survey

logger = get_logger("trioruntime")

# The relay is unhealthy once its transactions, or the sends of a row, have failed for this long.
MAX_FAILING = 30.0

# Another replica may know a destination that this one does not, and would have sent a row by now.
STRANDED_AFTER = 60.0


@dataclass(frozen=True, kw_only=True)
class OutboxStatistics(Statistics):
    """`active_jobs` counts the rows that this relay has claimed and not yet settled.

    The other figures are of the whole table, and as old as the last poll.

    Attributes:
        oldest_due_age: For how many seconds the oldest row has been waiting to be sent, or 0. A
            delay does not count, and nor do unknown destinations. A parked row counts only if it
            is in a FIFO group, which it holds back.
        parked: How many rows are parked. The count stops at 1,000.
    """

    oldest_due_age: float = gauge("seconds", description="The wait of the oldest row that is due")
    parked: int = gauge(description="Items that are set aside until someone acts")


class RelayFailing(Exception):
    """The reason for which an outbox is not healthy."""


class Monitor:
    """Is told what the relay does, and reports it in the name of *component*."""

    def __init__(self, component: Component) -> None:
        self._component = component
        self._faults = defaultdict[tuple[str, str], RepeatedFault](lambda: RepeatedFault(logger))
        self._survey = Survey(oldest_due=0, oldest_failing={}, parked=0)
        self._oldest_due_age = 0.0
        # When the transactions began to fail, and the latest error. It is `None` while they work.
        self._outage: tuple[float, str] | None = None

    def transaction_ended(self, seconds: float, error: Exception | None) -> None:
        outcome = Outcome.SUCCESS if error is None else Outcome.FAILURE
        self._component.observe(Stage.POLL, outcome, seconds=seconds)
        if error is None:
            self._outage = None
            return
        began = self._outage[0] if self._outage else trio.current_time()
        self._outage = began, describe_error(error)
        self._warn("table", "", f"cannot use its table, and will try again: {self._outage[1]}")

    def batch_ended(self, destination: str, batch: Batch, seconds: float) -> None:
        observe = self._component.observe
        if batch.sent:
            observe(Stage.FORWARD, Outcome.SUCCESS, seconds=seconds, count=len(batch.sent))
        if retries := batch.retries:
            observe(Stage.FORWARD, Outcome.FAILURE, seconds=seconds, count=len(retries))
            problem = f"cannot send to {destination}, and will try again: {retries[0].error}"
            self._warn("retry", destination, problem)
        if parked := batch.parked:
            observe(Stage.FAILURE, Outcome.FAILURE, count=len(parked))
            others = f" and {len(parked) - 1} more" if len(parked) > 1 else ""
            problem = (
                f"is parking row {parked[0].row_id}{others} for {destination}, which "
                f"`trioruntime outbox` can list, retry or discard: {parked[0].error}"
            )
            self._warn("park", destination, problem)
        if unsent := batch.unsent():
            observe(Stage.RELEASE, Outcome.SUCCESS, seconds=seconds, count=len(unsent))

    def surveyed(self, survey: Survey, oldest_head: float) -> None:
        self._survey = survey
        self._oldest_due_age = max(survey.oldest_due, oldest_head, *survey.oldest_failing.values())

    def found_stranded(self, ages: dict[str, float]) -> None:
        """Warn of each unknown destination in *ages* whose rows no other relay seems to send."""
        for destination, age in ages.items():
            if age >= STRANDED_AFTER:
                text = (
                    "%s has no publisher named %r, and a row for it has been due for %.0f s; "
                    "give an outbox a publisher with that name="
                )
                logger.warning(text, self._component.name, destination, age)

    def check(self) -> None:
        """Raise if something has been failing for `MAX_FAILING` seconds. A backlog is no fault."""
        if self._outage and (seconds := trio.current_time() - self._outage[0]) >= MAX_FAILING:
            raise RelayFailing(f"the relay has failed for {seconds:.0f} s: {self._outage[1]}")
        for destination, age in self._survey.oldest_failing.items():
            if age >= MAX_FAILING:
                raise RelayFailing(
                    f"sends to {destination} fail, and the oldest has been due for {age:.0f} s"
                )

    def describe_backlog(self) -> Iterator[str]:
        if self._oldest_due_age:
            yield f"at the last poll, the oldest row had been due for {self._oldest_due_age:.1f} s"

    def statistics(self, base: Statistics, claimed: int) -> OutboxStatistics:
        return OutboxStatistics(
            state=base.state,
            restarts=base.restarts,
            active_jobs=claimed,
            oldest_due_age=self._oldest_due_age,
            parked=self._survey.parked,
        )

    def _warn(self, kind: str, destination: str, problem: str) -> None:
        self._faults[kind, destination].warning("%s %s", self._component.name, problem)
