"""The Celery app that every contender of `celery_tasks.py` runs. As a program, it sends tasks."""

import os
import sys

from celery import Celery

from ..workload import QUEUE

URL = os.environ["AWS_ENDPOINT_URL"]

app = Celery("benchmark")
app.conf.update(
    broker_url=URL.replace("http://", "sqs://benchmark:benchmark@"),
    broker_transport_options={
        "is_secure": False,
        "predefined_queues": {QUEUE: {"url": f"{URL}/123456789012/{QUEUE}"}},
    },
    task_default_queue=QUEUE,
)


@app.task(name="empty")
def empty() -> None:
    pass


if __name__ == "__main__":
    for _ in range(int(sys.argv[1])):
        empty.delay()
