"""What it costs to publish a message: `python -m benchmarks.publish --help`.

Every turn has a fresh server and a fresh contender, which makes its bodies before its CPU time
counts. With `send`, each sender awaits one message at a time; `send_many` gets them all in one
call. The peer is handed ready-made batches of ten.
"""

from dataclasses import dataclass

import click

from .consume import COUNT, OURS, PEER, cpu_ratio, plain_errors, show
from .control import run_sqs_server
from .harness import BenchmarkError, Program, markdown_table, run_child, spread, take_turns, verdict
from .workload import Workload

CONTENDERS = {
    f"{OURS} send": (Program("benchmarks.contenders.publish_ours"), ["send"]),
    f"{OURS} send_many": (Program("benchmarks.contenders.publish_ours"), ["send_many"]),
    PEER: (Program("benchmarks.contenders.publish_aiobotocore", peer=True), []),
}

# For SNS, botocore writes and parses the requests of both sides.
CPU_RATIO_TARGETS = {"sqs": 1 / 3, "sns": 1.0}


@dataclass(frozen=True, kw_only=True)
class Result:
    """One turn. CPU seconds and requests are per message."""

    cpu: float
    requests: float
    throughput: float


def measure(name: str, workload: Workload, service: str) -> Result:
    program, method = CONTENDERS[name]
    args = [workload.to_argument(), service, *method]
    with (
        run_sqs_server() as server,
        run_child(program, *args, environment=server.environment) as child,
    ):
        seconds = child.read()["seconds"]
        usage, counts = child.usage(), server.counts()
    if counts.added != workload.messages:
        raise BenchmarkError(f"{name} sent {counts.added:,} messages, not {workload.messages:,}")
    return Result(
        cpu=usage.cpu / workload.messages,
        requests=sum(counts.requests.values()) / workload.messages,
        throughput=workload.messages / seconds,
    )


def run(workload: Workload, rounds: int, service: str) -> None:
    results = take_turns(
        list(CONTENDERS), lambda name: measure(name, workload, service), rounds=rounds
    )
    target = CPU_RATIO_TARGETS[service]
    ratios = {name: cpu_ratio(results, name) for name in results}
    rows = [
        {
            "Contender": name,
            "CPU µs/message": spread(turn.cpu * 1e6 for turn in turns),
            f"Ratio to {PEER}": f"{ratios[name]:.2f}",
            "Requests/message": spread((turn.requests for turn in turns), ".3f"),
            "Messages/s": spread(turn.throughput for turn in turns),
        }
        for name, turns in results.items()
    ]
    show(
        f"Publishing {workload.messages:,} messages of {workload.body_size:,} bytes to "
        f"{service.upper()}, "
        f"{workload.concurrency:,} senders, plain HTTP. Median and range; rounds: {rounds}.",
        markdown_table(rows),
        [
            verdict(f"CPU of {name} as a share of {PEER}'s", ratio, at_most=target)
            for name, ratio in ratios.items()
            if name != PEER
        ],
    )


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=COUNT, default=Workload.messages, help="Messages in each turn.")
@click.option("--senders", type=COUNT, default=Workload.concurrency, help="Senders at once.")
@click.option("--rounds", type=COUNT, default=5, help="Turns for each contender.")
@click.option("--service", type=click.Choice(list(CPU_RATIO_TARGETS)), default="sqs")
def main(messages: int, senders: int, rounds: int, service: str) -> None:
    """Run publishers in turns against a loopback server, and compare what they cost."""
    with plain_errors():
        run(Workload(messages=messages, concurrency=senders), rounds, service)


if __name__ == "__main__":
    main()
