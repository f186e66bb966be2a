"""The receive, process and delete loop of boto3's guide, with long polls and a SIGTERM flag."""

import signal
import threading
import time

import boto3

from ..chaos_job import CONCURRENCY, HANDLER_TIME, QUEUE, record, say_ready
from ..workload import WAIT_TIME


def main() -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    queue = boto3.resource("sqs").get_queue_by_name(QueueName=QUEUE)
    say_ready()
    while not stopping.is_set():
        batch = queue.receive_messages(MaxNumberOfMessages=CONCURRENCY, WaitTimeSeconds=WAIT_TIME)
        for message in batch:
            time.sleep(HANDLER_TIME)
            record(int(message.body))
            message.delete()


if __name__ == "__main__":
    main()
