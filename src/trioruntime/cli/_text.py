"""Text for a terminal."""

import sys
from contextlib import suppress

import click

# Moves the cursor to the start of its line, and clears the line.
ERASE_LINE = "\r\033[K"


def show_progress(text: str) -> None:
    """Replace the progress line on standard error with *text*. An empty string erases it."""
    # A terminal that has gone away must not stop a command from releasing its messages.
    with suppress(OSError):
        if sys.stderr.isatty():
            click.echo(ERASE_LINE + text, nl=False, err=True)


def escaped(text: str) -> str:
    """Return *text* with newlines and terminal control characters written as escapes."""
    # `ascii` puts quotes around the escape, and the slice removes them.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, thing: str) -> str:
    """Return a phrase such as "1 byte" or "2,000 bytes"."""
    suffix = "" if number == 1 else "s"
    return f"{number:,} {thing}{suffix}"


def messages(number: int) -> str:
    return counted(number, "message")
