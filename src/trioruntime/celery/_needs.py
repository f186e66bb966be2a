"""What Celery's own client needs, to send the retries of tasks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import Need

NOTE = (
    "Tasks send with Celery's own client and settings. Give --sends-to for each other SQS queue "
    "that they send to. A result backend, and making a missing queue, are not covered."
)


def broker_needs(app: Any, queue: Need) -> Iterator[Need]:
    """Yield the needs of *app*, whose tasks come from *queue*."""
    url = str(app.conf.broker_write_url or app.conf.broker_url)
    if not (url.startswith("sqs:") or app.conf.broker_transport == "sqs"):
        return
    actions = ["sqs:GetQueueAttributes", "sqs:SendMessage"]
    yield replace(queue, reads=False, writes=True, purpose="retries", actions=actions, note=NOTE)
    # kombu finds a queue by listing them, unless it has been given their URLs.
    if not (app.conf.broker_transport_options or {}).get("predefined_queues"):
        yield Need("list", "of queues", actions=["sqs:ListQueues"], resource="*")
