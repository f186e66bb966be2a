"""boto3 on threads that share one client.

Each lane receives a full batch, hands its messages to a pool of handlers, and deletes them in one
call that overlaps the next receive. It asks for no attributes, sends no heartbeats and turns
botocore's parameter validation off.
"""

import threading
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import boto3
import msgspec
from botocore.config import Config

from .. import meter
from ..workload import QUEUE, WAIT_TIME, Order, Workload

decode = msgspec.json.Decoder(Order).decode


def handle(order: Order, seconds: float) -> None:
    if seconds:
        time.sleep(seconds)


def delete(sqs: Any, url: str, messages: list[dict[str, str]]) -> None:
    entries = [{"Id": str(n), "ReceiptHandle": m["ReceiptHandle"]} for n, m in enumerate(messages)]
    sqs.delete_message_batch(QueueUrl=url, Entries=entries)


def lane(sqs: Any, url: str, size: int, handler_time: float, handlers: Executor) -> None:
    deleter, deleting = ThreadPoolExecutor(1), None
    while True:
        reply = sqs.receive_message(
            QueueUrl=url, MaxNumberOfMessages=size, WaitTimeSeconds=WAIT_TIME
        )
        if messages := reply.get("Messages"):
            for job in [handlers.submit(handle, decode(m["Body"]), handler_time) for m in messages]:
                job.result()
            if deleting:
                deleting.result()
            deleting = deleter.submit(delete, sqs, url, messages)


def main(workload: Workload) -> None:
    lanes = workload.lanes()
    config = Config(max_pool_connections=2 * len(lanes), parameter_validation=False)
    sqs = boto3.client("sqs", config=config)
    url = sqs.get_queue_url(QueueName=QUEUE)["QueueUrl"]
    handlers = ThreadPoolExecutor(workload.concurrency)
    threads = [
        threading.Thread(target=lane, args=[sqs, url, size, workload.handler_time, handlers])
        for size in lanes
    ]
    meter.ready()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main(Workload.from_command_line())
