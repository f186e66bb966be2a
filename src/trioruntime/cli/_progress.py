"""A line of progress, which is shown only on a terminal."""

import sys
from contextlib import suppress

import click

from ._text import ERASE_LINE


def show_progress(text: str) -> None:
    """Replace the progress line on standard error with *text*. An empty string erases it."""
    # A terminal that has gone away must not stop a command from releasing its messages.
    with suppress(OSError):
        if sys.stderr.isatty():
            click.echo(ERASE_LINE + text, nl=False, err=True)
