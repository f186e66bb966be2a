"""`trioruntime local`: the command."""

import graphlib
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import click
import trio

from ._endpoint import environment, point_boto3_at, serving_in_thread
from ._exit import SetupError
from ._policy_file import create_local_aws, policy_option
from ._target import load
from ._text import escaped

if TYPE_CHECKING:
    from ..local import LocalAws, LocalTopic

F = TypeVar("F", bound=Callable[..., None])

# LocalStack's port, which many development setups already point at.
DEFAULT_PORT = 4566

# The ports that a server may be given. With 0, the operating system chooses a free one.
LISTEN_PORTS = click.IntRange(0, 65_535)

REDRIVE = re.compile(r"(?P<queue>[\w.-]+):(?P<target>[\w.-]+)(:(?P<receives>\d{1,9}))?", re.ASCII)


class Redrive(NamedTuple):
    target: str
    max_receives: int


def _repeatable(flag: str, name: str, metavar: str, text: str) -> Callable[[F], F]:
    return click.option(flag, name, metavar=metavar, multiple=True, help=f"{text}; repeatable.")


redrive_option = click.option(
    "--redrive",
    metavar="QUEUE:TARGET[:RECEIVES]",
    multiple=True,
    help="A queue's redrive policy, by default for 5 receives; repeatable.",
)


@click.command(short_help="Serve a local SQS, SNS, S3 and CloudWatch.")
@click.option(
    "--port", type=LISTEN_PORTS, default=DEFAULT_PORT, show_default=True, help="0 for any."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Where to listen. It checks no credentials, so anyone who reaches it can use it.",
)
@click.option("--from", "target", metavar="MODULE:APP", help="Make what this App needs now.")
@_repeatable("--queue", "queues", "NAME", "Make this queue now")
@_repeatable("--topic", "topics", "NAME", "Make this topic now")
@_repeatable("--bucket", "buckets", "NAME", "Make this bucket now")
@_repeatable("--subscribe", "wrapped", "TOPIC:QUEUE", "Deliver to a queue, in SNS's envelope")
@_repeatable("--subscribe-raw", "raw", "TOPIC:QUEUE", "The same, with raw delivery")
@redrive_option
@_repeatable("--visibility-timeout", "timeouts", "QUEUE:SECONDS", "A queue's visibility timeout")
@policy_option
def local(
    *,
    port: int,
    host: str,
    target: str | None,
    queues: tuple[str, ...],
    topics: tuple[str, ...],
    buckets: tuple[str, ...],
    wrapped: tuple[str, ...],
    raw: tuple[str, ...],
    redrive: tuple[str, ...],
    timeouts: tuple[str, ...],
    policy: str | None,
) -> None:
    """Serve a local SQS, SNS, S3 and CloudWatch until SIGTERM or Ctrl-C.

    It prints the variables that point an AWS client at it. A queue, a topic or a bucket is made
    when it is first named, and everything is lost at the end.
    """
    aws = create_local_aws(policy)

    def create_topic(name: str) -> "LocalTopic":
        # A FIFO topic deduplicates by content, as one that a client names first does.
        return aws.create_topic(name, content_based_deduplication=name.endswith(".fifo"))

    _create_queues(aws, queues, parse_redrive(redrive), _parse_timeouts(timeouts))
    for name in topics:
        with _blaming("--topic", name):
            create_topic(name)
    for name in buckets:
        with _blaming("--bucket", name):
            aws.create_bucket(name)
    for option, pairs, is_raw in (("--subscribe", wrapped, False), ("--subscribe-raw", raw, True)):
        for pair in pairs:
            with _blaming(option, pair):
                if pair.count(":") != 1:
                    raise ValueError("expected TOPIC:QUEUE, which is two names")
                topic, queue = pair.split(":")
                create_topic(topic).subscribe(queue, raw=is_raw)
    # These are read now, because only the server's thread may touch `aws` while it serves.
    topic_arns = [each.arn for each in aws.topics.values()]

    async def announce_and_wait(url: str, made: Sequence[tuple[str, str]]) -> None:
        # The signals are caught before anything is printed, so a script that sends one as soon
        # as it has read the output gets a clean exit.
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            click.echo(f"# Local AWS at {url}; Ctrl-C stops it.")
            for name, value in environment(url).items():
                click.echo(f"export {name}={value}")
            for arn in topic_arns:
                click.echo(f"# Topic {arn}")
            for kind, name in made:
                click.echo(escaped(f"# {kind.capitalize()} {name}"))
            await anext(signals)

    with serving_in_thread(aws, port, host) as url:
        trio.run(announce_and_wait, url, _provision_from(target, aws, url) if target else [])


def parse_redrive(texts: Sequence[str]) -> dict[str, Redrive]:
    """Return the redrive policy of each queue that a `--redrive` names."""
    policies: dict[str, Redrive] = {}
    for text in texts:
        with _blaming("--redrive", text):
            if not (match := REDRIVE.fullmatch(text)):
                raise ValueError("expected QUEUE:TARGET or QUEUE:TARGET:RECEIVES, with two names")
            queue, target = match["queue"], match["target"]
            if queue == target or queue.endswith(".fifo") != target.endswith(".fifo"):
                raise ValueError("the target must be another queue, and FIFO only if the queue is")
            policy = Redrive(target, int(match["receives"] or 5))
            if policies.setdefault(queue, policy) != policy:
                raise ValueError("a queue has only one redrive policy")
    return policies


def _parse_timeouts(texts: Sequence[str]) -> dict[str, int]:
    timeouts: dict[str, int] = {}
    for text in texts:
        with _blaming("--visibility-timeout", text):
            queue, _, seconds = text.rpartition(":")
            if not (queue and seconds.isdecimal()):
                raise ValueError("expected QUEUE:SECONDS, with a name and a whole number")
            if timeouts.setdefault(queue, int(seconds)) != int(seconds):
                raise ValueError("a queue has only one visibility timeout")
    return timeouts


def _create_queues(
    aws: "LocalAws",
    plain: Sequence[str],
    policies: Mapping[str, Redrive],
    timeouts: Mapping[str, int],
) -> None:
    """Make each queue that an option names. A redrive policy's target is made before its source."""
    order = graphlib.TopologicalSorter({queue: [each.target] for queue, each in policies.items()})
    try:
        names = dict.fromkeys([*order.static_order(), *timeouts, *plain])
    except graphlib.CycleError:
        raise SetupError("--redrive: the policies must not form a circle") from None
    for name in names:
        target, max_receives = policies.get(name, (None, 5))
        with _blaming("--queue" if name in plain else "the queue", name):
            aws.create_queue(
                name,
                visibility_timeout=timeouts.get(name, 30),
                # Without `--queue`, a FIFO queue is like one that a client names first.
                content_based_deduplication=name.endswith(".fifo") and name not in plain,
                dead_letter_queue=target,
                max_receives=max_receives,
            )


def _provision_from(target: str, aws: "LocalAws", url: str) -> list[tuple[str, str]]:
    from ._provision import provision

    # The module may call AWS or print as it is imported, and a shell may be reading our output.
    point_boto3_at(environment(url))
    with redirect_stdout(sys.stderr), aws.standing_in(url):
        return provision(load(target), url)


@contextmanager
def _blaming(option: str, value: str) -> Iterator[None]:
    """Turn a `ValueError` into an error that names the *option* and the *value* that caused it."""
    try:
        yield
    except ValueError as error:
        # A URL that is given by mistake may hold a password.
        shown = "takes a name, not a URL" if "/" in value or "@" in value else repr(value)
        raise SetupError(f"{option} {shown}: {error}") from None
