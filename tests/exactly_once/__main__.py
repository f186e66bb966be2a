"""`make exactly-once`: the trial at full size, and then its control."""

import tempfile
import time
from functools import partial
from pathlib import Path

import click
import trio

from benchmarks.harness import markdown_table
from tests.postgres_server import find_programs, running_postgres

from .trial import run_trial

RUNS = {"Outbox and inbox": False, "Control": True}


@click.command(context_settings={"show_default": True})
@click.option("--orders", type=click.IntRange(min=1), default=10_000)
@click.option("--kills", type=click.IntRange(min=1), default=100, help="SIGKILLs in each run.")
@click.option("--seed", default=0, help="Chooses the customers, and when each kill falls.")
def main(orders, kills, seed):
    """Check that each order takes effect once, despite kills and a restart of the database."""
    if not find_programs():
        raise click.ClickException("the trial needs PostgreSQL's initdb and pg_ctl")
    logs = Path(tempfile.mkdtemp(prefix="exactly-once-"))
    click.echo(f"The replicas log to {logs}", err=True)
    results, rows = [], []
    for title, is_control in RUNS.items():
        began = time.monotonic()
        log = logs / ("control.log" if is_control else "trial.log")
        trial = partial(run_trial, orders=orders, kills=kills, is_control=is_control, seed=seed)
        with running_postgres() as postgres:
            result = trio.run(trial, postgres, log)
        click.echo(f"{title}, in {time.monotonic() - began:.0f} s: {result}", err=True)
        counts = {key.replace("_", " ").capitalize(): f"{n:,}" for key, n in vars(result).items()}
        results.append(result)
        rows.append({"Run": title, **counts})
    click.echo(f"{orders:,} orders, {kills} SIGKILLs and one restart of PostgreSQL.\n")
    click.echo(markdown_table(rows))
    with_outbox, control = results
    if not with_outbox.passed:
        raise click.ClickException("an order did not take effect exactly once, in order")
    if control.passed:
        raise click.ClickException("the control passed, so this run shows nothing")


if __name__ == "__main__":
    main()
