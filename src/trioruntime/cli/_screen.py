"""What the demo shows as it runs: a line for each event, above a progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click
import trio

from ._text import ERASE_LINE

# About how many times the bar is drawn in all. Drawing it for every message would slow the demo.
BAR_REDRAWS = 200


class Screen:
    """Prints events, each with the seconds since `showing` began."""

    # Both are set by `showing`. The other methods must not be called before it.
    _began: float
    _update_bar: Callable[[int], None]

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
            update_min_steps=max(1, total // BAR_REDRAWS),
        ) as bar:
            self._update_bar = bar.update
            yield

    def advance(self, steps: int) -> None:
        """Move the progress bar forward."""
        self._update_bar(steps)

    def print_event(self, event: str, text: str, colour: str = "green") -> None:
        time = click.style(f"{trio.current_time() - self._began:5.2f} s", dim=True)
        label = click.style(f"{event:<9}", fg=colour, bold=True)
        # On a terminal the cursor is on the bar's line, which this line replaces.
        erase_bar = ERASE_LINE if sys.stdout.isatty() else ""
        _write(f"{erase_bar} {time}  {label}  {text}")


def _write(line: str) -> None:
    # Handlers print through this. They must not fail when the output is piped to a program that
    # exits early, such as `head`.
    with suppress(BrokenPipeError):
        click.echo(line)
