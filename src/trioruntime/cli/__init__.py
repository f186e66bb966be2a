"""The `trioruntime` command. Each subcommand has a module, and imports what is heavy as it runs."""

import click

from ._demo import demo
from ._local import local
from ._peek import peek
from ._redrive import redrive
from ._run import run
from ._send import send

__all__ = ["main"]


@click.group(
    commands=[demo, run, local, send, peek, redrive],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="trioruntime")
def main() -> None:
    """Run a service on Trio so that it starts within a deadline and stops without losing work."""
