"""Put a million messages through one consumer, and see whether it grows."""

import os
import signal
import time

import click

from .control import run_sqs_server
from .harness import REPLY_TIMEOUT, BenchmarkError, Program, markdown_table, run_child, verdict
from .workload import Workload

SLICES = 10
SETTLE = 0.2
# How far the second half's peak may pass the first's. Polls and connections come and go.
ALLOWED = {"rss": 1.05, "tasks": 1.25, "descriptors": 1.25}
HEADINGS = {"rss": "Resident MiB", "tasks": "Trio tasks", "descriptors": "Descriptors"}


def soak(workload: Workload) -> list[dict[str, int]]:
    """Return a sample for each slice, taken once the server has seen all of it deleted."""
    samples = []
    program = Program("benchmarks.contenders.soak_ours")
    with (
        run_sqs_server() as server,
        run_child(program, workload.to_argument(), environment=server.environment) as consumer,
    ):
        for done in range(1, SLICES + 1):
            loaded = server.counts().added
            server.load(workload.messages * done // SLICES - loaded, body_size=workload.body_size)
            counts = server.counts(wait=0)
            while counts.deleted < counts.added:
                before, counts = counts.deleted, server.counts(wait=REPLY_TIMEOUT / 2)
                if counts.deleted == before:
                    raise BenchmarkError(f"The consumer stalled after {before:,} messages")
            time.sleep(SETTLE)
            consumer.check_alive()
            os.kill(int(consumer.details["pid"]), signal.SIGUSR1)
            samples.append({"deleted": counts.deleted, **consumer.read()})
    return samples


def row(sample: dict[str, int]) -> dict[str, str]:
    return {
        "Deleted": f"{sample['deleted']:,}",
        "Failed and retried": f"{sample['failures']:,}",
        HEADINGS["rss"]: f"{sample['rss'] / 2**20:.1f}",
        HEADINGS["tasks"]: str(sample["tasks"]),
        HEADINGS["descriptors"]: str(sample["descriptors"]),
    }


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=click.IntRange(min=SLICES), default=1_000_000, help="In all.")
def main(messages: int) -> None:
    """Sample a consumer's memory, tasks and descriptors after each tenth of a long run."""
    workload = Workload(messages=messages)
    try:
        samples = soak(workload)
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from error

    print(f"{workload}.\n\n{markdown_table([row(sample) for sample in samples])}\n")
    grown = []
    for key, allowed in ALLOWED.items():
        values = [sample[key] for sample in samples]
        growth = max(values[SLICES // 2 :]) / max(values[: SLICES // 2])
        what = f"{HEADINGS[key]}, the second half's peak over the first's"
        print(f"- {verdict(what, growth, at_most=allowed)}")
        if growth > allowed:
            grown.append(HEADINGS[key])
    if grown:
        raise click.ClickException(f"These grew: {', '.join(grown)}")


if __name__ == "__main__":
    main()
