"""Works out how a call of the handler ended for each of its messages, and reports that."""

import math

import trio

from ... import Outcome, Stage
from ..._core.completion import was_cut_short
from ..._core.trio_threads import is_cancelled
from ...lowlevel import get_logger
from .context import ConsumerContext
from .failures import FailurePolicy
from .fifo_batch import split_if_out_of_order
from .lease import Lease
from .lease_states import HandlerState
from .verdicts import SUCCESS, Cause, Ending

logger = get_logger("trioruntime")

# Every message uses these, and on Python 3.11 an attribute of an enum class is slow to read.
_INVOKE = Stage.INVOKE
_SUCCEEDED = Outcome.SUCCESS


class EndingRecorder:
    def __init__(
        self, context: ConsumerContext, failures: FailurePolicy, stopping: trio.Event
    ) -> None:
        self._context = context
        self._failures = failures
        self._stopping = stopping
        self._fifo = context.queue.address.fifo
        self._timeout = context.options.handler_timeout

    def record(
        self,
        endings: dict[Lease, Ending],
        batch: list[Lease],
        task: trio.lowlevel.Task,
        began: float,
        returned: bool,
        failure: BaseException | None,
        absorbed: dict[Lease, BaseException] | None,
    ) -> None:
        """Add the ending of each message of *batch* to *endings*.

        Args:
            task: The handler's task, which must be the current one.
            began: When the handler began. It is infinite if that was still waiting for a thread.
            failure: What the handler raised, unless that was only a cancellation.
            absorbed: The errors that did not get past the middleware.
        """
        seconds = self._context.now() - began
        is_late = self._timeout is not None and seconds >= self._timeout
        is_cut_short = failure is None and (
            not returned or (is_cancelled(task) and was_cut_short())
        )
        saw_stop = self._stopping.is_set() and any(lease.saw_stopping for lease in batch)
        if returned and not (is_cut_short or saw_stop or absorbed or is_late):
            for lease in batch:
                lease.end(interrupted=False)
                endings[lease] = SUCCESS
            self._context.observe(_INVOKE, _SUCCEEDED, seconds=seconds, count=len(batch))
            return
        if seconds == -math.inf:
            # It was cancelled while it waited for a thread.
            for lease in batch:
                lease.end(interrupted=False)
            return
        cause, outcome, error = self._classify(batch, failure, is_cut_short, is_late, saw_stop)
        undecided = [lease for lease in batch if lease.given is None]
        if returned and undecided:
            self._warn_of_late_return(undecided, is_cut_short=is_cut_short, is_late=is_late)
        ending = Ending(cause, error, returned, saw_stop, is_shared=len(batch) > 1)
        if error is not None and (undecided or not returned):
            self._failures.report(undecided or batch, error, outcome)
        for lease in batch:
            endings[lease] = ending
        if returned and absorbed and not is_cut_short:
            outcome = self._record_absorbed(endings, absorbed, saw_stop) or outcome
        for lease in batch:
            lease.end(interrupted=endings[lease].cause is Cause.STOP)
        if self._fifo:
            split_if_out_of_order(batch, (each.error for each in endings.values()))
        self._context.observe(Stage.INVOKE, outcome, seconds=seconds, count=len(batch))

    def _classify(
        self,
        batch: list[Lease],
        failure: BaseException | None,
        is_cut_short: bool,
        is_late: bool,
        saw_stop: bool,
    ) -> tuple[Cause, Outcome, BaseException | None]:
        if failure is not None:
            return Cause.FAILURE, Outcome.FAILURE, failure
        if is_cut_short and is_late:
            error = TimeoutError(f"the handler_timeout of {self._timeout:g} s ran out")
            return Cause.FAILURE, Outcome.TIMEOUT, error
        if is_cut_short and any(each.handler_state is HandlerState.LEASE_LOST for each in batch):
            return Cause.LEASE_LOST, Outcome.CANCELLED, None
        if is_cut_short or (saw_stop and any(lease.given is None for lease in batch)):
            return Cause.STOP, Outcome.CANCELLED, None
        return Cause.NONE, Outcome.TIMEOUT if is_late else Outcome.SUCCESS, None

    def _record_absorbed(
        self, endings: dict[Lease, Ending], absorbed: dict[Lease, BaseException], saw_stop: bool
    ) -> Outcome | None:
        """Fail the messages whose failure a middleware absorbed without giving a verdict."""
        by_error: dict[BaseException, list[Lease]] = {}
        for lease in endings:
            if lease in absorbed and lease.given is None:
                by_error.setdefault(absorbed[lease], []).append(lease)
        for error, leases in by_error.items():
            self._failures.report(leases, error)
            is_shared = sum(each is error for each in absorbed.values()) > 1
            ending = Ending(Cause.FAILURE, error, True, saw_stop, is_shared)
            endings.update(dict.fromkeys(leases, ending))
        return Outcome.FAILURE if by_error else None

    def _warn_of_late_return(
        self, batch: list[Lease], *, is_cut_short: bool, is_late: bool
    ) -> None:
        ids = ", ".join(lease.received.first_id for lease in batch)
        if is_cut_short:
            text = (
                "%s: the handler caught its cancellation and returned, so message %s is not "
                "deleted; if its work was done all the same, it should call message.ack()"
            )
            logger.warning(text, self._context.name, ids)
        elif is_late:
            text = "%s: message %s took longer than the handler_timeout of %g s, but was finished"
            logger.warning(text, self._context.name, ids, self._timeout)
