"""The options and help of `trioruntime limits`. Each command imports `_limits` as it runs."""

from collections.abc import Callable
from typing import TypeVar

import click

from ._outbox_commands import database_option

F = TypeVar("F", bound=Callable[..., None])


def _database_options(command: F) -> F:
    schema = click.option("--schema", metavar="NAME", help="The schema of the limits' tables.")
    return database_option(schema(command))


@click.group(short_help="List, change or pause the limits that replicas share.")
def limits() -> None:
    """Look at the limits that replicas share through a database, and change them for all."""


@limits.command("list", short_help="Show each limit, with what is running and waiting.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
@_database_options
def list_limits(as_json: bool, url: str, schema: str | None) -> None:
    """Show each limit, the permits that are held, and the messages that are parked."""
    from ._limits import show

    show(url, schema, as_json=as_json)


@limits.command("set", short_help="Override the number in the code.")
@click.argument("name")
@click.argument("number", type=float)
@_database_options
def set_limit(name: str, number: float, url: str, schema: str | None) -> None:
    """Use NUMBER in place of the code's limit or count, until `reset`. It outlasts restarts."""
    from ._limits import change

    change(url, schema, name, f"is set to {number:g}", override=number)


@limits.command(short_help="Go back to the number in the code.")
@click.argument("name")
@_database_options
def reset(name: str, url: str, schema: str | None) -> None:
    """Undo `set`, so that each replica applies the number in its own code."""
    from ._limits import change

    change(url, schema, name, "has the number in the code", override=None)


@limits.command(short_help="Let no handler begin under a limit.")
@click.argument("name")
@_database_options
def pause(name: str, url: str, schema: str | None) -> None:
    """Let no handler begin under the limit, until `resume`. Running handlers finish."""
    from ._limits import change

    change(url, schema, name, "is paused", paused=True)


@limits.command(short_help="End a pause.")
@click.argument("name")
@_database_options
def resume(name: str, url: str, schema: str | None) -> None:
    """Let handlers begin under the limit again."""
    from ._limits import change

    change(url, schema, name, "is not paused", paused=False)


@limits.command(short_help="Send parked messages back to their queues.")
@click.argument("name")
@_database_options
def requeue(name: str, url: str, schema: str | None) -> None:
    """Send the messages that are parked under a limit back to their queues.

    Use it if the limit was removed from the code, and `list` still shows messages waiting.
    """
    from ._limits import requeue_parked

    requeue_parked(url, schema, name)
