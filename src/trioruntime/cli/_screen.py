"""What the demo shows as it runs: a line for each event, above a progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click
import trio

from ._text import ERASE_LINE

REDRAWS = 200


class Screen:
    """Prints events, each with the seconds since `showing` began."""

    advance: Callable[[int], None]

    @contextmanager
    def showing(self, subject: str, total: int) -> Iterator[None]:
        """Print the title and, on a terminal, a bar that `advance` moves towards *total*."""
        self._began = trio.current_time()
        _write(f"{click.style('trioruntime demo', bold=True)}: {subject}\n")
        with click.progressbar(
            length=total,
            bar_template="  [%(bar)s]  %(info)s",
            fill_char=click.style("#", fg="green"),
            hidden=not sys.stdout.isatty(),
            show_eta=False,
            show_pos=True,
            update_min_steps=max(1, total // REDRAWS),
        ) as bar:
            self.advance = bar.update
            yield

    def say(self, event: str, text: str, colour: str = "green") -> None:
        time = click.style(f"{trio.current_time() - self._began:5.2f} s", dim=True)
        label = click.style(f"{event:<9}", fg=colour, bold=True)
        _write(f"{ERASE_LINE if sys.stdout.isatty() else ''} {time}  {label}  {text}")


def _write(line: str) -> None:
    with suppress(BrokenPipeError):  # `| head` must not make handlers fail.
        click.echo(line)
