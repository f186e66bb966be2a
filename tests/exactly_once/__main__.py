"""`make exactly-once`: the trial at full size, and then its control."""

from functools import partial

import click

from .command import compare
from .trial import run_trial


@click.command(context_settings={"show_default": True})
@click.option("--orders", type=click.IntRange(min=1), default=10_000)
@click.option("--kills", type=click.IntRange(min=1), default=100, help="SIGKILLs in each run.")
@click.option("--seed", default=0, help="Chooses the customers, and when each kill falls.")
def main(orders, kills, seed):
    """Check that each order takes effect once, despite kills and a restart of the database."""
    click.echo(f"{orders:,} orders, {kills} SIGKILLs and one restart of PostgreSQL.\n")
    trial = partial(run_trial, orders=orders, kills=kills, seed=seed)
    compare(trial, control=trial)


if __name__ == "__main__":
    main()
