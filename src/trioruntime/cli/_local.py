"""`trioruntime local`: the command."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import click
import trio

from ._endpoint import environment, serving_in_thread
from ._exit import SetupError

if TYPE_CHECKING:
    from ..local import LocalTopic

F = TypeVar("F", bound=Callable[..., None])

# LocalStack's port, which many development setups already point at.
DEFAULT_PORT = 4566

# The ports that a server may be given. With 0, the operating system chooses a free one.
LISTEN_PORTS = click.IntRange(0, 65_535)


def _repeatable(flag: str, name: str, metavar: str, text: str) -> Callable[[F], F]:
    return click.option(flag, name, metavar=metavar, multiple=True, help=f"{text}; repeatable.")


@click.command(short_help="Serve a local SQS, SNS, S3 and CloudWatch.")
@click.option(
    "--port", type=LISTEN_PORTS, default=DEFAULT_PORT, show_default=True, help="0 for any."
)
@_repeatable("--queue", "queues", "NAME", "Make this queue now")
@_repeatable("--topic", "topics", "NAME", "Make this topic now")
@_repeatable("--bucket", "buckets", "NAME", "Make this bucket now")
@_repeatable("--subscribe", "wrapped", "TOPIC:QUEUE", "Deliver to a queue, in SNS's envelope")
@_repeatable("--subscribe-raw", "raw", "TOPIC:QUEUE", "The same, with raw delivery")
def local(
    *,
    port: int,
    queues: tuple[str, ...],
    topics: tuple[str, ...],
    buckets: tuple[str, ...],
    wrapped: tuple[str, ...],
    raw: tuple[str, ...],
) -> None:
    """Serve a local SQS, SNS, S3 and CloudWatch on loopback until SIGTERM or Ctrl-C.

    It prints the variables that point an AWS client at it. A queue, a topic or a bucket is made
    when it is first named, and everything is lost at the end.
    """
    from ..local import LocalAws

    aws = LocalAws(auto_create=True)

    def create_topic(name: str) -> "LocalTopic":
        # A FIFO topic deduplicates by content, as one that a client names first does.
        return aws.create_topic(name, content_based_deduplication=name.endswith(".fifo"))

    for name in queues:
        with _blaming("--queue", name):
            aws.create_queue(name)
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

    async def announce_and_wait(url: str) -> None:
        # The signals are caught before anything is printed, so a script that sends one as soon
        # as it has read the output gets a clean exit.
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            click.echo(f"# Local AWS at {url}; Ctrl-C stops it.")
            for name, value in environment(url).items():
                click.echo(f"export {name}={value}")
            for arn in topic_arns:
                click.echo(f"# Topic {arn}")
            await anext(signals)

    with serving_in_thread(aws, port) as url:
        trio.run(announce_and_wait, url)


@contextmanager
def _blaming(option: str, value: str) -> Iterator[None]:
    """Turn a `ValueError` into an error that names the *option* and the *value* that caused it."""
    try:
        yield
    except ValueError as error:
        # A URL that is given by mistake may hold a password.
        shown = "takes a name, not a URL" if "/" in value or "@" in value else repr(value)
        raise SetupError(f"{option} {shown}: {error}") from None
