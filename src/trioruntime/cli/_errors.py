"""The error that the commands which run a service or a server share."""

import click


class SetupError(click.ClickException):
    """A command cannot start, because its target or one of its settings is wrong."""

    exit_code = 2
