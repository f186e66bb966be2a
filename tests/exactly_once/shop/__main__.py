"""`make exactly-once-django`: the trial at full size, and then a small control."""

from functools import partial

import click
import django

from ..command import compare
from .trial import run_trial

CONTROL = {"orders": 180, "kills": 8}


@click.command(context_settings={"show_default": True})
@click.option("--orders", type=click.IntRange(min=1), default=5_000, help="Those that commit.")
@click.option("--kills", type=click.IntRange(min=1), default=50, help="SIGKILLs in the trial.")
@click.option("--seed", default=0, help="Chooses the rollbacks, and when each kill falls.")
def main(orders, kills, seed):
    """Check that each committed order takes effect once, and no rolled-back one does."""
    if kills > orders:
        raise click.UsageError("--kills must be at most --orders")
    version, few = django.get_version(), CONTROL["kills"]
    click.echo(f"Django {version}, with {kills} SIGKILLs in the trial and {few} in the control.\n")
    run = partial(run_trial, seed=seed)
    compare(partial(run, orders=orders, kills=kills), control=partial(run, **CONTROL))


if __name__ == "__main__":
    main()
