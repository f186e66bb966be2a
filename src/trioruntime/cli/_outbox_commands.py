"""The options and help of `trioruntime outbox`. Each command imports `_outbox` as it runs."""

import click

from ._local import F

DEFAULT_TABLE = "trioruntime_outbox"
MAX_LIMIT = 10_000
ROW_IDS = click.IntRange(1, 2**63 - 1)

database_option = click.option(
    "--database",
    "url",
    metavar="URL",
    envvar="DATABASE_URL",
    show_envvar=True,
    required=True,
    help="The database. The variable keeps a password out of the list of processes.",
)


def _table_options(command: F) -> F:
    options = [
        database_option,
        click.option(
            "--table",
            metavar="[SCHEMA.]NAME",
            default=DEFAULT_TABLE,
            show_default=True,
            help="The outbox's table.",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _chosen(ids: tuple[int, ...], every: bool) -> tuple[int, ...] | None:
    """Return the IDs, or `None` for every parked row."""
    if bool(ids) == every:
        raise click.UsageError("Give either the IDs that `outbox list` shows, or --all.")
    return None if every else ids


@click.group(short_help="List, retry or discard an outbox's parked rows.")
def outbox() -> None:
    """Look at an outbox's table, and retry or discard the rows that its relay has parked."""


@outbox.command("list", short_help="Show the parked rows.")
@click.option("--all", "every", is_flag=True, help="Show the rows that are not parked, too.")
@click.option("--bodies", is_flag=True, help="Show each message's body.")
@click.option(
    "--limit",
    type=click.IntRange(1, MAX_LIMIT),
    default=100,
    show_default=True,
    help="The most rows to show.",
)
@_table_options
def list_rows(every: bool, bodies: bool, limit: int, url: str, table: str, as_json: bool) -> None:
    """Show the parked rows, oldest first, with the reason for each. Nothing is changed."""
    from ._outbox import show

    show(url, table, parked_only=not every, limit=limit, bodies=bodies, as_json=as_json)


@outbox.command(short_help="Have parked rows sent again.")
@click.argument("ids", metavar="[ID]...", nargs=-1, type=ROW_IDS)
@click.option("--all", "every", is_flag=True, help="Retry every parked row.")
@_table_options
def retry(ids: tuple[int, ...], every: bool, url: str, table: str, as_json: bool) -> None:
    """Make parked rows due now. A row that is refused once more is parked again."""
    from ._outbox import change

    change("retried", url, table, _chosen(ids, every), as_json=as_json)


@outbox.command(short_help="Delete parked rows without sending them.")
@click.argument("ids", metavar="[ID]...", nargs=-1, type=ROW_IDS)
@click.option("--all", "every", is_flag=True, help="Discard every parked row.")
@_table_options
def discard(ids: tuple[int, ...], every: bool, url: str, table: str, as_json: bool) -> None:
    """Delete parked rows for good. The rows that wait behind one in its FIFO group then go."""
    from ._outbox import change

    change("discarded", url, table, _chosen(ids, every), as_json=as_json)
