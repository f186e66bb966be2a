"""A Celery app for real processes, which Celery's worker and `trioruntime run` both load."""

import os
import socket

from celery import Celery

from trioruntime.celery import CeleryTasks
from trioruntime.sqs import Consumer

celery = Celery("service")
celery.conf.update(
    broker_url=os.environ["AWS_ENDPOINT_URL"].replace("http://", "sqs://testing:testing@"),
    broker_transport_options={"is_secure": False, "wait_time_seconds": 1, "polling_interval": 0},
    worker_prefetch_multiplier=1,
    task_acks_late=True,
)


@celery.task(name="report")
def report(label):
    """Tell the test who runs this task, and end when the test hangs up."""
    with socket.create_connection(("127.0.0.1", int(os.environ["REPORT_PORT"]))) as test:
        test.sendall(f"{os.environ['WORKER']} {label}".encode())
        test.recv(1)


app = Consumer("celery", CeleryTasks(celery), concurrency=2, wait_time=1, visibility_timeout=2)
