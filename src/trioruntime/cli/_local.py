"""`trioruntime local`: the command."""

import signal

import click
import trio

from ._endpoint import environment, serving_in_thread
from ._target import Mistake

DEFAULT_PORT = 4566
PORTS = click.IntRange(0, 65_535)


@click.command(short_help="Serve a local SQS and CloudWatch on loopback.")
@click.option("--port", type=PORTS, default=DEFAULT_PORT, show_default=True, help="0 for any.")
@click.option(
    "--queue", "queues", metavar="NAME", multiple=True, help="Make this queue now; may be repeated."
)
def local(port: int, queues: tuple[str, ...]) -> None:
    """Serve a local SQS and CloudWatch on loopback until SIGTERM or Ctrl-C.

    It prints the variables that point an AWS client at it. A queue is made when it is first looked
    up, and everything is lost at the end.
    """
    from ..local import LocalAws

    aws = LocalAws(auto_create=True)
    for name in queues:
        try:
            aws.create_queue(name)
        except ValueError as error:
            raise Mistake(f"--queue {name!r}: {error}") from None

    async def announce_and_wait(url: str) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            click.echo(f"# Local AWS at {url}; Ctrl-C stops it.")
            for name, value in environment(url).items():
                click.echo(f"export {name}={value}")
            await anext(signals)

    with serving_in_thread(aws, port) as url:
        trio.run(announce_and_wait, url)
