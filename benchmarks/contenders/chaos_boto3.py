"""The usual boto3 loop on each of a few threads: long poll, process, delete, until a SIGTERM."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3

from ..chaos_job import CONCURRENCY, HANDLER_TIME, QUEUE, recorded, say_ready
from ..workload import WAIT_TIME


def loop(sqs: Any, url: str, stopping: threading.Event) -> None:
    try:
        while not stopping.is_set():
            reply = sqs.receive_message(QueueUrl=url, WaitTimeSeconds=WAIT_TIME)
            for message in reply.get("Messages", ()):
                with recorded(int(message["Body"])):
                    time.sleep(HANDLER_TIME)
                sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
    finally:
        stopping.set()  # An error that outlasts boto3's retries ends the process.


def main() -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    sqs = boto3.client("sqs")
    url = sqs.get_queue_url(QueueName=QUEUE)["QueueUrl"]
    say_ready()
    with ThreadPoolExecutor(CONCURRENCY) as threads:
        for thread in [threads.submit(loop, sqs, url, stopping) for _ in range(CONCURRENCY)]:
            thread.result()


if __name__ == "__main__":
    main()
