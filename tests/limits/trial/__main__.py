"""`make limits`: each part of the trial at full size, with the permits' real lifetime."""

import tempfile
from functools import partial
from pathlib import Path

import click
import trio

from benchmarks.harness import markdown_table
from tests.postgres_server import find_programs, running_postgres

from . import parts
from .parts import BACKLOG_LIMIT, HELD_KEYS, LIMIT, RATE

PARTS = ("restarts", "takeover", "rate", "backlog", "commands")


def restarts(run, seed):
    shared = run(parts.restarts, rounds=40, seed=seed)
    control = run(parts.restarts, rounds=2, seed=seed, is_shared=False)
    yield f"Most at once, at a limit of {LIMIT}", shared.most_at_once, shared.most_at_once == LIMIT
    yield "The same without db", control.most_at_once, control.most_at_once > LIMIT
    yield "Handlers cut short", shared.cut_short, shared.cut_short > 0
    yield f"Unfinished, of {shared.sent:,}", shared.unfinished, not shared.unfinished


def takeover(run, seed):
    seconds, cancelled, finished = run(parts.takeover)
    yield "Seconds until a killed holder's permits are taken", seconds, seconds <= 30
    yield f"Cancelled on waking, of {HELD_KEYS}", cancelled, (cancelled, finished) == (HELD_KEYS, 0)


def rate(run, seed):
    most, mean = run(parts.rate, seconds=60)
    control = run(parts.rate, seconds=5, is_shared=False).most_in_a_second
    yield f"Most starts in a second, at Rate({RATE})", most, most <= RATE + 1
    yield "The same without db", control, control > RATE + 1
    yield "Starts a second", mean, mean >= 0.9 * RATE


def backlog(run, seed):
    small, large = (run(parts.backlog, size=size) for size in (1000, 10_000))
    seconds, dead = large.seconds_after_reading, small.dead_letters + large.dead_letters
    is_prompt = seconds <= 2 and large.busy_starts_before == BACKLOG_LIMIT
    yield "Seconds from reading past 10,000 to the quiet key's start", seconds, is_prompt
    yield "Dead letters", dead, not dead
    is_same = large.calls_per_message <= 1.1 * small.calls_per_message
    yield "SQS calls for each of 1,000", small.calls_per_message, is_same
    yield "SQS calls for each of 10,000", large.calls_per_message, is_same


def commands(run, seed):
    seconds, starts, limit = run(parts.commands)
    for name, each in seconds.items():
        yield f"Seconds until every replica obeys {name}", each, each <= 2
    yield "Starts after a restart during the pause", starts, not starts
    yield "The limit after that restart, which was set to 3", limit, limit == 3


@click.command(context_settings={"show_default": True})
@click.option("--part", "names", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--seed", default=0, help="Chooses the handlers' times, and when each kill falls.")
def main(names, seed):
    """Check that three replicas keep their shared limits, through restarts, kills and backlogs."""
    if not find_programs():
        raise click.ClickException("the trial needs PostgreSQL's initdb and pg_ctl")
    directory, rows = Path(tempfile.mkdtemp(prefix="limits-")), []
    click.echo(f"The replicas log to {directory}", err=True)
    with running_postgres() as postgres:

        def run(part, **options):
            result = trio.run(partial(part, postgres, directory, **options))
            click.echo(result, err=True)
            return result

        for check in (restarts, takeover, rate, backlog, commands):
            for what, value, is_met in check(run, seed) if check.__name__ in names else ():
                result = f"{round(value, 2):g}"
                rows.append({"Measure": what, "Result": result, "Met": "yes" if is_met else "NO"})
    click.echo(markdown_table(rows))
    if any(row["Met"] == "NO" for row in rows):
        raise click.ClickException("the trial failed; the table says how")


if __name__ == "__main__":
    main()
