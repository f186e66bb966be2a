"""The `trioruntime` command.

A subcommand imports the AWS and SQS packages inside its function, so that `--help` stays quick.
"""

import click

from ._demo import demo
from ._describe import describe
from ._limits_commands import limits
from ._local import local
from ._outbox_commands import outbox
from ._queue_commands import peek, redrive, send, stats
from ._run import run

__all__ = ["main"]


@click.group(
    commands=[demo, run, describe, local, send, stats, peek, redrive, outbox, limits],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="trioruntime")
def main() -> None:
    """Run a service on Trio so that it starts within a deadline and stops without losing work."""
