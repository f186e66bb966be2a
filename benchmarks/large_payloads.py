"""Measure the memory that a consumer needs for payloads that it fetches from S3."""

import os
import signal

import click
import trio

from trioruntime._messaging.pointer import Pointer, encode_pointer
from trioruntime.local import LocalAws

from .harness import REPLY_TIMEOUT, Program, child_environment, markdown_table, run_child, verdict
from .workload import BUCKET, QUEUE, Workload, order_body

MB = 10**6
TARGET_MB = 250
CONSUMER = Program("benchmarks.contenders.large_bodies_ours")

# The messages share this many objects, to keep the server small. Each message is still one fetch.
OBJECTS = 10


async def measure(workload: Workload) -> dict[str, int]:
    """Return what the consumer reports once it has deleted every message."""
    aws = LocalAws()
    queue = aws.create_queue(QUEUE)
    bucket = aws.create_bucket(BUCKET)
    for number in range(OBJECTS):
        bucket.put(str(number), order_body(number, workload.body_size))
    for number in range(workload.messages):
        queue.send(encode_pointer(Pointer(BUCKET, str(number % OBJECTS))))

    def run_consumer(url: str) -> dict[str, int]:
        environment = child_environment(url)
        with run_child(CONSUMER, workload.to_argument(), environment=environment) as consumer:
            trio.from_thread.run(wait_until_deleted)
            os.kill(int(consumer.details["pid"]), signal.SIGUSR1)
            return consumer.read()

    async def wait_until_deleted() -> None:
        await queue.wait_for(acked=workload.messages, timeout=REPLY_TIMEOUT)

    async with aws.serving() as url:
        return await trio.to_thread.run_sync(run_consumer, url)


@click.command()
def main() -> None:
    """Put 200 payloads of 5 MB through a consumer that decodes them. Linux only."""
    rows = []
    peaks = []
    for handler_time, prefetch in [(0, 0), (0.2, 0), (0.2, 190)]:
        workload = Workload(
            messages=200,
            body_size=5 * MB,
            concurrency=10,
            handler_time=handler_time,
            prefetch=prefetch,
            payloads=True,
        )
        report = trio.run(measure, workload)
        peaks.append(report["peak"] / MB)
        rows.append(
            {
                "Handler, s": f"{handler_time:g}",
                "Prefetch": str(prefetch),
                "Peak resident memory, MB": f"{peaks[-1]:.0f}",
                "Payloads held when idle": str(report["held"]),
            }
        )
    click.echo(markdown_table(rows))
    click.echo(verdict("The highest peak, in MB", max(peaks), at_most=TARGET_MB))


if __name__ == "__main__":
    main()
