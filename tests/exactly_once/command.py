"""Runs a trial and then its control, and prints their results."""

import tempfile
import time
from functools import partial
from pathlib import Path

import click
import trio

from benchmarks.harness import markdown_table
from tests.postgres_server import find_programs, running_postgres


def compare(trial, control):
    """Fail unless *trial* passes and *control* does not. Each is a `run_trial` with its sizes."""
    if not find_programs():
        raise click.ClickException("the trial needs PostgreSQL's initdb and pg_ctl")
    logs = Path(tempfile.mkdtemp(prefix="exactly-once-"))
    click.echo(f"The processes log to {logs}", err=True)
    results, rows = [], []
    for title, run, is_control in [("Outbox and inbox", trial, False), ("Control", control, True)]:
        began = time.monotonic()
        log = logs / ("control.log" if is_control else "trial.log")
        with running_postgres() as postgres:
            result = trio.run(partial(run, postgres, log, is_control=is_control))
        click.echo(f"{title}, in {time.monotonic() - began:.0f} s: {result}", err=True)
        counts = {key.replace("_", " ").capitalize(): f"{n:,}" for key, n in vars(result).items()}
        results.append(result)
        rows.append({"Run": title, **counts})
    click.echo(markdown_table(rows))
    if not results[0].passed:
        raise click.ClickException("the trial failed; the table says how")
    if results[1].passed:
        raise click.ClickException("the control passed, so this run shows nothing")
