"""The options and help of `trioruntime send`, `stats`, `peek` and `redrive`.

Each command imports its implementation as it runs, from the module of the same name.
"""

import math
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from ._local import DEFAULT_PORT, F

DEFAULT_INTERVAL = 5
DEFAULT_SUMMARY_LIMIT = 10_000


def _finite(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    # `FloatRange` accepts "nan" and "inf".
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("it must be a finite number")
    return value


def local_options(command: F) -> F:
    """Add the options --local and --port to *command*."""
    local_help = "Use `trioruntime local` or `run --local`, with dummy keys, instead of AWS."
    port_help = f"The port for --local.  [default: {DEFAULT_PORT}]"
    command = click.option("--port", type=click.IntRange(1, 65_535), help=port_help)(command)
    return click.option("--local", is_flag=True, help=local_help)(command)


force_option = click.option(
    "--force",
    is_flag=True,
    help="Read a queue that has a redrive policy, though that can dead-letter its messages.",
)


@click.command(short_help="Send each line of a JSON Lines file as a message.")
@click.argument("queue")
@click.argument("file", default="-", type=click.Path(readable=False))
@click.option("--group", help="The message group, which a FIFO queue needs.")
@local_options
def send(queue: str, file: str, group: str | None, local: bool, port: int | None) -> None:
    """Send each line of FILE, or of standard input, to QUEUE (a name, URL or ARN).

    Each line is one JSON value; blank lines are skipped. Sending stops at a bad line, a failure or
    Ctrl-C, and the output says which lines were sent. On a FIFO queue every line gets a fresh
    deduplication id, so equal lines all arrive.
    """
    from ._queues import run_on_queue
    from ._send import SendCommand

    run_on_queue(queue, local, port, SendCommand(file, group).run)


@click.command(short_help="Show how many messages queues and their dead-letter queues hold.")
@click.argument("queues", metavar="QUEUE...", nargs=-1, required=True)
@click.option("--watch", is_flag=True, help="Look again and again, until Ctrl-C.")
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.FloatRange(0.1),
    callback=_finite,
    help=f"The time between looks, for --watch.  [default: {DEFAULT_INTERVAL}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print each look as one line of JSON.")
@local_options
def stats(
    *,
    queues: tuple[str, ...],
    watch: bool,
    interval: float | None,
    as_json: bool,
    local: bool,
    port: int | None,
) -> None:
    """Show the waiting, in-flight and delayed messages of each QUEUE (a name, URL or ARN).

    The dead letters are the messages in the queue that its redrive policy names. No message is
    received. If a queue cannot be read, the others are still shown, and without --watch the exit
    status is 1.
    """
    from ._queues import exit_if_interrupted, run_with_client
    from ._stats import StatsCommand

    if interval and not watch:
        raise click.UsageError("--interval needs --watch")
    command = StatsCommand(queues, as_json, (interval or DEFAULT_INTERVAL) if watch else None)
    signal_number = run_with_client(queues, local, port, command.run)
    # A signal is the usual way to end --watch.
    if not watch:
        exit_if_interrupted(signal_number)


@click.command(short_help="Show messages, and why they died, without deleting them.")
@click.argument("queue")
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=10,
    show_default=True,
    help=f"The most messages to read. With --summary, the default is {DEFAULT_SUMMARY_LIMIT}.",
)
@click.option("--summary", is_flag=True, help="Count the messages by reason, and show no bodies.")
@force_option
@local_options
def peek(
    *, queue: str, limit: int, summary: bool, force: bool, local: bool, port: int | None
) -> None:
    """Show messages of QUEUE (a name, URL or ARN), then make them visible again.

    Peeking raises each message's receive count, so a queue that has a redrive policy is refused
    without --force. A FIFO queue shows at most the first 10 messages of each group.
    """
    from ._peek import show_messages, show_summary
    from ._queues import run_on_queue

    limit_source = click.get_current_context().get_parameter_source("limit")
    if summary and limit_source is ParameterSource.DEFAULT:
        limit = DEFAULT_SUMMARY_LIMIT
    show = show_summary if summary else show_messages
    run_on_queue(queue, local, port, partial(show, limit, force=force))


@click.command(short_help="Send dead letters back to the queues that they came from.")
@click.argument("dlq")
@click.option("--to", metavar="QUEUE", help="Send every message here, whatever its source.")
@click.option("--limit", type=click.IntRange(1), help="The most messages to try to move.")
@click.option(
    "--reason",
    "reasons",
    metavar="TEXT",
    multiple=True,
    help="Move only messages whose reason contains TEXT, which may be copied from `peek "
    "--summary`. Repeat it to match any of several.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be moved where, and move nothing.")
@click.option(
    "--rate",
    metavar="NUMBER",
    type=click.FloatRange(0.001),
    callback=_finite,
    help="The most messages to move in a second, such as 50 or 0.5.",
)
@click.option(
    "--unordered",
    is_flag=True,
    help="From a standard queue to a FIFO queue, send messages as they are read, in any order.",
)
@force_option
@local_options
def redrive(*, dlq: str, local: bool, port: int | None, **chosen: Any) -> None:
    """Move the messages of DLQ (a name, URL or ARN) back to where they came from.

    A message is deleted only after its copy was accepted. One with no known source or a failed copy
    stays, as does the rest of its FIFO group, and the exit status is then 1. It is 1 too if some
    messages could not be read. A run ends even if messages keep arriving or coming back. A FIFO
    queue gets each group in order.
    """
    from ._queues import run_on_queue
    from ._redrive import RedriveOptions, redrive_messages

    options = RedriveOptions(**chosen)
    # An unset shell variable gives an empty text, which would match every message.
    if not all(text.strip() for text in options.reasons):
        raise click.UsageError("--reason must not be empty; leave it out to move every message")
    run_on_queue(dlq, local, port, partial(redrive_messages, options))
