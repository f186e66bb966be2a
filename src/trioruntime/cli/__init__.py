"""The `trioruntime` command. Each subcommand imports what is heavy only as it runs."""

import click

from ._demo import demo
from ._local import local
from ._queue_commands import peek, redrive, send
from ._run import run

__all__ = ["main"]


@click.group(
    commands=[demo, run, local, send, peek, redrive],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="trioruntime")
def main() -> None:
    """Run a service on Trio so that it starts within a deadline and stops without losing work."""
