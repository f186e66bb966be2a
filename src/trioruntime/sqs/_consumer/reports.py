"""Describes messages to the process's error tracker."""

from collections.abc import Sequence

from ..._core.reporting import Work, reporting
from .context import ConsumerContext
from .lease import Lease
from .redaction import may_reveal_body

MAX_LISTED_IDS = 100


def work_on(context: ConsumerContext, batch: Sequence[Lease]) -> Work:
    """Describe the handling of *batch*. Its tag `message_id` is that of the first message."""
    ids = [lease.received.first_id for lease in batch[:MAX_LISTED_IDS]]
    return Work(
        name=context.name,
        tags={"component": context.name, "queue": context.queue.address.name, "message_id": ids[0]},
        details={"message_ids": ids, "messages": len(batch), "attempt": batch[0].attempt},
        bodies=lambda: [lease.body for lease in batch],
        may_reveal_body=lambda error: any(may_reveal_body(lease, error) for lease in batch),
    )


def report_failure(context: ConsumerContext, batch: Sequence[Lease], error: BaseException) -> None:
    if reporting.reporter:
        reporting.reporter.report(error, work_on(context, batch))
