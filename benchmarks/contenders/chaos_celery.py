"""Celery's worker on its default pool, prefork. `celery worker` runs it.

The settings follow two pages of Celery's manual. "Optimizing", under "Reserve one task at a time",
has late acknowledgements and a prefetch multiplier of 1, for idempotent tasks that must outlive a
crash. "Using Amazon SQS" has the predefined queue, and says that a shutdown redelivers messages.
SIGTERM keeps its default meaning, a warm shutdown.
"""

import os
import time

from celery import Celery, signals

from ..chaos_job import HANDLER_TIME, QUEUE, recorded, say_ready

URL = os.environ["AWS_ENDPOINT_URL"]

app = Celery("chaos")
app.conf.update(
    broker_url=URL.replace("http://", "sqs://benchmark:benchmark@"),
    broker_transport_options={
        "is_secure": False,
        "predefined_queues": {QUEUE: {"url": f"{URL}/000000000000/{QUEUE}"}},
    },
    task_default_queue=QUEUE,
    task_acks_late=True,
    worker_prefetch_multiplier=1,
)


@signals.worker_ready.connect
def started(**_: object) -> None:
    say_ready()


@app.task(name="handle")
def handle(number: int) -> None:
    with recorded(number):
        time.sleep(HANDLER_TIME)
